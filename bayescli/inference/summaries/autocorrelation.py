"""The note on residuals whose neighbours are positively correlated, with a spec that models that correlation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, Shape, squeeze_shape
from bayescli.core.errors import format_key_path
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Node, make_constant, substitute
from bayescli.problem import Observation, Problem
from bayescli.result import Estimate, Note, NoteCode

# The lag-1 correlation must be this many standard errors above 0. Chance gives that in under 1 of 4,000 tests.
_MIN_SCORE = 3.5
# The score of n pairs is at most √n, so fewer data are not tested.
_MIN_DATA_COUNT = 14
# A lag-1 correlation below this inflates the std of a mean by less than a quarter.
_MIN_CORRELATION = 0.2
# Symmetric residuals are clipped at this multiple of their mean magnitude, which is 1.6 std if they are Gaussian.
_CLIP_FACTOR = 2
# Residuals whose mean square is below this fraction of the specified variance are a bias of the fit, not noise.
MIN_VARIANCE_FRACTION = 0.25
# Of larger data, only a central window of this many elements is tested.
_MAX_WINDOW_SIZE = 2**14
# One-dimensional data are also tested in the order of up to this many inputs.
_MAX_INPUT_COUNT = 4
# A noise covariance is factorised as a dense matrix, which takes seconds at this many data.
_MAX_KERNEL_SIZE = 5000
# The correlations to which a suggested length is fitted are limited to this range.
_FITTED_CORRELATION_RANGE = (0.01, 0.99)
# The lengths that are tried, in units of the mean distance between neighbours.
_RELATIVE_LENGTH_RANGE = (0.01, 100)
_LENGTH_COUNT = 100


@dataclass
class _Finding:
    """Autocorrelation along the axes of the data, or in the order of an input."""

    # The lag-1 correlation along each axis, and the axes on which it is significant.
    correlations: list[float]
    axes: list[int]
    input_name: str | None = None


def measure_autocorrelation(residuals: Array, signal_fractions: Any, is_symmetric: bool) -> tuple[Array, Array]:
    """Return the lag-1 correlation of `residuals` along each axis, and whether it is significant and appreciable.

    `residuals` has the shape (problem, *data shape), with NaN for missing data, and both results have the shape
    (problem, axis). `signal_fractions` is each problem's degrees of freedom for signal divided by its number of data.
    The sum of the neighbours' products is divided by the root of their sum of squares (Efron, 1969), so the test also
    holds for heavy tails and unequal variances. Skewed residuals, such as those of counts, must not be `is_symmetric`.
    """
    axes = tuple(range(1, residuals.ndim))
    is_observed = np.isfinite(residuals)
    values = np.where(is_observed, residuals, 0)
    data_counts = np.maximum(is_observed.sum(axes, keepdims=True), 1)
    # Fourth powers of unscaled residuals could overflow or underflow.
    magnitudes = abs(values).sum(axes, keepdims=True) / data_counts
    values /= np.where(magnitudes > 0, magnitudes, 1)
    if is_symmetric:
        np.clip(values, -_CLIP_FACTOR, _CLIP_FACTOR, out=values)
    variances = (values**2).sum(axes) / data_counts.ravel()
    correlations = []
    are_significant = []
    for axis in axes:
        heads = (slice(None),) * axis + (slice(None, -1),)
        tails = (slice(None),) * axis + (slice(1, None),)
        products = values[heads] * values[tails]
        sums = products.sum(axes)
        normalisers = variances * (is_observed[heads] & is_observed[tails]).sum(axes)
        correlations.append(sums / np.where(normalisers > 0, normalisers, 1))
        are_significant.append(sums > _MIN_SCORE * np.sqrt((products**2).sum(axes)))
    # A fit that removes a fraction q of white noise leaves a lag-1 correlation of at most q / (1 - q). It is positive
    # if the fit removes high frequencies, and negative under a smoothing prior.
    fractions = np.minimum(signal_fractions, 0.5)
    min_correlations = np.maximum(fractions / (1 - fractions), _MIN_CORRELATION)
    return np.transpose(correlations), np.transpose(are_significant & (np.array(correlations) > min_correlations))


def list_autocorrelation_notes(
    problem: Problem, estimate: Estimate, get_inputs: Callable[[], Mapping[str, Array]]
) -> list[Note]:
    """Return a note for each observation whose residuals are autocorrelated.

    `get_inputs` returns the vector inputs of the forward models, by which the data may be ordered.
    """
    notes = []
    signal_fraction = estimate.diagnostics.get("dofs", 0) / max(problem.data_count, 1)
    for observation, prediction in zip(problem.observations, estimate.predictions, strict=False):
        if not is_autocorrelation_testable(observation):
            continue
        shape = squeeze_shape(observation.data.shape)
        inputs = {}
        if len(shape) == 1 and _has_independent_noise(observation):
            inputs = {name: values for name, values in get_inputs().items() if values.shape == shape}
        test = _ResidualTest(problem, observation, inputs, signal_fraction)
        finding = test.run(estimate, prediction)
        if finding:
            notes.append(Note(NoteCode.AUTOCORRELATED_RESIDUALS, _format_message(observation, finding, inputs)))
    return notes


def _has_independent_noise(observation: Observation) -> bool:
    term = observation.term
    return not isinstance(term, GaussianTerm) or isinstance(term.covariance, DiagonalCovariance)


def is_autocorrelation_testable(observation: Observation) -> bool:
    """Return whether `observation` has enough data, and a noise correlation that is specified and cheap to remove."""
    term = observation.term
    if observation.data_count < _MIN_DATA_COUNT or observation.has_inflated_noise:
        return False
    if not isinstance(term, GaussianTerm) or _has_independent_noise(observation):
        return True
    return term.length_hyperparameter is None and observation.data_count <= _MAX_KERNEL_SIZE


def _select_window(shape: Shape) -> tuple[slice, ...]:
    """Return a central window of at most `_MAX_WINDOW_SIZE` elements, by halving the longest axis repeatedly."""
    lengths = list(shape)
    while math.prod(lengths) > _MAX_WINDOW_SIZE:
        lengths[lengths.index(max(lengths))] //= 2
    starts = [(full_length - length) // 2 for full_length, length in zip(shape, lengths, strict=True)]
    return tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))


class _ResidualTest:
    """The test of one observation's residuals, in the order of the data and in that of each of `inputs`."""

    def __init__(
        self, problem: Problem, observation: Observation, inputs: Mapping[str, Array], signal_fraction: float
    ) -> None:
        self._problem = problem
        self._observation = observation
        self._inputs = inputs
        self._signal_fraction = signal_fraction
        self._shape = squeeze_shape(observation.data.shape)
        self._window = _select_window(self._shape)

    def run(self, estimate: Estimate, prediction: Array) -> _Finding | None:
        """Return the strongest autocorrelation of the residuals of `estimate`, if there is any."""
        observation = self._observation
        data = observation.data.reshape(self._shape)[self._window]
        predicted = prediction.reshape(self._shape)[self._window]
        # Most fits end at this screening, which needs neither the noise model nor a pass over all of a large image.
        if not self._find(np.log(data / predicted) if observation.is_multiplicative else data - predicted):
            return None
        names = self._problem.unknowns
        point = {name: estimate.marginals[name].value for name in names}
        finding = self._find(self._standardise_residuals(point, prediction))
        if finding and estimate.draws.keys() >= names.keys():
            # A mean between two modes fits badly under the right model, whereas the residuals of a posterior draw have
            # exactly the distribution of the noise (Johnson, 2007).
            draw = {name: estimate.draws[name][0, -1] for name in names}
            if not self._find(self._standardise_residuals(draw, None)):
                return None
        return finding

    def _find(self, residuals: Array | None) -> _Finding | None:
        """Return the strongest significant autocorrelation of `residuals`, which cover the window."""
        if residuals is None:
            return None
        sequences: dict[str | None, Array] = {None: residuals}
        if residuals.ndim == 1:
            is_observed = ~np.isnan(residuals)
            sequences[None] = residuals[is_observed]
            for name, values in list(self._inputs.items())[:_MAX_INPUT_COUNT]:
                order = np.argsort(values[self._window][is_observed], kind="stable")
                # An increasing input replaces the index, since its spacing may be irregular.
                if np.all(np.diff(values) > 0):
                    sequences.pop(None, None)
                sequences[name] = residuals[is_observed][order]
        term = self._observation.term
        is_symmetric = not self._observation.embeds_data and (isinstance(term, GaussianTerm) or bool(term.potential))
        findings = []
        for input_name, sequence in sequences.items():
            correlations, mask = measure_autocorrelation(sequence[None], self._signal_fraction, is_symmetric)
            if mask.any():
                findings.append(_Finding(correlations[0].tolist(), np.flatnonzero(mask).tolist(), input_name))
        return max(findings, key=lambda finding: max(finding.correlations), default=None)

    def _standardise_residuals(self, point: Mapping[str, Array], prediction: Array | None) -> Array | None:
        """Return the whitened or Pearson residuals in the window, or None if they are far smaller than the noise.

        `prediction` is the forward model at `point`, if that is known.
        """
        observation = self._observation
        term = observation.term
        unknowns = {self._problem.unknowns[name].node: make_constant(value) for name, value in point.items()}

        def evaluate(node: Node) -> Array:
            if prediction is not None:
                (node,) = substitute([node], {observation.prediction.node: make_constant(prediction)})
            return np.asarray(substitute([node], unknowns)[0].value)

        is_observed = ~np.isnan(observation.data)
        if isinstance(term, GaussianTerm):
            values = evaluate(term.whitened)
        elif term.potential:
            values = evaluate(term.potential.build_residual())
            if term.potential.has_nonnegative_domain:
                values = values / np.sqrt(evaluate(term.potential.argument))
        else:
            # The mean and the scale of an `energy` are not known.
            values = (observation.data - evaluate(observation.prediction.node))[is_observed]
            values = (values - values.mean()) / values.std()
        if not term.hyperparameters and np.mean(values**2) < MIN_VARIANCE_FRACTION:
            return None
        if not _has_independent_noise(observation) or values.size != observation.data_count:
            return values.ravel()
        residuals = np.full(observation.data.shape, np.nan)
        residuals[is_observed] = values.ravel()
        return residuals.reshape(self._shape)[self._window]


def _fit_length(correlation: float, distances: Array) -> float:
    """Return the length of the exponential kernel whose mean correlation at `distances` is nearest to `correlation`."""
    lengths = distances.mean() * np.geomspace(*_RELATIVE_LENGTH_RANGE, _LENGTH_COUNT)
    mean_correlations = np.exp(-distances / lengths[:, None]).mean(axis=1)
    return float(lengths[np.argmin(abs(mean_correlations - np.clip(correlation, *_FITTED_CORRELATION_RANGE)))])


def _format_kernel(observation: Observation, finding: _Finding, inputs: Mapping[str, Array]) -> str | None:
    """Return the spec of a kernel that has the correlations of `finding`, or None if an input has repeated values."""
    is_observed = ~np.isnan(observation.data.ravel())
    if len(finding.correlations) > 1:
        lengths = [f"{_fit_length(correlation, np.ones(1)):.2g}" for correlation in finding.correlations]
        return f"{{type: exponential, length: [{', '.join(lengths)}]}}"
    positions = inputs[finding.input_name] if finding.input_name else np.arange(is_observed.size)
    distances = np.diff(np.sort(positions[is_observed]))
    if not np.all(distances > 0):
        return None
    points = f", points: {finding.input_name}" if finding.input_name else ""
    return f"{{type: exponential, length: {_fit_length(finding.correlations[0], distances):.2g}{points}}}"


def _format_hint(observation: Observation, finding: _Finding, inputs: Mapping[str, Array]) -> str:
    """Return the sentence that gives the spec for correlated noise."""
    term = observation.term
    key = format_key_path(term.key)
    if not _has_independent_noise(observation):
        return f"To estimate the correlation under MAP or CM, give {key} an exponential kernel with `length: auto`."
    if observation.data_count > _MAX_KERNEL_SIZE:
        return f"To model the noise of this many data, give {key} the type gaussian and a sparse `precision`."
    kernel = None if observation.prediction.is_complex else _format_kernel(observation, finding, inputs)
    if kernel is None:
        return f"To model the noise, give {key} the type gaussian and a `covariance`."
    if observation.embeds_data or observation.is_multiplicative:
        return (
            "To model the correlation under MAP or CM, multiply the prediction by exp(e), where e is a new unknown of "
            f"its shape with the prior `{{type: gaussian, std: auto, kernel: {kernel}}}`."
        )
    covariance = term.covariance if isinstance(term, GaussianTerm) else None
    if isinstance(covariance, DiagonalCovariance) and not covariance.common_std:
        return f"To model the noise, add `kernel: {kernel}` beside the `std` of {key}."
    return f"To model the noise, set {key} to `{{type: gaussian, std: auto, kernel: {kernel}}}`."


def _format_message(observation: Observation, finding: _Finding, inputs: Mapping[str, Array]) -> str:
    """Return the message of the note on `finding`."""
    axis = max(finding.axes, key=lambda axis: finding.correlations[axis])
    direction = ""
    if finding.input_name:
        direction = f" in the order of {finding.input_name}"
    elif len(finding.correlations) > 1:
        direction = f" along axis {axis}"
    parent_key = observation.term.key[:-1]
    description = "the residuals" if _has_independent_noise(observation) else "the whitened residuals"
    if parent_key:
        description += f" of {format_key_path(parent_key)}"
    return (
        f"{description} are autocorrelated: neighbours{direction} have a correlation of "
        f"{min(finding.correlations[axis], 1):.2f}. Either the forward model misses a feature of the data, or the "
        f"noise is correlated, and the stds may be too small. {_format_hint(observation, finding, inputs)}"
    )
