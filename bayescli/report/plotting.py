"""The style, the layouts and the plotting primitives of all figures.

Every primitive accepts any number of values, including NaN and infinity. Figure sizes are in inches.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from bayescli.core.arrays import Array
from bayescli.report.slices import ArraySlice
from bayescli.result import Marginal

# The colours are from the colour-blind-safe palette of Okabe and Ito. Where only one estimate can be shown, the order
# of the estimators is the order of preference.
ESTIMATOR_COLOURS = {"CM": "#0072b2", "MAP": "#e69f00", "ML": "#009e73"}
CHAIN_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
GREY = "#777777"
UNTRUSTED_COLOUR = "#c62828"
UNDETERMINED_COLOUR = "#dddddd"
TRUTH_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1, "label": "truth"}
FIGURE_WIDTH = 10

_RC_PARAMETERS = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 5),
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
# The height that a figure has in addition to its rows of panels.
_FIGURE_MARGIN = 0.3
_MAX_LEGEND_COLUMN_COUNT = 6
# Integer ticks are multiples of these steps, times a power of ten.
_TICK_STEPS = [1, 2, 5, 10]

# More points along a curve, or pixels along an image axis, would not be visible.
_MAX_POINT_COUNT = 2000
_MAX_PIXEL_COUNT = 1200
# A longer label is shortened in the middle, and retains the given number of trailing characters.
_MAX_LABEL_LENGTH = 28
_LABEL_SUFFIX_LENGTH = 14
# Matplotlib's axis calculations may overflow for larger magnitudes.
_MAX_PLOTTABLE_MAGNITUDE = 1e150
# A range below this fraction of the values' magnitude is treated as rounding error.
_MIN_RELATIVE_RANGE = 1e-9

# An axis is logarithmic if its largest value is this many times its smallest, and its median is below the following
# fraction of the largest.
_MIN_LOG_AXIS_RATIO = 100
_MAX_LOG_AXIS_MEDIAN_FRACTION = 0.15
# Coordinates within this distance of an integer get integer ticks.
_INTEGER_TOLERANCE = 1e-6

# In points. The marker size is this scale over the square root of the number of markers, clipped to the range.
_MARKER_SIZE_SCALE = 40
_MARKER_SIZE_RANGE = (1, 4.5)
# Up to this many error bars are distinguishable. More are drawn fainter, like a band.
_MAX_DISTINCT_BAR_COUNT = 30
# In points. An undetermined element is shaded with this width over the number of elements, clipped to the range.
_SHADING_WIDTH_SCALE = 200
_SHADING_WIDTH_RANGE = (0.5, 12)
# The minimum horizontal margin beside error bars, as a fraction of the axis.
_MIN_BAR_MARGIN = 0.02

# The colour scale of a constant image extends by this fraction of its value on each side.
_CONSTANT_IMAGE_MARGIN = 0.05
# An image with at most this many pixels along each axis is drawn without interpolation.
_MAX_UNINTERPOLATED_LENGTH = 300
# Cells are square if that gives a height-to-width ratio in this range. Otherwise the panel has the default ratio.
_ASPECT_RATIO_RANGE = (0.35, 2.5)
_DEFAULT_ASPECT_RATIO = 0.75
# The maximum side of an image panel, and its maximum width in a row of three panels.
_MAX_IMAGE_SIDE = 3.4
_NARROW_IMAGE_WIDTH = 2.2
# The space for the labels and the colour bar of an image panel.
_IMAGE_MARGIN_WIDTH = 1.2
_IMAGE_MARGIN_HEIGHT = 0.6

# The quantiles that bound the central 98%, to which a scale is restricted if outliers would compress it.
_ROBUST_QUANTILES = (0.01, 0.99)
# That is the case if the central values span less than this fraction of the full range.
_MAX_ROBUST_RANGE_FRACTION = 0.25
# Draws whose range is below this fraction of their magnitude are reported as constant.
_MIN_HISTOGRAM_RELATIVE_RANGE = 1e-12
# The number of bins is this factor times the square root of the number of values, clipped to the range.
_BIN_COUNT_FACTOR = 1.1
_BIN_COUNT_RANGE = (8, 36)


@contextmanager
def use_report_style() -> Iterator[None]:
    """Override the user's matplotlibrc, so that no label is interpreted as TeX, and suppress harmless warnings."""
    with style.context(["default", _RC_PARAMETERS]), np.errstate(all="ignore"), warnings.catch_warnings():
        # A name with a missing glyph is still legible in the caption, which the browser renders.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def create_grid(
    row_count: int, column_count: int, row_height: float, width: float = FIGURE_WIDTH
) -> tuple[Figure, Array]:
    """Return a figure and its panels, as an array of shape (row_count, column_count)."""
    figure = Figure((width, row_count * row_height + _FIGURE_MARGIN), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def create_wrapped_grid(panel_count: int, max_column_count: int, row_height: float) -> tuple[Figure, list[Axes]]:
    """Return a figure and `panel_count` panels of equal width, in rows of up to `max_column_count`."""
    column_count = min(panel_count, max_column_count)
    width = FIGURE_WIDTH * max(column_count / max_column_count, 0.5)
    figure, panels = create_grid(math.ceil(panel_count / column_count), column_count, row_height, width)
    for unused_axes in panels.flat[panel_count:]:
        unused_axes.remove()
    return figure, list(panels.flat[:panel_count])


def create_image_grid(slices: list[ArraySlice], column_count: int) -> tuple[Figure, Array]:
    """Return a figure and its panels, with one row for each of `slices`, sized for their aspect ratios."""
    aspect_ratio = max(map(_select_aspect_ratio, slices))
    max_width = _NARROW_IMAGE_WIDTH if column_count > 2 else _MAX_IMAGE_SIDE
    panel_width = min(max_width, _MAX_IMAGE_SIDE / aspect_ratio)
    row_height = panel_width * aspect_ratio + _IMAGE_MARGIN_HEIGHT
    width = min(column_count * (panel_width + _IMAGE_MARGIN_WIDTH), FIGURE_WIDTH)
    figure, panels = create_grid(len(slices), column_count, row_height, width)
    figure.set_layout_engine("compressed")
    return figure, panels


def add_legend(figure: Figure) -> None:
    """Add one legend, below the figure, for the labelled artists of all panels."""
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        column_count = min(len(handles), _MAX_LEGEND_COLUMN_COUNT)
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=column_count)


def shorten_label(label: str) -> str:
    """Replace the middle of a long label by an ellipsis."""
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    prefix_length = _MAX_LABEL_LENGTH - _LABEL_SUFFIX_LENGTH - 1
    return f"{label[:prefix_length]}\N{HORIZONTAL ELLIPSIS}{label[-_LABEL_SUFFIX_LENGTH:]}"


def mask_unplottable(values: Array) -> Array:
    """Replace the values that are infinite, or too large for an axis, by NaN."""
    return np.where(abs(values) < _MAX_PLOTTABLE_MAGNITUDE, values, np.nan)


def compute_range(*arrays: Array) -> tuple[float, float]:
    """Return the minimum and the maximum of the plottable values in `arrays`, or zeros if there are none."""
    values = _concatenate_plottable(arrays)
    lower = np.fmin.reduce(values)
    upper = np.fmax.reduce(values)
    return (0.0, 0.0) if np.isnan(lower) else (float(lower), float(upper))


def compute_robust_range(*arrays: Array) -> tuple[float, float]:
    """Return the range of `arrays`, or that of their central 98% if outliers would compress the other values."""
    values = _concatenate_plottable(arrays)
    lower, upper = compute_range(values)
    if lower == upper:
        return lower, upper
    central_lower, central_upper = np.nanquantile(values, _ROBUST_QUANTILES)
    min_width = _MIN_RELATIVE_RANGE * max(-lower, upper)
    if min_width < central_upper - central_lower < _MAX_ROBUST_RANGE_FRACTION * (upper - lower):
        return central_lower, central_upper
    return lower, upper


def compute_envelope(x: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Split a curve into at most `_MAX_POINT_COUNT` bins, and return the first x, the minimum and the maximum of each.

    Unlike thinning, this preserves every spike.
    """
    bin_starts = np.arange(0, x.size, math.ceil(x.size / _MAX_POINT_COUNT))
    minima = np.fmin.reduceat(mask_unplottable(lower), bin_starts)
    maxima = np.fmax.reduceat(mask_unplottable(upper), bin_starts)
    return x[bin_starts], minima, maxima


def locate_marked_bins(x: Array, mask: Array) -> Array:
    """Return the first x of each bin of `compute_envelope` in which `mask` has a true element."""
    bin_positions, _, maxima = compute_envelope(x, mask, mask)
    return bin_positions[maxima > 0]


def show_message(axes: Axes, text: str) -> None:
    """Show `text` instead of a plot."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=GREY)
    axes.set(xticks=[], yticks=[])


def configure_x_axis(axes: Axes, label: str, x: Array) -> None:
    """Label the x axis. Use a logarithmic scale if `x` spans several decades, and integer ticks if it is integer."""
    lower, upper = compute_range(x)
    axes.set_xlabel(shorten_label(label))
    if 0 < _MIN_LOG_AXIS_RATIO * lower <= upper and np.nanmedian(x) < _MAX_LOG_AXIS_MEDIAN_FRACTION * upper:
        axes.set_xscale("log")
        # The default formatters produce mathtext, which is disabled.
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif np.allclose(x, x.round(), rtol=0, atol=_INTEGER_TOLERANCE) and (upper - lower >= 1 or x.size == 1):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=_TICK_STEPS, min_n_ticks=1))


def plot_line(axes: Axes, x: Array, y: Array, **properties: Any) -> None:
    """Plot a curve, or its envelope if it has too many points. `properties` are passed to Matplotlib."""
    if x.size > _MAX_POINT_COUNT:
        bin_positions, minima, maxima = compute_envelope(x, y, y)
        x = bin_positions.repeat(2)
        y = np.column_stack([minima, maxima]).ravel()
    axes.plot(x, mask_unplottable(y), **properties)


def plot_points(axes: Axes, x: Array, y: Array, **properties: Any) -> None:
    """Plot markers whose size decreases with their number. `properties` are passed to Matplotlib."""
    defaults: dict[str, Any] = {
        "marker": "o",
        "markersize": float(np.clip(_MARKER_SIZE_SCALE / np.sqrt(max(x.size, 1)), *_MARKER_SIZE_RANGE)),
        "markeredgewidth": 0,
        "rasterized": x.size > _MAX_POINT_COUNT,
    }
    axes.plot(mask_unplottable(x), mask_unplottable(y), linestyle="", **(defaults | properties))


def plot_estimate(
    axes: Axes, x: Array, marginal: Marginal, estimator: str, interval_label: str, is_continuous: bool
) -> None:
    """Plot an estimate and its interval: a curve with a band if `is_continuous`, else markers with error bars.

    Where the interval is unbounded, the full height of the panel is shaded.
    """
    colour = ESTIMATOR_COLOURS[estimator]
    if is_continuous:
        plot_line(axes, x, marginal.value, color=colour, label=estimator, zorder=2.1)
    else:
        plot_points(axes, x, marginal.value, color=colour, label=estimator, zorder=2.1)
        axes.margins(x=max(0.5 / x.size, _MIN_BAR_MARGIN))
    if marginal.lower is None or marginal.upper is None:
        return
    envelope = compute_envelope(x, marginal.lower, marginal.upper)
    label = f"{estimator}, {interval_label}"
    if is_continuous:
        axes.fill_between(*envelope, color=colour, alpha=0.25, linewidth=0, label=label)
    else:
        axes.vlines(*envelope, color=colour, alpha=0.6 if x.size <= _MAX_DISTINCT_BAR_COUNT else 0.25, label=label)
    unbounded_positions = locate_marked_bins(x, np.isinf(marginal.lower) | np.isinf(marginal.upper))
    if unbounded_positions.size:
        axes.vlines(
            unbounded_positions,
            ymin=0,
            ymax=1,
            transform=axes.get_xaxis_transform(),
            color=UNDETERMINED_COLOUR,
            linewidth=np.clip(_SHADING_WIDTH_SCALE / x.size, *_SHADING_WIDTH_RANGE),
            label="undetermined",
            zorder=0,
        )


def plot_image(
    axes: Axes,
    array_slice: ArraySlice,
    values: Array,
    title: str,
    colour_range: tuple[float, float] | None = None,
    colour_map: str = "viridis",
) -> None:
    """Plot `values` with row 0 at the top, non-finite values in grey, and a colour bar."""
    axes.set_title(title)
    min_value, max_value = compute_range(values)
    lower, upper = (min_value, max_value) if colour_range is None else colour_range
    if upper - lower <= _MIN_RELATIVE_RANGE * abs(upper):
        # The scale is widened, so that rounding errors do not appear as a pattern.
        lower -= _CONSTANT_IMAGE_MARGIN * (abs(lower) if lower else 1)
        upper += _CONSTANT_IMAGE_MARGIN * (abs(upper) if upper else 1)
    (top, bottom), (left, right) = array_slice.edges
    thinning = tuple(slice(None, None, math.ceil(length / _MAX_PIXEL_COUNT)) for length in values.shape)
    image = axes.imshow(
        mask_unplottable(values[thinning]),
        colormaps[colour_map].with_extremes(bad="#d9d9d9"),
        vmin=lower,
        vmax=upper,
        extent=(left, right, bottom, top),
        aspect="auto",
        interpolation="nearest" if max(values.shape) <= _MAX_UNINTERPOLATED_LENGTH else "auto",
    )
    aspect_ratio = _select_aspect_ratio(array_slice)
    axes.set_box_aspect(aspect_ratio)
    _configure_image_axes(axes, array_slice)
    extension = _select_colour_bar_extension(min_value < lower, max_value > upper)
    axes.figure.colorbar(image, ax=axes, extend=extension, pad=0.03, aspect=20 * min(aspect_ratio, 1.2))


def plot_std_image(axes: Axes, array_slice: ArraySlice, std: Array) -> None:
    """Plot a standard deviation. The scale starts at or below half the maximum, so a uniform std does not look zero."""
    lower, upper = compute_range(std)
    plot_image(axes, array_slice, std, "standard deviation", (min(lower, upper / 2), upper), "magma")


def plot_histogram(axes: Axes, values: Array, colour: str) -> None:
    """Plot a histogram of the vector `values`, or a message if they are constant or none is finite."""
    values = values[np.isfinite(mask_unplottable(values))]
    lower, upper = compute_robust_range(values) if values.size else (0.0, 0.0)
    if upper - lower <= _MIN_HISTOGRAM_RELATIVE_RANGE * abs(upper):
        show_message(axes, f"constant at {lower:.6g}" if values.size else "no finite draws")
        return
    if (lower, upper) != compute_range(values):
        axes.text(1, 1, "central 98%", transform=axes.transAxes, ha="right", va="top", color=GREY, fontsize=7)
    bin_count = int(np.clip(_BIN_COUNT_FACTOR * values.size**0.5, *_BIN_COUNT_RANGE))
    counts, edges = np.histogram(values, bin_count, (lower, upper))
    axes.stairs(counts, edges, fill=True, color=colour, alpha=0.75)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.locator_params("x", nbins=4)


def _concatenate_plottable(arrays: tuple[Array, ...]) -> Array:
    return np.concatenate([mask_unplottable(array).ravel() for array in arrays])


def _select_aspect_ratio(array_slice: ArraySlice) -> float:
    """Return the height-to-width ratio of the panel for an image."""
    height, width = abs(np.diff(array_slice.edges)[:, 0])
    min_ratio, max_ratio = _ASPECT_RATIO_RANGE
    if "problem" not in array_slice.axis_labels and min_ratio <= height / width <= max_ratio:
        return float(height / width)
    return _DEFAULT_ASPECT_RATIO


def _configure_image_axes(axes: Axes, array_slice: ArraySlice) -> None:
    y_label, x_label = array_slice.axis_labels
    subplot_spec = axes.get_subplotspec()
    is_first_column = subplot_spec is not None and subplot_spec.is_first_col()
    axes.set(xlabel=x_label, ylabel=y_label if is_first_column else "")
    for axis, label in ((axes.yaxis, y_label), (axes.xaxis, x_label)):
        is_index = not label.startswith(("position", "x", "y"))
        axis.set_major_locator(MaxNLocator(nbins=5, integer=is_index, steps=_TICK_STEPS))


def _select_colour_bar_extension(is_clipped_below: bool, is_clipped_above: bool) -> str:
    if is_clipped_below:
        return "both" if is_clipped_above else "min"
    return "max" if is_clipped_above else "neither"
