"""The section "Prior and posterior draws", which shows draws of each unknown from both distributions side by side."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from bayescli.core.arrays import Array
from bayescli.output.contents import list_unknown_names
from bayescli.output.stored_result import Results
from bayescli.report import plotting
from bayescli.report.elements import ReportElement, ReportPlot, describe_omitted
from bayescli.report.priors import draw_from_prior
from bayescli.report.quantities import ReportQuantity
from bayescli.report.slices import ArraySlice

# Fewer draws than this do not give a meaningful histogram.
MIN_HISTOGRAM_DRAW_COUNT = 30
# These limits bound the size of the page.
_MAX_FIELD_COUNT = 4
_MAX_ELEMENT_COUNT = 12
# The number of draws that are shown from each distribution.
_CURVE_DRAW_COUNT = 8
_IMAGE_DRAW_COUNT = 3
# Prior and posterior draws have a common scale if their joint range is at most this many times the range of each.
_MAX_CURVE_RANGE_RATIO = 8
_MAX_IMAGE_RANGE_RATIO = 2


@dataclass(frozen=True)
class _DrawSet:
    """Draws of one unknown from one distribution, of shape (draw, ...)."""

    distribution: str
    colour: str
    draws: Array


def select_draw_estimator(quantities: list[ReportQuantity]) -> str | None:
    """Return the estimator whose draws are closest to the posterior, or None if no estimator has draws."""
    for estimator in ("CM", "MAP", "ML"):
        if any(estimator in quantity.draws for quantity in quantities):
            return estimator
    return None


def describe_distribution(estimator: str) -> str:
    """Return the name of the distribution that the draws of `estimator` come from."""
    names = {"CM": "posterior", "MAP": "posterior as approximated for MAP", "ML": "Gaussian approximation at ML"}
    return names[estimator]


def build_draws_section(results: Results, quantities: list[ReportQuantity]) -> list[ReportElement]:
    """Return histograms for the small unknowns, and a few curves or images for each field."""
    unknown_names = set(list_unknown_names(results))
    unknowns = [quantity for quantity in quantities if quantity.name in unknown_names]
    sizes = {unknown.name: unknown.size for unknown in unknowns}
    prior_draws, paragraphs = draw_from_prior(results, sizes, min_draw_count=_IMAGE_DRAW_COUNT)
    section: list[ReportElement] = [*paragraphs]
    estimator = select_draw_estimator(unknowns)
    if estimator is None:
        section.append(
            "No posterior draws were stored, because the estimate has no covariance or the draws are too expensive."
        )
    draw_sets = {unknown.name: _collect_draw_sets(unknown, prior_draws, estimator) for unknown in unknowns}
    sampled_unknowns = [unknown for unknown in unknowns if draw_sets[unknown.name]]
    elements = [
        (unknown, index) for unknown in sampled_unknowns if not unknown.is_field for index in range(unknown.size)
    ]
    # Without prior draws, the histograms would only repeat the corner plot.
    if elements and prior_draws:
        section.append(_plot_histograms(elements[:_MAX_ELEMENT_COUNT], draw_sets))
        section += describe_omitted([unknown.format_element(index) for unknown, index in elements[_MAX_ELEMENT_COUNT:]])
    fields = [unknown for unknown in sampled_unknowns if unknown.is_field]
    section += [_plot_field(field, draw_sets[field.name]) for field in fields[:_MAX_FIELD_COUNT]]
    return section + describe_omitted([field.name for field in fields[_MAX_FIELD_COUNT:]])


def _collect_draw_sets(
    unknown: ReportQuantity, prior_draws: Mapping[str, Array], estimator: str | None
) -> list[_DrawSet]:
    draw_sets = []
    if unknown.name in prior_draws:
        draw_sets.append(_DrawSet("prior", plotting.GREY, prior_draws[unknown.name]))
    if estimator is not None and estimator in unknown.draws:
        pooled_draws = unknown.draws[estimator].reshape(-1, *unknown.shape)
        draw_sets.append(
            _DrawSet(describe_distribution(estimator), plotting.ESTIMATOR_COLOURS[estimator], pooled_draws)
        )
    return draw_sets


def _plot_histograms(elements: list[tuple[ReportQuantity, int]], draw_sets: dict[str, list[_DrawSet]]) -> ReportPlot:
    """Plot one panel for each element and distribution."""
    distributions = list(
        dict.fromkeys(draw_set.distribution for unknown, _ in elements for draw_set in draw_sets[unknown.name])
    )
    panel_contents = [(unknown, index, distribution) for unknown, index in elements for distribution in distributions]
    figure, panels = plotting.create_wrapped_grid(len(panel_contents), max_column_count=4, row_height=1.6)
    for (unknown, index, distribution), axes in zip(panel_contents, panels, strict=True):
        axes.set_title(f"{plotting.shorten_label(unknown.format_element(index))}\n{distribution}", fontsize=9)
        draw_set = next((item for item in draw_sets[unknown.name] if item.distribution == distribution), None)
        if draw_set is None:
            plotting.show_message(axes, "no draws")
            continue
        values = draw_set.draws.reshape(len(draw_set.draws), -1)[:, index]
        if len(values) >= MIN_HISTOGRAM_DRAW_COUNT or not np.ptp(values):
            plotting.plot_histogram(axes, values, draw_set.colour)
        else:
            plotting.plot_points(axes, values, np.zeros_like(values), color=draw_set.colour)
            axes.set_yticks([])
            axes.locator_params("x", nbins=4)
    caption = "This figure shows the marginal distributions of individual elements. Each panel has a separate scale."
    return ReportPlot("draws", caption, figure)


def _plot_field(unknown: ReportQuantity, draw_sets: list[_DrawSet]) -> ReportPlot:
    """Plot a few draws of the first slice of `unknown` from each distribution."""
    array_slice = unknown.list_slices()[0]
    draw_count = _IMAGE_DRAW_COUNT if array_slice.is_image else _CURVE_DRAW_COUNT
    shown_sets = [
        _DrawSet(draw_set.distribution, draw_set.colour, array_slice.extract(_thin_draws(draw_set.draws, draw_count)))
        for draw_set in draw_sets
    ]
    joint_range = plotting.compute_range(*(draw_set.draws for draw_set in shown_sets))
    min_width = min(np.ptp(plotting.compute_range(draw_set.draws)) for draw_set in shown_sets)
    max_range_ratio = _MAX_IMAGE_RANGE_RATIO if array_slice.is_image else _MAX_CURVE_RANGE_RATIO
    has_common_scale = bool(np.ptp(joint_range) <= max_range_ratio * min_width)
    if array_slice.is_image:
        figure = _plot_images(array_slice, shown_sets, joint_range if has_common_scale else None)
    else:
        figure = _plot_curves(array_slice, shown_sets, has_common_scale)
    caption = f"This figure shows draws of {array_slice.label}."
    if not has_common_scale:
        caption += " The prior and the posterior draws have different scales."
    return ReportPlot(f"draws-{unknown.name}", caption, figure)


def _thin_draws(draws: Array, max_count: int) -> Array:
    """Select evenly spaced draws, since neighbouring draws of a Markov chain are correlated."""
    return draws[np.linspace(0, len(draws) - 1, min(max_count, len(draws)), dtype=int)]


def _plot_images(
    array_slice: ArraySlice, draw_sets: list[_DrawSet], common_range: tuple[float, float] | None
) -> Figure:
    figure, panels = plotting.create_image_grid([array_slice] * len(draw_sets), _IMAGE_DRAW_COUNT)
    for draw_set, row in zip(draw_sets, panels, strict=True):
        colour_range = plotting.compute_range(draw_set.draws) if common_range is None else common_range
        for axes, draw in zip(row, draw_set.draws, strict=False):
            plotting.plot_image(axes, array_slice, draw, draw_set.distribution, colour_range)
        for unused_axes in row[len(draw_set.draws) :]:
            unused_axes.remove()
    return figure


def _plot_curves(array_slice: ArraySlice, draw_sets: list[_DrawSet], has_common_scale: bool) -> Figure:
    figure, (row,) = plotting.create_grid(1, len(draw_sets), row_height=2.9)
    x = array_slice.coordinates
    for draw_set, axes in zip(draw_sets, row, strict=True):
        for draw in draw_set.draws:
            plotting.plot_line(axes, x, draw, color=draw_set.colour, linewidth=0.9, alpha=0.6)
        axes.set_title(f"{plotting.shorten_label(array_slice.label)}: {draw_set.distribution}")
        plotting.configure_x_axis(axes, array_slice.axis_labels[0], x)
    if has_common_scale and len(draw_sets) > 1:
        row[1].sharey(row[0])
        row[0].autoscale(axis="y")
    return figure
