"""A character plot of a one-dimensional estimate with its interval."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.result import Marginal

_ROW_COUNT = 12
_LABEL_WIDTH = 10  # Characters for the labels of the vertical axis.
_LAST_INDEX_WIDTH = 7  # Characters for the label at the right end of the horizontal axis.
_INTERVAL_MARKER = "\u2591"
_ESTIMATE_MARKER = "\u2022"
_TRUTH_MARKER = "\u00b7"
_VERTICAL_AXIS = "\u2502"
_HORIZONTAL_AXIS = "\u2500"
_AXIS_CORNER = "\u2514"


def render_field_plot(marginal: Marginal, truth: Array | None, max_width: int) -> list[str]:
    """Return the lines of a plot of `marginal`, whose arrays have shape (n,), in at most `max_width` data columns.

    A column that represents several elements shows their mean and the envelope of their intervals. There are no lines
    if no value is finite.
    """
    estimate = marginal.value
    lower = estimate if marginal.lower is None else marginal.lower
    upper = estimate if marginal.upper is None else marginal.upper
    plotted_values = np.concatenate([estimate, lower, upper, estimate if truth is None else truth])
    finite_values = plotted_values[np.isfinite(plotted_values)]
    if not finite_values.size:
        return []
    minimum = finite_values.min()
    maximum = finite_values.max()

    # A short field gets an equal number of columns for each element.
    width = min(max_width, estimate.size * max(max_width // estimate.size, 1))
    first_indices = np.arange(width) * estimate.size // width
    element_counts = np.maximum(np.diff(first_indices, append=estimate.size), 1)

    def to_row_indices(values: Array) -> Array:
        depths = maximum - np.clip(values, minimum, maximum)
        return np.round(depths / ((maximum - minimum) or 1) * (_ROW_COUNT - 1))

    row_indices = np.arange(_ROW_COUNT)[:, None]
    canvas = np.full((_ROW_COUNT, width), " ")
    top_rows = to_row_indices(np.maximum.reduceat(upper, first_indices))
    bottom_rows = to_row_indices(np.minimum.reduceat(lower, first_indices))
    canvas[(row_indices >= top_rows) & (row_indices <= bottom_rows)] = _INTERVAL_MARKER
    for values, marker in ((truth, _TRUTH_MARKER), (estimate, _ESTIMATE_MARKER)):
        if values is not None:
            column_means = np.add.reduceat(values, first_indices) / element_counts
            canvas[row_indices == to_row_indices(column_means)] = marker

    labels = [f"{maximum:.3g}", *[""] * (_ROW_COUNT - 2), f"{minimum:.3g}"]
    lines = [
        f"{label:>{_LABEL_WIDTH}} {_VERTICAL_AXIS}{''.join(row)}".rstrip()
        for label, row in zip(labels, canvas, strict=True)
    ]
    legend = f"{_ESTIMATE_MARKER} estimate"
    if marginal.lower is not None:
        legend += f"  {_INTERVAL_MARKER} interval"
    if truth is not None:
        legend += f"  {_TRUTH_MARKER} truth"
    return lines + _render_horizontal_axis(width, estimate.size, legend)


def _render_horizontal_axis(width: int, element_count: int, legend: str) -> list[str]:
    """Return the axis, and a line with the first index, `legend` and the last index."""
    margin = " " * (_LABEL_WIDTH + 1)
    legend_width = max(width - _LAST_INDEX_WIDTH - 1, 0)
    return [
        margin + _AXIS_CORNER + _HORIZONTAL_AXIS * width,
        f"{margin} 0{legend:^{legend_width}}{element_count - 1:>{_LAST_INDEX_WIDTH}}",
    ]
