"""An `auto` noise level for blurred data whose error is not white, for example because the PSF is inexact.

The marginal likelihood and the residuals both estimate such a level from the frequencies at which the error is
smallest. At the other frequencies the error is then mistaken for signal, and is amplified.
"""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import format_key_path
from bayescli.covariance.base import DiagonalCovariance
from bayescli.diagnostics.spectral_nulls import detect_coloured_noise
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Node
from bayescli.graph.elementwise import Elementwise
from bayescli.graph.linear import ApplyLinearMap, Reshape
from bayescli.inference.base import SolveFunction
from bayescli.inference.task import Task
from bayescli.problem import Observation
from bayescli.result import Estimate, Note, NoteCode


def solve_with_spectral_noise(task: Task, solve: SolveFunction) -> Estimate:
    """Solve `task` with each `auto` noise std that varies with frequency fixed at its largest level."""
    problem = task.posterior.problem
    noise_levels = task.get_or_compute("uneven noise", lambda: list(map(_measure_noise_levels, problem.observations)))
    if not any(noise_levels):
        return solve(task)
    observations = list(problem.observations)
    rules = []
    notes = []
    for index, (observation, levels) in enumerate(zip(problem.observations, noise_levels, strict=True)):
        if levels is None:
            continue
        max_std, min_std = levels
        term = observation.term
        key = format_key_path((*term.key, *term.hyperparameters[0].key))
        observations[index] = replace(observation, term=term.with_scale(max_std), has_inflated_noise=True)
        task.context.tuned_values[key] = max_std
        task.cache.setdefault("inflated noise", {})[key] = max_std
        rules.append(f"{key} by the data in the troughs of the blur's spectrum")
        message = (
            f"the model does not hold exactly: the unexplained part of the data has a std of {max_std:.2g} at some "
            f"frequencies and {min_std:.2g} at others, as from an inexact PSF or a resampled image. {key} is set to "
            "the larger value, and the uncertainties are approximate."
        )
        notes.append(Note(NoteCode.MODEL_ERROR, message))
    inflated = task.get_or_compute("widened", lambda: task.with_problem(replace(problem, observations=observations)))
    estimate = solve(replace(task, posterior=inflated.posterior, cache=inflated.cache))
    description = ", ".join(rules)
    if estimate.diagnostics.get("tuned_by"):
        description += f"; the rest by {estimate.diagnostics['tuned_by']}"
    estimate.diagnostics["tuned_by"] = description
    estimate.notes += notes
    return estimate


def _measure_noise_levels(observation: Observation) -> tuple[float, float] | None:
    """Return the largest and smallest noise std over frequency, or None unless they differ and the test applies.

    It applies to additive independent noise with an `auto` std, on a blurred array without missing data.
    """
    term = observation.term
    if not (isinstance(term, GaussianTerm) and isinstance(term.covariance, DiagonalCovariance)):
        return None
    has_auto_scale = term.scale_hyperparameter is not None and term.scale_hyperparameter.node is None
    if not has_auto_scale or observation.is_multiplicative or np.isnan(observation.data).any():
        return None
    psf = _find_psf(observation.prediction.node)
    if psf is None or psf.ndim != observation.data.ndim:
        return None
    return detect_coloured_noise(observation.data, psf)


def _find_psf(node: Node) -> Array | None:
    """Return the point spread function if `node` is an elementwise function of one convolution, or else None."""
    while isinstance(node.op, Elementwise | Reshape):
        array_arguments = [argument for argument in node.args if argument.size > 1]
        if len(array_arguments) != 1:
            return None
        (node,) = array_arguments
    return getattr(node.op.structured_operator, "psf", None) if isinstance(node.op, ApplyLinearMap) else None
