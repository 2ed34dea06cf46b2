"""The section "Corner and trace plots", for a few elements of the unknowns."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from bayescli.core.arrays import Array
from bayescli.report import plotting
from bayescli.report.draws import MIN_HISTOGRAM_DRAW_COUNT, describe_distribution, select_draw_estimator
from bayescli.report.elements import ReportElement, ReportPlot
from bayescli.report.quantities import ReportQuantity

# A corner plot of more elements would be illegible.
_MAX_ELEMENT_COUNT = 6
# A quantity with more elements than that is represented by this many.
_ELEMENTS_PER_FIELD = 4
# Multiples of this fraction are evenly distributed modulo 1, so they do not fall in one row or column of an image.
_GOLDEN_RATIO_CONJUGATE = 0.618034
# The maximum side of a panel, and the minimum width of the figure, of a corner plot, in inches.
_MAX_PANEL_SIDE = 2.8
_MIN_CORNER_WIDTH = 5


@dataclass(frozen=True)
class _ElementDraws:
    """The draws of one element, of shape (chain, draw), and its true value, which is NaN if unknown."""

    label: str
    draws: Array
    truth: float


def build_chains_section(quantities: list[ReportQuantity], unknown_names: list[str]) -> list[ReportElement]:
    """Return a corner plot and, if MCMC was used, a trace plot. Other quantities are used if no unknown has draws."""
    estimator = select_draw_estimator(quantities)
    if estimator is None:
        return ["There are no draws to plot."]
    sampled_quantities = [quantity for quantity in quantities if estimator in quantity.draws]
    sampled_unknowns = [quantity for quantity in sampled_quantities if quantity.name in unknown_names]
    candidates = sampled_unknowns if sampled_unknowns else sampled_quantities
    elements = _select_elements(candidates, estimator)
    if not elements:
        return ["No element varies between draws."]
    total_size = sum(quantity.size for quantity in candidates)
    subset_sentence = (
        f" It covers {len(elements)} of the {total_size:,} elements." if len(elements) < total_size else ""
    )
    section: list[ReportElement] = []
    draw_count = elements[0].draws.size
    if draw_count >= MIN_HISTOGRAM_DRAW_COUNT:
        caption = (
            f"This corner plot shows the marginal and pairwise distributions of {draw_count:,} draws from the "
            f"{describe_distribution(estimator)}.{subset_sentence}"
        )
        if any(np.isfinite(element.truth) for element in elements):
            caption += " The true values are marked in black."
        section.append(ReportPlot("corner", caption, _plot_corner(elements, plotting.ESTIMATOR_COLOURS[estimator])))
    else:
        section.append(f"Only {draw_count} draws were stored, which is too few for a corner plot.")
    if any(quantity.marginals[estimator].mcse is not None for quantity in candidates):
        caption = (
            "This trace plot shows the thinned draws of up to four Markov chains, which should overlap and show no "
            f"trend.{subset_sentence}"
        )
        section.append(ReportPlot("traces", caption, _plot_traces(elements)))
    else:
        section.append("The estimate is not an average over Markov chains, so there is no trace plot.")
    return section


def _select_elements(quantities: list[ReportQuantity], estimator: str) -> list[_ElementDraws]:
    """Select elements that vary between draws: scalars first, and for a field a few that are distributed over it."""
    elements = []
    for quantity in sorted(quantities, key=lambda quantity: quantity.size > 1):
        draws = quantity.draws[estimator]
        draws = draws.reshape(*draws.shape[:2], -1)
        is_candidate = np.ptp(draws, axis=(0, 1)) > 0
        if quantity.inside_mask is not None:
            is_candidate = np.logical_and(is_candidate, quantity.inside_mask.ravel())
        indices = np.flatnonzero(is_candidate)
        if indices.size > _MAX_ELEMENT_COUNT:
            fractions = np.sort((0.5 + _GOLDEN_RATIO_CONJUGATE * np.arange(_ELEMENTS_PER_FIELD)) % 1)
            indices = indices[(fractions * indices.size).astype(int)]
        for index in indices.tolist():
            label = plotting.shorten_label(quantity.format_element(index))
            truth = np.nan if quantity.truth is None else float(quantity.truth.flat[index])
            elements.append(_ElementDraws(label, draws[..., index], truth))
    return elements[:_MAX_ELEMENT_COUNT]


def _plot_corner(elements: list[_ElementDraws], colour: str) -> Figure:
    """Plot a histogram of each element on the diagonal, and a scatter plot of each pair below it."""
    count = len(elements)
    panel_side = min(_MAX_PANEL_SIDE, plotting.FIGURE_WIDTH / count, 1 + 4 / count)
    figure = Figure((max(panel_side * count, _MIN_CORNER_WIDTH), panel_side * count), layout="constrained")
    grid = figure.add_gridspec(count, count)
    for column, x_element in enumerate(elements):
        diagonal_axes = figure.add_subplot(grid[column, column])
        plotting.plot_histogram(diagonal_axes, x_element.draws.ravel(), colour)
        if np.isfinite(x_element.truth):
            diagonal_axes.axvline(x_element.truth, **plotting.TRUTH_STYLE)
        column_panels = [diagonal_axes]
        is_first_column = column == 0
        for row in range(column + 1, count):
            y_element = elements[row]
            axes = figure.add_subplot(grid[row, column], sharex=diagonal_axes)
            plotting.plot_points(
                axes, x_element.draws.ravel(), y_element.draws.ravel(), color=colour, alpha=0.4, markersize=2.5
            )
            axes.plot(x_element.truth, y_element.truth, "k+", markersize=10)
            axes.locator_params(nbins=3)
            if is_first_column:
                axes.set_ylabel(y_element.label)
            column_panels.append(axes)
        column_panels[-1].set_xlabel(x_element.label)
        for axes in column_panels:
            is_last_row = axes is column_panels[-1]
            axes.tick_params(labelbottom=is_last_row, labelleft=is_first_column, labelsize=8)
            axes.xaxis.offsetText.set_visible(is_last_row)
            axes.yaxis.offsetText.set_visible(is_first_column)
    return figure


def _plot_traces(elements: list[_ElementDraws]) -> Figure:
    figure, panels = plotting.create_wrapped_grid(len(elements), max_column_count=2, row_height=1.7)
    for element, axes in zip(elements, panels, strict=True):
        for chain, colour in zip(element.draws, plotting.CHAIN_COLOURS, strict=False):
            plotting.plot_line(axes, np.arange(chain.size), chain, color=colour, linewidth=0.7, alpha=0.8)
        axes.set(title=element.label, xlabel="draw, after thinning")
    return figure
