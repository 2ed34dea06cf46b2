"""Whitened residuals under correlated noise, whose raw residuals would look like a systematic error of the model."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import make_constant, substitute
from bayescli.output.contents import list_unknown_names
from bayescli.output.stored_result import Results
from bayescli.report import plotting
from bayescli.report.elements import ReportElement, ReportPlot
from bayescli.report.stored_spec import build_document, build_partial_spec, get_observation_settings
from bayescli.spec.observations import build_noise_target
from bayescli.spec.quantities import build_quantity

# The covariance matrix of this many data points is factorised in about a second.
_MAX_DATA_COUNT = 3000
# The keys, of an observation or of its noise, that make the noise correlated.
_CORRELATION_KEYS = {"kernel", "covariance", "precision", "whitening", "approximation_error"}


def build_whitened_residuals(results: Results, observation_index: int, suffix: str) -> list[ReportElement]:
    """Return a plot of the whitened residuals, or the reason why there is none. Return nothing for white noise."""
    settings = get_observation_settings(results.summary["spec"], observation_index)
    estimator = next((name for name in plotting.ESTIMATOR_COLOURS if f"{name}_prediction{suffix}" in results), None)
    if estimator is None or _CORRELATION_KEYS.isdisjoint([*settings, *settings["noise"]]):
        return []
    name = f"data{suffix}"
    prefix = f"The noise of the {name} is correlated, so the residuals may show a pattern. They are not whitened,"
    prediction = results[f"{estimator}_prediction{suffix}"]
    if "approximation_error" in settings:
        return [f"{prefix} because the approximation error is not stored with the result."]
    if prediction.size > _MAX_DATA_COUNT:
        return [f"{prefix} because that is slow for more than {_MAX_DATA_COUNT:,} data points."]
    try:
        residuals = _whiten_residuals(results, observation_index, estimator, prediction)
    except SpecError:
        return [f"{prefix} because the noise depends on a file or a value that is not stored with the result."]
    figure, ((residual_axes, histogram_axes),) = plotting.create_grid(1, 2, row_height=2.4)
    colour = plotting.ESTIMATOR_COLOURS[estimator]
    indices = np.arange(residuals.size)
    residual_axes.axhline(0, color=plotting.GREY, linewidth=0.8)
    plotting.plot_points(residual_axes, indices, residuals, color=colour)
    plotting.configure_x_axis(residual_axes, "index", indices)
    residual_axes.set_title(f"whitened residuals at {estimator}")
    plotting.plot_histogram(histogram_axes, residuals, colour)
    caption = (
        f"This figure shows the residuals of the {name}, whitened with the noise covariance. "
        "They should show no pattern, and have a standard deviation of at most about 1."
    )
    return [ReportPlot(f"whitened-{name}", caption, figure)]


def _whiten_residuals(results: Results, observation_index: int, estimator: str, prediction: Array) -> Array:
    """Whiten the observed residuals, with the noise's hyperparameters and all unknowns fixed at their estimates."""
    document = build_document(results).with_changes(results.summary["estimates"][estimator]["tuned"])
    noise = get_observation_settings(document.values, observation_index)["noise"]
    estimates = {name: results[f"{name}_{estimator}"] for name in list_unknown_names(results)}
    spec, scope = build_partial_spec(results, {"data": 0, "forward": "identity", "noise": noise}, estimates)
    ((_, settings),) = spec.keyed_observations
    residuals = results.views[f"data_{observation_index}"] - prediction
    missing_mask = np.isnan(residuals)
    target = build_noise_target(settings, build_quantity(make_constant(np.where(missing_mask, 0, prediction))))
    if target.is_complex:
        residuals = np.where(missing_mask, np.nan, [residuals.real, residuals.imag])
    residuals = residuals.reshape(target.node.shape)
    observed_mask = ~np.isnan(residuals)
    observed_target = replace(target, observed_mask=None if observed_mask.all() else observed_mask)
    term = settings.noise.build_term(scope, observed_target)
    assert isinstance(term, GaussianTerm)
    (whitened,) = substitute([term.whitened], {target.node: make_constant(np.nan_to_num(residuals))})
    return np.asarray(whitened.value)
