"""Construction of the `Problem` that a validated spec describes."""

from collections import defaultdict

import numpy as np

from bayescli.core.arrays import Array, create_random_stream
from bayescli.core.errors import SpecError, attach_key
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Node, find_variables
from bayescli.graph.linear import Gather
from bayescli.problem import Problem
from bayescli.spec.observations import build_observation
from bayescli.spec.predictions import add_predictions
from bayescli.spec.priors import add_priors, check_prior_coverage
from bayescli.spec.quantities import build_derived_quantities, check_true_auto_keys, read_true_auto_values, read_truth
from bayescli.spec.schema import Spec
from bayescli.spec.scope import Scope
from bayescli.spec.unknowns import add_coordinate_arrays, build_unknowns, check_starts


def build_problem(spec: Spec, scope: Scope) -> Problem:
    """Read the files of `spec`, and build the graphs of its priors, likelihoods and derived quantities.

    `scope` must be new. It receives the inputs and the unknowns. Any inconsistency in the spec raises `SpecError`.
    """
    add_inputs(spec, scope)
    all_data = _read_all_data(spec, scope)
    problem = Problem(build_unknowns(spec, scope, all_data), [], [], scope.order)
    scope.declarations = problem.unknowns

    add_priors(problem, spec.prior, scope)
    check_prior_coverage(problem, spec)
    check_starts(problem)

    has_missing_data = any(data is not None and np.isnan(data).any() for data in all_data)
    problem.derived = build_derived_quantities(spec, scope, allow_missing=has_missing_data)
    problem.truth, problem.fine_grid_truth = read_truth(spec, scope, problem)
    problem.true_auto_values = read_true_auto_values(spec, scope)

    rng = create_random_stream(spec.seed, "data")
    for (key, settings), data in zip(spec.keyed_observations, all_data, strict=True):
        with attach_key(*key):
            problem.observations.append(build_observation(settings, data, key, scope, problem, rng))
    _check_all_unknowns_used(problem)
    check_true_auto_keys(problem.true_auto_values, problem.auto_keys)

    truncated_names = _bound_scales_at_zero(problem)
    if any(prior.term.has_unknown_settings and truncated_names.intersection(prior.names) for prior in problem.priors):
        # The new bounds change the normalising constants of these priors.
        problem.priors.clear()
        problem.propriety_tests.clear()
        add_priors(problem, spec.prior, scope)

    add_predictions(problem, spec, scope)
    add_coordinate_arrays(problem, spec, scope)
    return problem


def add_inputs(spec: Spec, scope: Scope) -> None:
    """Load the inputs of `spec` into `scope`."""
    for name, source in spec.inputs.items():
        with attach_key("inputs", name):
            scope.add_input(name, source)


def _read_all_data(spec: Spec, scope: Scope) -> list[Array | None]:
    """Return the data of each observation, or None where they are simulated."""
    all_data = []
    for key, settings in spec.keyed_observations:
        source = settings.data_source
        with attach_key(*key, "data"):
            all_data.append(None if source is None else scope.read_data(source))
    return all_data


def _check_all_unknowns_used(problem: Problem) -> None:
    """Raise `SpecError` if the spec has data, and an unknown that only its prior mentions, which suggests a typo."""
    if not problem.observations:
        return
    outputs = [quantity.node for quantity in problem.derived.values()]
    for observation in problem.observations:
        outputs += observation.term.nodes
        if observation.approximation:
            outputs.append(observation.approximation.difference)
    used_variables = _find_coupled_variables(find_variables(*outputs), problem)
    for name, unknown in problem.unknowns.items():
        if unknown.node not in used_variables:
            raise SpecError(f"'{name}' is not used by the forward model. Use it, or remove it.", "unknowns", name)


def _find_coupled_variables(variables: set[Node], problem: Problem) -> set[Node]:
    """Return `variables` and every variable that the priors couple to them, directly or indirectly."""
    coupled_groups: defaultdict[Node, list[set[Node]]] = defaultdict(list)
    for prior in problem.priors:
        prior_variables = find_variables(*prior.term.nodes)
        group = set(prior_variables)
        if isinstance(prior.term, GaussianTerm) and isinstance(prior.term.covariance, DiagonalCovariance):
            # Independent elements depend on the prior's hyperparameters, but not on each other.
            group -= {problem.unknowns[name].node for name in prior.names}
        for node in prior_variables:
            coupled_groups[node].append(group)
    reached = set(variables)
    pending = list(reached)
    while pending:
        for group in coupled_groups[pending.pop()]:
            pending += group - reached
            reached |= group
            # Emptying a visited group keeps the search linear in the number of unknowns.
            group.clear()
    return reached


def _strip_reshapes(node: Node) -> Node:
    """Return the node of which `node` is a complete reshaped or broadcast copy."""
    while isinstance(node.op, Gather) and node.size >= node.args[0].size:
        node = node.args[0]
    return node


def _bound_scales_at_zero(problem: Problem) -> set[str]:
    """Bound each unknown that is a scale or length at 0, and return the names of those whose bounds change."""
    truncated_names = set()
    scale_variables = {_strip_reshapes(node) for term in problem.terms for node in term.scale_nodes}
    for name, unknown in problem.unknowns.items():
        if unknown.node not in scale_variables:
            continue
        if unknown.lower.min() < 0:
            truncated_names.add(name)
        unknown.lower = np.maximum(unknown.lower, 0)
        if unknown.upper.max() <= 0 or (unknown.start is not None and unknown.start.max() <= 0):
            raise SpecError(f"'{name}' is a scale or length. Put its start and upper above 0.", "unknowns", name)
    return truncated_names
