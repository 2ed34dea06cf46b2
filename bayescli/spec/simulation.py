"""Simulation of data from the truth, optionally through a finer model than the one that inverts them."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, bin_array, describe_first_index, describe_shape, is_refinement, squeeze_shape
from bayescli.core.errors import SpecError, attach_key, format_list
from bayescli.distributions.noise_sampler import NoiseModel
from bayescli.forward.base import ForwardModel
from bayescli.graph import Node, find_variables
from bayescli.problem import Problem, Quantity
from bayescli.settings import require_positive, require_positive_scalar
from bayescli.spec.quantities import build_quantity, evaluate_nodes
from bayescli.spec.schema import ObservationSettings, Simulated
from bayescli.spec.scope import Scope

# The relative change in the data beyond which a model is taken to depend on the grid, as a sum over cells does, and not
# merely to have a discretisation error.
_MAX_REFINEMENT_CHANGE = 0.3


def compute_exact_data(settings: ObservationSettings, prediction: Quantity, scope: Scope, problem: Problem) -> Array:
    """Return the noise-free data at the truth, in the shape of `prediction`.

    If `data.simulated` gives a second model, that model is used, and any output on a finer grid is averaged over each
    datum's cell.
    """
    shape = prediction.node.shape
    if isinstance(settings.data, Simulated):
        with attach_key("data", "simulated"):
            exact_data = _evaluate_second_model(settings.data.simulated, prediction.node, scope, problem)
    else:
        exact_data = _evaluate_at_truth(prediction.node, problem)
    if squeeze_shape(exact_data.shape) != squeeze_shape(shape):
        raise SpecError(
            f"this model gives {describe_shape(exact_data.shape)}, and the forward model {describe_shape(shape)}. "
            "Make the two agree.",
            "data",
            "simulated",
        )
    nonfinite_mask = ~np.isfinite(exact_data)
    if nonfinite_mask.any():
        raise SpecError(
            f"the forward model is not finite at the truth{describe_first_index(nonfinite_mask)}. Change the truth.",
            "data",
        )
    return exact_data.reshape(shape)


def add_noise(exact_data: Array, noise: NoiseModel, problem: Problem, rng: np.random.Generator) -> Array:
    """Return one draw of the data about `exact_data`, with the parameters of `noise` evaluated at the truth."""
    for key in (noise.auto_scale_key, noise.auto_length_key):
        if key and key not in problem.true_auto_values:
            message = f"simulated data need the true value of {key}. Add it under `truth`, as in `{key}: 0.1`."
            raise SpecError(message, "noise")
    scale_factor, sampler = noise.resolve_auto_values(problem.true_auto_values)
    with attach_key("noise"):
        scales = scale_factor * require_positive(_evaluate_at_truth(noise.scale, problem))
    if noise.length:
        sampler = sampler.with_length(require_positive_scalar(_evaluate_at_truth(noise.length, problem)))
    centres = _evaluate_at_truth(noise.shift, problem)
    if not noise.shift_includes_prediction:
        centres = centres + exact_data.ravel(noise.order)
    with attach_key("data"):
        sampler.check_centres(centres)
    return sampler.draw_data(centres[None], scales, rng)[0].reshape(exact_data.shape, order=noise.order)


def _evaluate_second_model(model: ForwardModel, coarse_prediction: Node, scope: Scope, problem: Problem) -> Array:
    """Return the output of `model` at the truth, using the finer grid of each true value that has one."""
    fine_truth = problem.fine_grid_truth
    factors = {
        name: tuple(np.floor_divide(values.shape, problem.truth[name].shape)) for name, values in fine_truth.items()
    }
    fine_scope = scope.refine_grids(factors)
    fine_prediction = build_quantity(model.build_prediction(fine_scope, None)).node
    data_shape = coarse_prediction.shape

    def evaluate_on_fine_grid(values: dict[str, Array]) -> Array:
        fine_problem = replace(problem, unknowns=fine_scope.declarations, truth=problem.truth | values)
        output = _evaluate_at_truth(fine_prediction, fine_problem)
        return bin_array(output, data_shape) if is_refinement(output.shape, data_shape) else output

    if fine_truth:
        piecewise_constant_truth = {name: np.kron(problem.truth[name], np.ones(factors[name])) for name in fine_truth}
        fine_output = evaluate_on_fine_grid(piecewise_constant_truth)
        if fine_output.shape == data_shape:
            _check_grid_independence(fine_output, model, coarse_prediction, scope, problem)
    return evaluate_on_fine_grid(fine_truth)


def _check_grid_independence(
    fine_output: Array, model: ForwardModel, coarse_prediction: Node, scope: Scope, problem: Problem
) -> None:
    """Raise `SpecError` unless the same field gives similar data on both grids, by `model` or by the spec's model."""
    coarse_outputs = [_evaluate_at_truth(coarse_prediction, problem)]
    with suppress(SpecError):
        coarse_outputs.append(_evaluate_at_truth(build_quantity(model.build_prediction(scope, None)).node, problem))
    relative_change = min(
        np.linalg.norm(fine_output - output) / np.linalg.norm(output)
        for output in coarse_outputs
        if output.shape == fine_output.shape
    )
    if relative_change > _MAX_REFINEMENT_CHANGE:
        raise SpecError(
            f"on the truth's finer grid this model changes by {relative_change:.0%}, as a sum, an index or a transform "
            "does. Give a truth of the unknown's shape, or write here the model for the finer grid."
        )


def _evaluate_at_truth(node: Node, problem: Problem) -> Array:
    (value,) = evaluate_nodes([node], problem, problem.truth)
    if value is None:
        variables = find_variables(node)
        missing_names = [
            name
            for name, unknown in problem.unknowns.items()
            if unknown.node in variables and name not in problem.truth
        ]
        raise SpecError(f"simulated data need the true {format_list(missing_names)}. Add it under `truth`.", "data")
    return value
