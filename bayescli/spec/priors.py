"""The `prior` block: the term of each distribution, and the bounds that its support imposes."""

from collections import Counter
from functools import partial

import numpy as np

from bayescli.core.arrays import Array, Order, Shape
from bayescli.core.errors import KeyPath, SpecError, attach_key, format_list
from bayescli.distributions.distribution import Distribution, DistributionTarget
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Term
from bayescli.geometry.grid import Grid
from bayescli.graph import Node
from bayescli.graph.linear import concatenate, flatten
from bayescli.problem import Prior, Problem, Unknown
from bayescli.spec.schema import PriorFactors, Spec, zip_with_keys
from bayescli.spec.scope import Scope


def add_priors(problem: Problem, prior_block: PriorFactors | dict[str, PriorFactors] | None, scope: Scope) -> None:
    """Add the terms of `prior_block` to `problem`, and restrict the bounds of its unknowns to their supports.

    The block is either the prior of all unknowns, or a mapping from comma-separated names to their joint prior.
    """
    if prior_block is None:
        return
    groups = prior_block if isinstance(prior_block, dict) else {"": prior_block}
    covered_names: set[str] = set()
    for group_name, factors in groups.items():
        key = ("prior", group_name) if group_name else ("prior",)
        names = tuple(name.strip() for name in group_name.split(",")) if group_name else tuple(problem.unknowns)
        with attach_key(*key):
            target = build_joint_target([scope.get_unknown(name) for name in names], scope)
            for name, count in Counter(names).items():
                if name in covered_names or count > 1:
                    raise SpecError(f"'{name}' is named twice. To multiply priors, list them under one key.")
        covered_names.update(names)
        _add_factors(problem, names, zip_with_keys(factors, *key), target, scope)
    factor_counts = Counter(prior.names for prior in problem.priors)
    for prior in problem.priors:
        if factor_counts[prior.names] > 1:
            _check_product_factor(prior.term)
        _record_centre([problem.unknowns[name] for name in prior.names], prior.term, scope.order)


def check_prior_coverage(problem: Problem, spec: Spec) -> None:
    """Raise `SpecError` if an estimator other than ML is requested and some unknown has no prior."""
    covered_names = {name for names, _ in problem.propriety_tests for name in names}
    uncovered_names = [name for name in problem.unknowns if name not in covered_names]
    bayesian_types = [estimator.type for _, estimator in spec.keyed_estimators if estimator.type != "ML"]
    if bayesian_types and uncovered_names:
        raise SpecError(
            f"{bayesian_types[0]} needs a prior for {format_list(uncovered_names)}. "
            "Add one (`{type: flat}` is uniform and improper), or use `estimator: ML`.",
            "prior",
        )


def build_joint_target(variables: list[Node], scope: Scope) -> DistributionTarget:
    """Return what a joint distribution of `variables` describes: one in its own shape, or several concatenated."""
    shapes = tuple(node.shape for node in variables)
    if len(variables) == 1:
        return DistributionTarget(variables[0], scope.get_grid(variables[0]), shapes)
    vector = concatenate([flatten(node, scope.order) for node in variables])
    return DistributionTarget(vector, Grid.with_unit_cells(vector.shape), shapes)


def _add_factors(
    problem: Problem,
    names: tuple[str, ...],
    factors: list[tuple[KeyPath, Distribution]],
    target: DistributionTarget,
    scope: Scope,
) -> None:
    """Add the prior of the unknowns `names`, which is the product of `factors`."""
    unknowns = [problem.unknowns[name] for name in names]
    # A single unknown keeps its shape, whereas several are flattened in the spec's order.
    order: Order = scope.order if len(names) > 1 else "C"
    # The support of every factor truncates all the others, so the bounds must be final before any term is built.
    for key, distribution in factors:
        with attach_key(*key):
            lower, upper = distribution.get_support(scope, target)
            _restrict_bounds(unknowns, lower, upper, order)
    target.shaped_bounds = _concatenate_bounds(unknowns, target.node.shape, order)
    for key, distribution in factors:
        with attach_key(*key):
            term = distribution.build_term(scope, target)
        if term:
            term.key = key
            problem.priors.append(Prior(names, term))
        problem.propriety_tests.append((names, partial(distribution.is_proper, term)))


def _split_by_unknown(values: Array | float, unknowns: list[Unknown], order: Order) -> list[Array]:
    """Split a scalar, or a vector of all `unknowns` flattened in `order`, into a row-major vector for each."""
    ends = np.cumsum([unknown.node.size for unknown in unknowns])
    pieces = np.split(np.broadcast_to(values, ends[-1]), ends[:-1])
    return [
        piece.reshape(unknown.node.shape, order=order).ravel() for unknown, piece in zip(unknowns, pieces, strict=True)
    ]


def _restrict_bounds(unknowns: list[Unknown], lower: Array | float, upper: Array | float, order: Order) -> None:
    """Intersect the bounds of `unknowns` with the support from `lower` to `upper`."""
    if np.all(lower == -np.inf) and np.all(upper == np.inf):
        return
    lowers = _split_by_unknown(lower, unknowns, order)
    uppers = _split_by_unknown(upper, unknowns, order)
    for unknown, support_lower, support_upper in zip(unknowns, lowers, uppers, strict=True):
        unknown.lower = np.maximum(unknown.lower, support_lower)
        unknown.upper = np.minimum(unknown.upper, support_upper)
        if (unknown.lower > unknown.upper).any():
            raise SpecError(
                f"this prior is zero everywhere within the bounds of '{unknown.name}'. Widen the prior or the bounds."
            )


def _concatenate_bounds(unknowns: list[Unknown], shape: Shape, order: Order) -> tuple[Array, Array] | None:
    """Return the lower and upper bounds of all `unknowns` as arrays of `shape`, or None if none is bounded."""
    if not any(unknown.is_bounded for unknown in unknowns):
        return None
    lower = np.concatenate([unknown.lower.reshape(unknown.node.shape).ravel(order) for unknown in unknowns])
    upper = np.concatenate([unknown.upper.reshape(unknown.node.shape).ravel(order) for unknown in unknowns])
    return lower.reshape(shape), upper.reshape(shape)


def _record_centre(unknowns: list[Unknown], term: Term, order: Order) -> None:
    """Record the mean or median of the prior `term` in `unknowns`, if it is known and has no zero element."""
    centre = term.mean if isinstance(term, GaussianTerm) else term.median
    if centre is None or not centre.all():
        return
    if len(unknowns) == 1 and (isinstance(term, EnergyTerm) or term.domain):
        order = "C"
    for unknown, values in zip(unknowns, _split_by_unknown(centre, unknowns, order), strict=True):
        unknown.prior_centre = values.copy()
        # A Gaussian prior needs no start, because the search for modes draws from it.
        if unknown.start is None and isinstance(term, EnergyTerm):
            unknown.start = np.clip(values, unknown.lower, unknown.upper)


def _check_product_factor(term: Term) -> None:
    """Reject an unknown setting in a factor of a product, whose normalising constant then has no closed form."""
    has_unsupported_setting = term.mean_node if isinstance(term, GaussianTerm) else term.has_unknown_settings
    if has_unsupported_setting:
        raise SpecError(
            "in a product of priors, only a Gaussian's std or length can be unknown. Give a number; or if one factor "
            "is a likelihood, list it under an unknown whose own prior has known settings.",
            *term.key,
        )
