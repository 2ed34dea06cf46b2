"""The section "Estimates" under `each`, which plots every quantity against the index of the problem."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from bayescli.core.arrays import Array
from bayescli.core.errors import format_list
from bayescli.output.stored_result import Results
from bayescli.report import plotting
from bayescli.report.elements import ReportElement, ReportPlot, describe_omitted
from bayescli.report.estimates import MAX_FIELD_COUNT, build_interval_labels
from bayescli.report.quantities import ReportQuantity, map_marginal
from bayescli.report.slices import ArraySlice, build_index_edges

# The text lists the indices of at most this many untrusted problems.
_MAX_LISTED_PROBLEM_COUNT = 30
# The estimates of more problems than this are plotted as a curve with a band, instead of as markers with error bars.
_MAX_MARKER_COUNT = 20_000


def build_problems_section(
    results: Results, quantities: list[ReportQuantity], trusted_mask: Array
) -> list[ReportElement]:
    """Return a paragraph that lists the untrusted problems, and one figure for each quantity."""
    interval_labels = build_interval_labels(results)
    introduction = f"There are {trusted_mask.size:,} problems, numbered from 0."
    if not trusted_mask.all():
        untrusted_problems = format_list(np.flatnonzero(~trusted_mask), _MAX_LISTED_PROBLEM_COUNT)
        introduction += f" The following are untrusted, and are marked in red: {untrusted_problems}."
    section: list[ReportElement] = [introduction]
    for quantity in quantities[:MAX_FIELD_COUNT]:
        if quantity.is_field:
            section.append(_plot_field(quantity, trusted_mask))
        else:
            section.append(_plot_elements(quantity, trusted_mask, interval_labels))
    return section + describe_omitted([quantity.name for quantity in quantities[MAX_FIELD_COUNT:]])


def _plot_elements(quantity: ReportQuantity, trusted_mask: Array, interval_labels: Mapping[str, str]) -> ReportPlot:
    """Plot one row of panels for each element, with one column for each estimator."""
    figure, panels = plotting.create_grid(
        quantity.size, len(quantity.marginals), row_height=2.6 if quantity.size == 1 else 2
    )
    problems = np.arange(trusted_mask.size)
    is_continuous = problems.size > _MAX_MARKER_COUNT
    for index, row in enumerate(panels):
        get_element = partial(_get_element, flat_index=index)
        for (estimator, marginal), axes in zip(quantity.marginals.items(), row, strict=True):
            element = map_marginal(marginal, get_element)
            plotting.plot_estimate(axes, problems, element, estimator, interval_labels[estimator], is_continuous)
            if quantity.truth is not None:
                truth = get_element(quantity.truth)
                plotting.plot_points(axes, problems, truth, color="black", label="truth", marker="s", alpha=0.6)
            if not trusted_mask.all():
                plotting.plot_points(
                    axes,
                    problems[~trusted_mask],
                    element.value[~trusted_mask],
                    color=plotting.UNTRUSTED_COLOUR,
                    marker="x",
                    markersize=6,
                    markeredgewidth=1.2,
                    zorder=3,
                )
                _mark_untrusted_problems(axes, trusted_mask)
            axes.set_title(f"{plotting.shorten_label(quantity.format_element(index))}: {estimator}")
            plotting.configure_x_axis(axes, "problem", problems)
    plotting.add_legend(figure)
    caption = f"This figure shows the estimate of {quantity.name} in each problem."
    return ReportPlot(f"estimate-{quantity.name}", caption, figure)


def _plot_field(quantity: ReportQuantity, trusted_mask: Array) -> ReportPlot:
    """Plot each estimate as an image with one row for each element and one column for each problem."""
    shape = (quantity.size, trusted_mask.size)
    array_slice = ArraySlice(quantity.name, (), shape, ["element", "problem"], build_index_edges(shape), None)
    column_count = 2 if quantity.has_std else 1
    figure, panels = plotting.create_image_grid([array_slice] * len(quantity.marginals), column_count)
    for (estimator, marginal), row in zip(quantity.marginals.items(), panels, strict=True):
        matrices = map_marginal(marginal, lambda values: values.reshape(trusted_mask.size, -1).T)
        title = f"{plotting.shorten_label(quantity.name)}: {estimator}"
        plotting.plot_image(row[0], array_slice, matrices.value, title)
        _mark_untrusted_problems(row[0], trusted_mask)
        if matrices.std is not None:
            plotting.plot_std_image(row[1], array_slice, matrices.std)
        elif quantity.has_std:
            row[1].remove()
    plotting.add_legend(figure)
    caption = f"This figure shows the estimate of {quantity.name}, with one column for each problem."
    if len(quantity.shape) > 1:
        caption += " Its elements are in row-major order."
    return ReportPlot(f"estimate-{quantity.name}", caption, figure)


def _get_element(values: Array, flat_index: int) -> Array:
    """Return one element of `values`, of shape (problem, ...), in every problem."""
    return values.reshape(len(values), -1)[:, flat_index]


def _mark_untrusted_problems(axes: Axes, trusted_mask: Array) -> None:
    """Mark the untrusted problems on the x axis, since they may have no finite estimate to mark."""
    positions = plotting.locate_marked_bins(np.arange(trusted_mask.size), ~trusted_mask)
    if positions.size:
        axes.plot(
            positions,
            np.zeros_like(positions),
            "^",
            color=plotting.UNTRUSTED_COLOUR,
            label="untrusted",
            transform=axes.get_xaxis_transform(),
            clip_on=False,
            zorder=3,
        )
