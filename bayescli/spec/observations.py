"""Construction of a likelihood from the data, the forward model and the noise distribution of one observation."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayescli.core.arrays import Array, Shape, describe_first_index, describe_shape, squeeze_shape
from bayescli.core.errors import KeyPath, SpecError, attach_key
from bayescli.distributions.distribution import DistributionTarget
from bayescli.distributions.terms import Term
from bayescli.geometry.grid import Grid
from bayescli.graph import Node, build_jvp, make_constant, make_variable
from bayescli.graph.elementwise import log
from bayescli.graph.linear import index, reshape
from bayescli.problem import Observation, Problem, Quantity
from bayescli.result import Note, NoteCode
from bayescli.spec.approximation import build_accurate_prediction, build_approximation_error
from bayescli.spec.counts import check_mean_feasibility
from bayescli.spec.quantities import build_quantity
from bayescli.spec.schema import ObservationSettings
from bayescli.spec.scope import Scope
from bayescli.spec.simulation import add_noise, compute_exact_data


@dataclass(frozen=True)
class _Measurement:
    """The noise distribution of one observation, as a function of the placeholder variable `target.node`."""

    settings: ObservationSettings
    key: KeyPath
    scope: Scope
    target: DistributionTarget
    # It has the shape of the prediction.
    missing_mask: Array

    def build_noise_term(self, data: Array | None) -> Term:
        """Return the noise's term for the data that are not missing. `data` is None until they are simulated."""
        shape = self.target.node.shape
        observed_mask = ~self.missing_mask.reshape(shape) if self.missing_mask.any() else None
        shaped_data = None if data is None else data.reshape(shape)
        return self._build_term(replace(self.target, observed_mask=observed_mask, data=shaped_data))

    def draw_data(self, term: Term, prediction: Quantity, problem: Problem, rng: np.random.Generator) -> Array:
        """Return `prediction` at the truth of `problem`, with a draw of the noise `term`."""
        exact_data = compute_exact_data(self.settings, prediction, self.scope, problem)
        noise = self.settings.noise.build_noise_model(term, self.target.node, problem.order)
        return add_noise(exact_data, noise, problem, rng)

    def simulate_data(
        self, prediction: Quantity, problem: Problem, truth: dict[str, Array], rng: np.random.Generator
    ) -> Array:
        """Return new data for the unknowns `truth`, with the same missing elements as the original data."""
        problem = replace(problem, truth=truth, fine_grid_truth={})
        with attach_key(*self.key):
            data = self.draw_data(self._build_term(self.target), prediction, problem, rng)
        return np.where(self.missing_mask, np.nan, data)

    def _build_term(self, target: DistributionTarget) -> Term:
        with attach_key("noise"):
            term = self.settings.noise.build_term(self.scope, target)
        assert term is not None
        term.key = (*self.key, "noise")
        return term


def build_observation(
    settings: ObservationSettings,
    data: Array | None,
    key: KeyPath,
    scope: Scope,
    problem: Problem,
    rng: np.random.Generator,
) -> Observation:
    """Return the observation at `key` of the spec. If `data` is None, they are simulated from the truth with `rng`.

    The noise term is built for a placeholder variable, which is then replaced by the residual g - h(f), or by
    log g - log h(f) for multiplicative noise.
    """
    noise = settings.noise
    is_simulated = data is None
    data_shape = None if data is None else data.shape
    with attach_key("forward"):
        prediction = build_quantity(settings.forward.build_prediction(scope, data_shape))
    shape = prediction.node.shape
    missing_mask = np.zeros(shape, bool)
    if data is not None:
        with attach_key("data"):
            data = _reshape_data(data, prediction)
        missing_mask = np.isnan(data)
    _check_prediction_defined(prediction, missing_mask)

    measurement = _Measurement(settings, key, scope, build_noise_target(settings, prediction), missing_mask)
    placeholder = measurement.target.node
    term = measurement.build_noise_term(data)
    accurate_prediction = build_accurate_prediction(settings, prediction, term, scope, data_shape)
    true_prediction = accurate_prediction or prediction
    if data is None:
        data = measurement.draw_data(term, true_prediction, problem, rng)
        if noise.embeds_data:
            term = measurement.build_noise_term(data)
    _check_data(data, settings, term, problem)

    def build_difference(minuend: Node) -> Node:
        difference = log(minuend) - log(prediction.node) if noise.is_multiplicative else minuend - prediction.node
        return reshape(difference, placeholder.shape)

    per_problem_data = scope.build_per_problem_node(settings.data_source)
    if per_problem_data:
        data_node = reshape(build_quantity(per_problem_data).node, shape)
    else:
        # The term ignores missing data. They are filled with 1, whose logarithm is finite too.
        data_node = make_constant(np.where(missing_mask, 1, data) if missing_mask.any() else data)
    residual = build_difference(data_node)
    data_count = int(missing_mask.size - missing_mask.sum())
    likelihood = term.substitute({placeholder: residual})
    observation = Observation(data, prediction, likelihood, data_count, is_simulated, noise.is_multiplicative)
    observation.simulate_data = partial(measurement.simulate_data, true_prediction, problem)
    observation.embeds_data = noise.embeds_data
    if per_problem_data:
        observation.stacked_nodes = (data_node, residual)
    if accurate_prediction:
        model_difference = build_jvp(term.node, placeholder, build_difference(accurate_prediction.node))
        observation.approximation = build_approximation_error(settings, model_difference, key, scope, problem)
    return observation


def build_noise_target(settings: ObservationSettings, prediction: Quantity) -> DistributionTarget:
    """Return what the noise distribution describes: a placeholder variable for the residual of `prediction`.

    A single row or column of data is a vector, and complex data have a first axis for their two parts.
    """
    is_complex = prediction.is_complex
    if is_complex and (settings.noise.is_multiplicative or settings.noise.embeds_data):
        raise SpecError(f"{settings.noise.type} noise is for real data. Use another type.", "noise")
    shape = _get_data_shape(prediction)
    if len(shape) == 2 and 1 in shape:
        shape = (max(shape),)
    if is_complex:
        shape = (2, *shape)
    prediction_node = reshape(prediction.node, shape)
    if is_complex:
        prediction_node = index(prediction_node, (0,)) + 1j * index(prediction_node, (1,))
    return DistributionTarget(
        make_variable(shape), Grid.with_unit_cells(shape), prediction=prediction_node, is_complex=is_complex
    )


def _get_data_shape(prediction: Quantity) -> Shape:
    """Return the shape of `prediction` without the axis for real and imaginary parts."""
    return prediction.node.shape[1:] if prediction.is_complex else prediction.node.shape


def _reshape_data(data: Array, prediction: Quantity) -> Array:
    """Return `data` as real numbers in the shape of `prediction`. Only axes of length 1 may differ."""
    shape = _get_data_shape(prediction)
    if np.iscomplexobj(data) != prediction.is_complex:
        data_kind, model_kind = ("real", "complex") if prediction.is_complex else ("complex", "real")
        raise SpecError(
            f"the data are {data_kind}, and the forward model is {model_kind}. Join two columns by "
            '{formula: "a + 1j * b"}, or take abs(...) or real(...) of the one that is complex.'
        )
    if squeeze_shape(data.shape) != squeeze_shape(shape):
        has_extra_columns = data.ndim == 2 and len(shape) == 1 and len(data) == shape[0]
        if has_extra_columns:
            hint = "Select a column with `column`."
        else:
            hint = "Make the two agree; data are never broadcast."
        if has_extra_columns or squeeze_shape(shape) in (squeeze_shape(data.shape[1:]), data.shape[-1:]):
            hint += " For a problem in each row, shape the data (problems, ...) and add `each: [data]`."
        raise SpecError(
            f"the value is {describe_shape(data.shape)}, but the forward model gives {describe_shape(shape)}. {hint}"
        )
    if np.isnan(data).all():
        raise SpecError("every value is missing. Check the file and its column.")
    if prediction.is_complex:
        data = np.where(np.isnan(data), np.nan, [data.real, data.imag])
    return data.reshape(prediction.node.shape)


def _check_prediction_defined(prediction: Quantity, missing_mask: Array) -> None:
    """Raise `SpecError` if a missing value in the forward model reaches a datum that is not missing."""
    if prediction.missing_mask is None:
        return
    undefined_mask = prediction.missing_mask & ~missing_mask
    if undefined_mask.any():
        raise SpecError(
            f"a missing value (NaN) in its matrix or an input reaches the datum{describe_first_index(undefined_mask)}, "
            "which is not missing. Fill in that value, or write NA for that datum.",
            "forward",
        )


def _check_data(data: Array, settings: ObservationSettings, term: Term, problem: Problem) -> None:
    """Raise `SpecError` if the noise distribution cannot produce `data`, and add a note if they are implausible."""
    with attach_key("data"):
        settings.noise.check_data(data)
    problem.notes += [Note(NoteCode.SUSPICIOUS_DATA, message) for message in settings.noise.list_data_warnings(data)]
    if term.potential and term.potential.has_nonnegative_domain:
        check_mean_feasibility(data, term.potential, problem)
