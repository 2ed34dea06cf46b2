"""The section "Estimates": a table for small quantities, and curves or images with their uncertainty for large ones."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from bayescli.core.arrays import Array
from bayescli.core.number_format import format_to_std_precision, select_resolution
from bayescli.output.stored_result import Results
from bayescli.report import plotting
from bayescli.report.elements import ReportElement, ReportPlot, ReportTable, describe_omitted
from bayescli.report.quantities import ReportQuantity, map_marginal
from bayescli.report.slices import ArraySlice
from bayescli.result import Marginal

# These limits bound the size of the page.
MAX_FIELD_COUNT = 10
_MAX_TABULATED_ELEMENT_COUNT = 200
_MAX_INTERVAL_PANEL_COUNT = 16
# No further field is plotted once this many slices are, counted over all estimators. Each takes about 0.1 s.
_MAX_SLICE_COUNT = 24

# A quantity, and the flat index of one of its elements.
type _Element = tuple[ReportQuantity, int]


def build_estimates_section(results: Results, quantities: list[ReportQuantity]) -> list[ReportElement]:
    """Return the table, the interval plot, and one figure for each field."""
    interval_labels = build_interval_labels(results)
    section: list[ReportElement] = []
    elements = [(quantity, index) for quantity in quantities if quantity.is_tabulated for index in range(quantity.size)]
    if elements:
        section.append(_build_table(elements[:_MAX_TABULATED_ELEMENT_COUNT], interval_labels))
        omitted_elements = elements[_MAX_TABULATED_ELEMENT_COUNT:]
        section += describe_omitted([quantity.format_element(index) for quantity, index in omitted_elements])
    interval_elements = [
        (quantity, index) for quantity, index in elements if not quantity.is_field and quantity.has_interval
    ]
    if interval_elements:
        section.append(_plot_intervals(interval_elements[:_MAX_INTERVAL_PANEL_COUNT], interval_labels))
    fields = [quantity for quantity in quantities if quantity.is_field]
    slice_count = 0
    for plotted_count, field in enumerate(fields):
        if plotted_count == MAX_FIELD_COUNT or slice_count >= _MAX_SLICE_COUNT:
            return section + describe_omitted([quantity.name for quantity in fields[plotted_count:]])
        slices = field.list_slices()
        section.append(
            _plot_images(field, slices) if slices[0].is_image else _plot_curves(field, slices, interval_labels)
        )
        slice_count += len(slices) * len(field.marginals)
    return section


def build_interval_labels(results: Results) -> dict[str, str]:
    """Return the name of each estimator's intervals, such as "95% credible interval"."""
    labels = {}
    for estimator, diagnostics in results.summary["estimates"].items():
        interval_type = "confidence" if estimator == "ML" else "credible"
        labels[estimator] = f"{100 * diagnostics['level']:g}% {interval_type} interval"
    return labels


def _build_table(elements: list[_Element], interval_labels: Mapping[str, str]) -> ReportTable:
    """Return one row for each element and estimator, without the columns that are empty."""
    distinct_labels = set(interval_labels.values())
    has_common_label = len(distinct_labels) == 1
    interval_heading = distinct_labels.pop() if has_common_label else "interval"
    header = ["quantity", "estimator", "estimate", "standard deviation", interval_heading, "truth"]
    rows = []
    for quantity, index in elements:
        for estimator, marginal in quantity.marginals.items():
            arrays = (marginal.std, marginal.lower, marginal.upper)
            std, lower, upper = (None if values is None else float(values.flat[index]) for values in arrays)
            resolution = select_resolution(std, lower, upper)
            std_text = _format_element(marginal.std, index, std or 0.0)
            interval_text = ""
            if _is_undetermined(marginal, index):
                std_text = "undetermined"
            elif lower is not None:
                lower_text = _format_element(marginal.lower, index, resolution)
                interval_text = f"{lower_text} to {_format_element(marginal.upper, index, resolution)}"
                if not has_common_label:
                    interval_text += f" ({interval_labels[estimator]})"
            value_text = _format_element(marginal.value, index, resolution)
            truth_text = _format_element(quantity.truth, index, 0.0)
            rows.append([quantity.format_element(index), estimator, value_text, std_text, interval_text, truth_text])
    columns = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return ReportTable([header[column] for column in columns], [[row[column] for column in columns] for row in rows])


def _is_undetermined(marginal: Marginal, flat_index: int) -> bool:
    """Return whether an element has an infinite std and no finite bound. Heavy tails give only the former."""
    if marginal.std is None or marginal.std.flat[flat_index] != np.inf:
        return False
    return not any(
        np.isfinite(bounds.flat[flat_index]) for bounds in (marginal.lower, marginal.upper) if bounds is not None
    )


def _format_element(values: Array | None, flat_index: int, std: float) -> str:
    return "" if values is None else format_to_std_precision(float(values.flat[flat_index]), std)


def _plot_intervals(elements: list[_Element], interval_labels: Mapping[str, str]) -> ReportPlot:
    """Return a forest plot with one panel for each element, and one line in it for each estimator."""
    max_estimator_count = max(len(quantity.marginals) for quantity, _ in elements)
    figure, panels = plotting.create_wrapped_grid(
        len(elements), max_column_count=4, row_height=0.8 + 0.2 * max_estimator_count
    )
    for (quantity, index), axes in zip(elements, panels, strict=True):
        for row, (estimator, marginal) in enumerate(quantity.marginals.items()):
            colour = plotting.ESTIMATOR_COLOURS[estimator]
            element = map_marginal(marginal, partial(np.take, indices=index))
            axes.plot(plotting.mask_unplottable(element.value), row, "o", color=colour)
            if _is_undetermined(marginal, index):
                axes.axhline(row, color=plotting.UNDETERMINED_COLOUR, linewidth=8, zorder=0, label="undetermined")
            elif element.lower is not None and element.upper is not None:
                _plot_interval(axes, row, np.array([element.lower, element.value, element.upper]), colour)
        if quantity.truth is not None:
            axes.axvline(float(plotting.mask_unplottable(quantity.truth.flat[index])), **plotting.TRUTH_STYLE)
        estimator_count = len(quantity.marginals)
        axes.set_yticks(range(estimator_count), list(quantity.marginals))
        axes.set(title=plotting.shorten_label(quantity.format_element(index)), ylim=(estimator_count - 0.4, -0.6))
        axes.locator_params("x", nbins=3)
    plotting.add_legend(figure)
    interval_names = " or ".join(dict.fromkeys(interval_labels.values()))
    return ReportPlot("estimates", f"Each panel shows the estimate of one element, with its {interval_names}.", figure)


def _plot_interval(axes: Axes, row: int, points: Array, colour: str) -> None:
    """Plot the interval of `points`: its lower bound, the estimate and its upper bound.

    An infinite bound is marked by an arrow at the edge of the panel, and the line ends at the estimate on that side.
    """
    bounds = points[[0, 2]]
    axes.plot(plotting.mask_unplottable(np.where(np.isinf(bounds), points[1], bounds)), [row, row], color=colour)
    for edge in np.flatnonzero(np.isinf(bounds)):
        transform = axes.get_yaxis_transform()
        axes.plot(edge, row, "<>"[edge], color=colour, transform=transform, clip_on=False, label="unbounded interval")


def _plot_curves(quantity: ReportQuantity, slices: list[ArraySlice], interval_labels: Mapping[str, str]) -> ReportPlot:
    """Plot each estimator in a separate panel, since their ranges may differ by orders of magnitude."""
    if quantity.is_predictive:
        interval_labels = {
            estimator: f"{label.split()[0]} prediction interval" for estimator, label in interval_labels.items()
        }
    is_continuous = not quantity.is_tabulated
    is_narrow = not is_continuous and len(quantity.marginals) == 1
    figure, panels = plotting.create_grid(
        len(slices),
        len(quantity.marginals),
        row_height=3 if is_continuous and len(slices) == 1 else 2.2,
        width=plotting.FIGURE_WIDTH * (0.6 if is_narrow else 1),
    )
    truth_style = plotting.TRUTH_STYLE if is_continuous else plotting.TRUTH_STYLE | {"linestyle": "", "marker": "x"}
    for array_slice, row in zip(slices, panels, strict=True):
        x = array_slice.coordinates
        for (estimator, marginal), axes in zip(quantity.marginals.items(), row, strict=True):
            curve = map_marginal(marginal, array_slice.extract)
            plotting.plot_estimate(axes, x, curve, estimator, interval_labels[estimator], is_continuous)
            if quantity.truth is not None:
                plotting.plot_line(axes, x, array_slice.extract(quantity.truth), **truth_style, zorder=2.2)
            axes.set_title(f"{plotting.shorten_label(array_slice.label)}: {estimator}")
            plotting.configure_x_axis(axes, array_slice.axis_labels[0], x)
    plotting.add_legend(figure)
    sentences = [f"This figure shows the estimate of {quantity.name}.", *_describe_uncertainty(quantity)]
    all_bounds = [bounds for marginal in quantity.marginals.values() for bounds in (marginal.lower, marginal.upper)]
    if any(bounds is not None and np.isinf(bounds).any() for bounds in all_bounds):
        sentences.append("The elements that are shaded grey are undetermined in at least one direction.")
    return ReportPlot(f"estimate-{quantity.name}", " ".join(sentences), figure)


def _plot_images(quantity: ReportQuantity, slices: list[ArraySlice]) -> ReportPlot:
    """Plot one row for each estimator and slice, with the estimate, its standard deviation and the truth."""
    rows = [(estimator, array_slice) for estimator in quantity.marginals for array_slice in slices]
    column_count = sum([True, quantity.has_std, quantity.truth is not None])
    figure, panels = plotting.create_image_grid([array_slice for _, array_slice in rows], column_count)
    has_grey_pixels = False
    for (estimator, array_slice), row in zip(rows, panels, strict=True):
        plane = map_marginal(quantity.marginals[estimator], array_slice.extract)
        truth = None if quantity.truth is None else array_slice.extract(quantity.truth)
        colour_range = plotting.compute_range(*(values for values in (plane.value, truth) if values is not None))
        title = f"{plotting.shorten_label(array_slice.label)}: {estimator}"
        plotting.plot_image(row[0], array_slice, plane.value, title, colour_range)
        if plane.std is not None:
            plotting.plot_std_image(row[1], array_slice, plane.std)
        elif quantity.has_std:
            row[1].remove()
        if truth is not None:
            plotting.plot_image(row[-1], array_slice, truth, "truth", colour_range)
        if not all(np.isfinite(values).all() for values in (plane.value, plane.std) if values is not None):
            has_grey_pixels = True
    location = "" if slices[0].label == quantity.name else " in planes through its centre"
    sentences = [f"This figure shows the estimate of {quantity.name}{location}.", *_describe_uncertainty(quantity)]
    if has_grey_pixels:
        sentences.append("Grey pixels are outside the domain, undetermined or undefined.")
    return ReportPlot(f"estimate-{quantity.name}", " ".join(sentences), figure)


def _describe_uncertainty(quantity: ReportQuantity) -> list[str]:
    """Return the caption's sentences on what the uncertainty includes, and on the estimators that have none."""
    sentences = []
    if quantity.is_predictive and quantity.has_std:
        distribution = "predictive" if list(quantity.marginals) == ["ML"] else "posterior predictive"
        sentences.append(f"Its uncertainty is that of the {distribution} distribution, which includes the noise.")
    estimators = [estimator for estimator, marginal in quantity.marginals.items() if marginal.std is None]
    if estimators:
        sentences.append(f"No standard deviation is available for {' or '.join(estimators)}.")
    estimators = [estimator for estimator, marginal in quantity.marginals.items() if marginal.lower is None]
    if estimators:
        sentences.append(f"No interval is available for {' or '.join(estimators)}.")
    return sentences
