"""Ancestral sampling: independent draws from each prior, conditional on the unknowns that its parameters depend on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node, Program, build_vjp, find_variables, make_constant, make_variable
from bayescli.inference.task import UnknownValues
from bayescli.problem import Prior, Problem

# A value outside the bounds is drawn again at most this many times.
_MAX_ATTEMPT_COUNT = 1000
# Rejection sampling is abandoned if more than this fraction of the values is missing after this many attempts.
_MAX_MISSING_FRACTION = 0.4
_PROGRESS_CHECK_ATTEMPT = 50
# These parameters must be finite. All others must be positive.
_REAL_PARAMETER_NAMES = ("location", "log_mean")


@dataclass(frozen=True)
class _PriorSampler:
    """A prior that can be drawn from directly."""

    # The vector that the prior describes, which is a rearrangement of its unknowns.
    vector: Node
    parameters: dict[str, Node]
    # Takes a generator, the shape (draw, element) and the values of `parameters` as keywords.
    draw: Callable[..., Array]


def draw_ancestrally(problem: Problem, count: int, rng: np.random.Generator) -> UnknownValues | None:
    """Return up to `count` independent prior draws of each unknown, along the first axis.

    A draw is dropped if it puts a parameter of another prior out of range, since the density is zero there. Return None
    if a prior cannot be drawn from directly, or if too little of its mass lies within the bounds.
    """
    names_with_prior = [name for prior in problem.priors for name in prior.names]
    pending: dict[Prior, _PriorSampler] = {}
    for prior in problem.priors:
        sampler = _create_sampler(prior.term)
        if sampler is None:
            return None
        pending[prior] = sampler
    if len(set(names_with_prior)) < len(names_with_prior):
        return None
    values = _draw_uniformly(problem, set(names_with_prior), count, rng)
    if values is None:
        return None
    names_by_variable = {unknown.node: name for name, unknown in problem.unknowns.items()}
    parents = {prior: list(find_variables(*sampler.parameters.values())) for prior, sampler in pending.items()}
    while pending:
        ready_priors = (
            prior for prior in pending if all(names_by_variable.get(parent) in values for parent in parents[prior])
        )
        next_prior = next(ready_priors, None)
        if next_prior is None:
            return None
        sampler = pending.pop(next_prior)
        parent_values = {parent: values[names_by_variable[parent]] for parent in parents[next_prior]}
        parameters, is_valid = _evaluate_parameters(sampler, parent_values, count)
        count = int(is_valid.sum())
        if not count:
            return None
        new_values = _draw_within_bounds(problem, next_prior, sampler, parameters, rng)
        if not new_values:
            return None
        if not is_valid.all():
            values = {name: draws[is_valid] for name, draws in values.items()}
        values |= new_values
    return values


def _create_sampler(term: Term) -> _PriorSampler | None:
    """Return the sampler of the prior `term`, or None if it cannot be drawn from directly."""
    if not isinstance(term, GaussianTerm):
        return None if term.auto_scale or not term.direct_sampler else _PriorSampler(*term.direct_sampler)
    scale_node = term.scale_hyperparameter.node if term.scale_hyperparameter else make_constant(term.scale)
    if not scale_node or term.length_hyperparameter or not term.covariance.is_proper:
        return None

    def draw(rng: np.random.Generator, size: tuple[int, int], location: Array, scale: Array) -> Array:
        return location + scale * term.covariance.draw(rng, size[0])

    return _PriorSampler(term.node, {"location": term.mean_node or make_constant(term.mean), "scale": scale_node}, draw)


def _draw_uniformly(
    problem: Problem, skipped_names: set[str], count: int, rng: np.random.Generator
) -> UnknownValues | None:
    """Return uniform draws of the unknowns that are not in `skipped_names`, or None if one of them is unbounded."""
    values: UnknownValues = {}
    for name, unknown in problem.unknowns.items():
        if name in skipped_names:
            continue
        if not np.isfinite([unknown.lower, unknown.upper]).all():
            return None
        draws = rng.uniform(unknown.lower, unknown.upper, (count, unknown.node.size))
        values[name] = draws.reshape(count, *unknown.node.shape)
    return values


def _evaluate_parameters(
    sampler: _PriorSampler, parent_values: dict[Node, Array], count: int
) -> tuple[dict[str, Array], Array]:
    """Return the parameters of `sampler` for the draws at which all are in range, and the mask of those draws."""
    # The extra input gives every output a batch axis, even one that depends on no unknown.
    program = Program([make_variable(()), *parent_values], list(sampler.parameters.values()))
    outputs = program(np.zeros(count), *parent_values.values())
    parameters = {name: output.reshape(count, -1) for name, output in zip(sampler.parameters, outputs, strict=True)}
    is_valid = np.ones(count, bool)
    for name, rows in parameters.items():
        is_in_range = np.isfinite(rows) if name in _REAL_PARAMETER_NAMES else rows > 0
        is_valid &= is_in_range.all(axis=1)
    return {name: rows[is_valid] for name, rows in parameters.items()}, is_valid


def _draw_within_bounds(
    problem: Problem, prior: Prior, sampler: _PriorSampler, parameters: dict[str, Array], rng: np.random.Generator
) -> UnknownValues | None:
    """Return a draw for each row of `parameters` by rejection sampling, or None if too many are rejected."""
    unknowns = [problem.unknowns[name] for name in prior.names]
    is_elementwise = not isinstance(prior.term, GaussianTerm) or isinstance(prior.term.covariance, DiagonalCovariance)
    # The transpose of a rearrangement is its inverse.
    drawn_vector = make_variable(sampler.vector.shape)
    to_unknowns = Program(
        [drawn_vector], [build_vjp(sampler.vector, unknown.node, drawn_vector) for unknown in unknowns]
    )
    lower = np.concatenate([unknown.lower for unknown in unknowns])
    upper = np.concatenate([unknown.upper for unknown in unknowns])
    draw_count = len(next(iter(parameters.values())))
    # NaN marks the values that have not been accepted yet.
    values = np.tile(np.where(is_elementwise & (lower == upper), lower, np.nan), (draw_count, 1))
    for attempt in range(_MAX_ATTEMPT_COUNT):
        rows = np.flatnonzero(np.isnan(values).any(axis=1))
        if not rows.size:
            parts = np.split(values, np.cumsum([unknown.node.size for unknown in unknowns]), axis=1)
            pairs = zip(unknowns, parts, strict=False)
            return {unknown.name: part.reshape(-1, *unknown.node.shape) for unknown, part in pairs}
        if attempt == _PROGRESS_CHECK_ATTEMPT and np.isnan(values).mean() > _MAX_MISSING_FRACTION:
            break
        row_parameters = {name: parameter[rows] for name, parameter in parameters.items()}
        parts = to_unknowns(sampler.draw(rng, (rows.size, sampler.vector.size), **row_parameters))
        candidates = np.hstack([part.reshape(rows.size, -1) for part in parts])
        is_inside = (candidates >= lower) & (candidates <= upper)
        if not is_elementwise:
            is_inside = is_inside.all(axis=1, keepdims=True)
        values[rows] = np.where(np.isnan(values[rows]) & is_inside, candidates, values[rows])
    return None
