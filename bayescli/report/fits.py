"""The section "Data, fit and residuals": the data, the forward model at each estimate, and their difference."""

from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes

from bayescli.core.arrays import Array
from bayescli.output.contents import get_trusted_mask, list_observation_suffixes
from bayescli.output.stored_result import Results
from bayescli.report import plotting
from bayescli.report.abscissas import Abscissa, find_data_abscissa
from bayescli.report.elements import ReportElement, ReportPlot, describe_omitted
from bayescli.report.quantities import list_real_parts
from bayescli.report.slices import ArraySlice, build_slices
from bayescli.report.whitening import build_whitened_residuals

# These limits bound the size of the page.
_MAX_FIT_COUNT = 8
_MAX_PROBLEM_COUNT = 3
# More data points than this are plotted behind the model's curve, which they would otherwise hide.
_MAX_FOREGROUND_POINT_COUNT = 500
# Against the index, up to this many model values are plotted as separate dashes instead of as a curve.
_MAX_DASH_COUNT = 15
# Model values at the same abscissa count as equal if they differ by at most this fraction of the largest magnitude.
_TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class _ObservationFit:
    """The data of one observation and each estimator's prediction of them, thinned by `strides` along each axis."""

    name: str
    data: Array
    predictions: dict[str, Array]
    strides: Array
    abscissa: Abscissa | None
    is_untrusted_problem: bool = False


@dataclass(frozen=True)
class _SliceFit:
    """A slice of the real or the imaginary part of an `_ObservationFit`, which fills one row of panels."""

    array_slice: ArraySlice
    data: Array
    predictions: dict[str, Array]


def build_fit_section(results: Results) -> list[ReportElement]:
    """Return one figure for each observation, or under `each` for each observation of a few problems."""
    suffixes = list_observation_suffixes(results)
    if not suffixes:
        return ["There are no data, so the estimates describe the prior distribution."]
    if "data_0" not in results.views:
        return ["The data were not stored with this result. Solve again to see the fit."]
    fits = [_load_fit(results, index, suffix) for index, suffix in enumerate(suffixes)]
    section: list[ReportElement] = []
    trusted_mask = get_trusted_mask(results)
    if trusted_mask is not None:
        problems = _select_problems(trusted_mask, fits[0].strides[0])
        section.append(f"The fit is shown for {len(problems)} of the {trusted_mask.size:,} problems.")
        fits = [
            _extract_problem(fit, problem, trusted_mask)
            for problem in problems
            for fit in fits
            if problem % fit.strides[0] == 0
        ]
    for index, fit in enumerate(fits[:_MAX_FIT_COUNT]):
        section.append(_plot_fit(fit))
        if trusted_mask is None:
            section += build_whitened_residuals(results, index, suffixes[index])
    return section + describe_omitted([fit.name for fit in fits[_MAX_FIT_COUNT:]])


def _load_fit(results: Results, observation_index: int, suffix: str) -> _ObservationFit:
    data = results.views[f"data_{observation_index}"]
    stored_strides = results.views[f"step_{observation_index}"]
    # No stride needs to be stored for the problem axis.
    strides = np.concatenate([np.ones(data.ndim - stored_strides.size, int), stored_strides])
    thinning = tuple(slice(None, None, stride) for stride in strides)
    keys = {estimator: f"{estimator}_prediction{suffix}" for estimator in results.summary["estimates"]}
    predictions = {estimator: results[key][thinning] for estimator, key in keys.items() if key in results.estimates}
    return _ObservationFit(f"data{suffix}", data, predictions, strides, find_data_abscissa(results, observation_index))


def _select_problems(trusted_mask: Array, stride: int) -> list[int]:
    """Select among every `stride`-th problem: the first untrusted, the first trusted, the last and the middle one."""
    thinned_mask = trusted_mask[::stride]
    candidates = [
        *np.flatnonzero(~thinned_mask)[:1],
        *np.flatnonzero(thinned_mask)[:1],
        thinned_mask.size - 1,
        thinned_mask.size // 2,
    ]
    distinct_problems = list(dict.fromkeys(int(row * stride) for row in candidates))
    return sorted(distinct_problems[:_MAX_PROBLEM_COUNT])


def _extract_problem(fit: _ObservationFit, problem: int, trusted_mask: Array) -> _ObservationFit:
    row = problem // fit.strides[0]
    return replace(
        fit,
        name=f"{fit.name} of problem {problem}",
        data=fit.data[row],
        predictions={estimator: values[row] for estimator, values in fit.predictions.items()},
        strides=fit.strides[1:],
        is_untrusted_problem=not trusted_mask[problem],
    )


def _split_into_slices(fit: _ObservationFit) -> list[_SliceFit]:
    data = np.atleast_1d(fit.data)
    strides = fit.strides if fit.strides.size else np.ones(1, int)
    slice_fits = []
    for name, get_part in list_real_parts(fit.name, data):
        for thinned_slice in build_slices(name, data.shape):
            # The axes and the label refer to the indices before thinning.
            slice_strides = strides[[isinstance(axis_index, slice) for axis_index in thinned_slice.index]]
            array_slice = replace(thinned_slice, edges=thinned_slice.edges * slice_strides[:, None], strides=strides)
            predictions = {
                estimator: array_slice.extract(get_part(np.atleast_1d(values)))
                for estimator, values in fit.predictions.items()
            }
            slice_fits.append(_SliceFit(array_slice, array_slice.extract(get_part(data)), predictions))
    return slice_fits


def _plot_fit(fit: _ObservationFit) -> ReportPlot:
    slice_fits = _split_into_slices(fit)
    sentences = [
        f"This figure shows the {fit.name}, the forward model at the estimate, and the residuals (data minus model)."
    ]
    if fit.is_untrusted_problem:
        sentences.append("This problem is UNTRUSTED.")
    if fit.strides.prod() > 1:
        sentences.append(f"The data are thinned by a factor of {fit.strides.prod():,}.")
    if slice_fits[0].array_slice.is_image:
        # Only one estimate is shown, since each would need another row of images.
        estimator = next((estimator for estimator in plotting.ESTIMATOR_COLOURS if estimator in fit.predictions), None)
        slices = [slice_fit.array_slice for slice_fit in slice_fits]
        figure, panels = plotting.create_image_grid(slices, column_count=3 if estimator else 1)
        for slice_fit, row in zip(slice_fits, panels, strict=True):
            _plot_images(row, slice_fit, estimator)
        if np.isnan(fit.data).any():
            sentences.append("Grey pixels are missing data.")
    else:
        figure, panels = plotting.create_grid(len(slice_fits), 2, row_height=2.9 if len(slice_fits) == 1 else 2.2)
        for slice_fit, (fit_axes, residual_axes) in zip(slice_fits, panels, strict=True):
            _plot_curves(fit_axes, residual_axes, slice_fit, fit.abscissa)
        plotting.add_legend(figure)
    return ReportPlot(f"fit-{fit.name}", " ".join(sentences), figure)


def _plot_images(row: Array, slice_fit: _SliceFit, estimator: str | None) -> None:
    """Fill the panels in `row` with the data and, if there is an `estimator`, with its prediction and residuals."""
    array_slice = slice_fit.array_slice
    data = slice_fit.data
    if estimator is None:
        plotting.plot_image(row[0], array_slice, data, array_slice.label, plotting.compute_robust_range(data))
        return
    prediction = slice_fit.predictions[estimator]
    colour_range = plotting.compute_robust_range(data, prediction)
    residuals = data - prediction
    _, max_residual = plotting.compute_range(abs(residuals))
    plotting.plot_image(row[0], array_slice, data, array_slice.label, colour_range)
    plotting.plot_image(row[1], array_slice, prediction, f"model at {estimator}", colour_range)
    plotting.plot_image(row[2], array_slice, residuals, "residuals", (-max_residual, max_residual), "RdBu_r")


def _plot_curves(fit_axes: Axes, residual_axes: Axes, slice_fit: _SliceFit, abscissa: Abscissa | None) -> None:
    array_slice = slice_fit.array_slice.with_abscissa(abscissa)
    has_abscissa = array_slice.positions is not None and all(
        _is_single_valued(array_slice.coordinates, values) for values in slice_fit.predictions.values()
    )
    if not has_abscissa:
        array_slice = slice_fit.array_slice
    x = array_slice.coordinates
    order = np.argsort(x, kind="stable")
    max_dash_count = 2 if has_abscissa else _MAX_DASH_COUNT
    data_zorder = 3 if x.size <= _MAX_FOREGROUND_POINT_COUNT else 1
    plotting.plot_points(fit_axes, x, slice_fit.data, color="#333333", label="data", zorder=data_zorder)
    residual_axes.axhline(0, color=plotting.GREY, linewidth=0.8)
    for estimator, prediction in slice_fit.predictions.items():
        colour = plotting.ESTIMATOR_COLOURS[estimator]
        label = f"model at {estimator}"
        if x.size > max_dash_count:
            plotting.plot_line(fit_axes, x[order], prediction[order], color=colour, label=label)
        else:
            plotting.plot_points(
                fit_axes, x, prediction, color=colour, label=label, marker="_", markersize=14, markeredgewidth=2
            )
        plotting.plot_points(residual_axes, x, slice_fit.data - prediction, color=colour)
    for axes, title in ((fit_axes, array_slice.label), (residual_axes, "residuals")):
        axes.set_title(title)
        plotting.configure_x_axis(axes, array_slice.axis_labels[0], x)


def _is_single_valued(x: Array, values: Array) -> bool:
    """Return whether `values` are equal wherever `x` is, so that they can be plotted as a function of `x`."""
    order = np.argsort(x)
    is_tied = np.diff(x[order]) == 0
    _, max_magnitude = plotting.compute_range(abs(values))
    return not (abs(np.diff(values[order]))[is_tied] > _TIE_TOLERANCE * max_magnitude).any()
