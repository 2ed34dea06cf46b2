"""The default priors of `auto` hyperparameters, and the problem in which each of them is an ordinary unknown.

That unknown is the logarithm of the value. Its posterior has exponential tails even where the value has no mean, and
has a mode even where the marginal likelihood is greatest at 0.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import format_key_path
from bayescli.covariance.kernels import KernelCovariance
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Hyperparameter, Term, get_argument
from bayescli.geometry.grid import Grid
from bayescli.graph import Node, find_variables, make_constant, make_variable
from bayescli.graph.elementwise import exp
from bayescli.inference.prior_products import build_product_normaliser, can_normalise_product, list_prior_products
from bayescli.inference.task import SpecifiedProposal, Task, UnknownValues
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Observation, Prior, Problem, Quantity, Unknown
from bayescli.result import Estimate

# The lower end of a noise level's range, as a fraction of its reference value. It applies only if the model can
# fit every datum, which would make the posterior improper.
MIN_NOISE_FRACTION = 1 / 30
# Where all other priors are proper, chains keep a noise level within this factor of that value. The posterior has no
# appreciable mass beyond it, and the joint prior stays proper, as tempering and the tests of black boxes assume.
_MAX_NOISE_FACTOR = 1e6
# The rows of a linear model's matrix are compared if it has up to this many entries.
_MAX_INSPECTED_MATRIX_SIZE = 1e6
# A factor in a product of priors has no effect as its std grows, so a flat prior on that std needs an upper end. It is
# this multiple of the reference value.
_MAX_FACTOR_STD_RATIO = 10
# The least ratio of the ends of a length's range, for a geometry of so few points that their distances span less.
_MIN_LENGTH_RATIO = 4
# Up to this many points, computing all their distances is faster than importing a k-d tree.
_MAX_PAIRWISE_POINT_COUNT = 1000
# The std of an independent proposal for a promoted unknown, in conditional stds.
_INDEPENDENT_PROPOSAL_WIDTH = 3


@dataclass(frozen=True)
class Hyperprior:
    """A density of the logarithm u of a hyperparameter that is proportional to exp(`slope` u) between two bounds."""

    # 0 is flat in the logarithm, and 1 is flat in the value.
    slope: float
    log_lower: float = -np.inf
    log_upper: float = np.inf

    def compute_energies(self, log_values: Array) -> Array:
        """Return the negative log-density of each of `log_values`, up to a constant. It is inf outside the bounds."""
        is_inside = (self.log_lower <= log_values) & (log_values <= self.log_upper)
        return np.where(is_inside, -self.slope * log_values, np.inf)


def format_auto_key(term: Term, hyperparameter: Hyperparameter) -> str:
    """Return the dotted spec key of `hyperparameter`, under which its tuned value is reported."""
    return format_key_path((*term.key, *hyperparameter.key))


def format_promoted_name(key: str) -> str:
    """Return the name of the unknown for the `auto` setting `key`. No unknown of a spec can have such a name."""
    return f"log({key})"


def build_default_hyperprior(
    posterior: Posterior, term: Term, hyperparameter: Hyperparameter, reference_value: float, has_nugget: bool = False
) -> Hyperprior:
    """Return the prior of an `auto` hyperparameter of `term`, a term of `posterior` or of its problem.

    `reference_value` is the tuned value, with two exceptions. For a noise level that is tuned to 0 it is about one
    standard error above 0, and in a product of priors it is at least the first guess. With `has_nugget`, a noise level
    has no effect as it tends to 0.
    """
    problem = posterior.problem
    if isinstance(term, GaussianTerm) and hyperparameter is term.length_hyperparameter:
        assert isinstance(term.covariance, KernelCovariance)
        min_length, max_length = compute_length_range(term.covariance)
        return Hyperprior(0, math.log(min_length), math.log(max_length))
    observation = next((item for item in problem.observations if item.term.key == term.key), None)
    if observation and not (has_nugget or _can_fit_any_data(posterior, observation)):
        return Hyperprior(0)
    if observation:
        return Hyperprior(0, log_lower=math.log(MIN_NOISE_FRACTION * reference_value))
    if is_product_factor(problem, term):
        return Hyperprior(1, log_upper=math.log(_MAX_FACTOR_STD_RATIO * reference_value))
    return Hyperprior(1, log_upper=math.log(hyperparameter.max_value))


def _can_fit_any_data(posterior: Posterior, observation: Observation) -> bool:
    """Return whether the structure of the model lets it fit any data of `observation` exactly.

    It cannot if there are more data than elements that they depend on, or if two data have the same prediction.
    """
    variables = find_variables(observation.prediction.node)
    unknowns = [unknown for unknown in posterior.problem.unknowns.values() if unknown.node in variables]
    if observation.data_count > sum(int(unknown.free_mask.sum()) for unknown in unknowns):
        return False
    is_small = observation.data_count * posterior.size <= _MAX_INSPECTED_MATRIX_SIZE
    if not (is_small and posterior.is_gaussian and posterior.is_linear):
        return True
    index = posterior.problem.observations.index(observation)
    matrix = posterior.linear_system.likelihood[index].matrix.to_dense()
    return len(matrix) <= int(matrix.any(axis=0).sum()) and len({row.tobytes() for row in matrix}) == len(matrix)


def is_product_factor(problem: Problem, term: Term) -> bool:
    """Return whether `term`, which has a hyperparameter, is one of several priors of the same unknowns."""
    return any(factor.term.key == term.key for factors in list_prior_products(problem) for factor in factors)


def compute_length_range(kernel: KernelCovariance) -> tuple[float, float]:
    """Return the least distance between two points of `kernel`, and the diagonal of the box that contains them all."""
    geometry = kernel.geometry
    if isinstance(geometry, Grid):
        cell_counts = np.array(geometry.shape)
        sides = (geometry.cell_sizes * cell_counts)[cell_counts > 1]
        min_distance = geometry.cell_sizes[cell_counts > 1].min(initial=np.inf)
    else:
        sides = np.ptp(geometry, axis=0)
        min_distance = _compute_min_distance(np.unique(geometry, axis=0))
    # The length has no effect if all points coincide.
    diagonal = float(np.linalg.norm(sides)) or 1.0
    return float(min(min_distance, diagonal / _MIN_LENGTH_RATIO)), diagonal


def _compute_min_distance(points: Array) -> float:
    """Return the least distance between the distinct `points`, which are shaped (point, dimension)."""
    if len(points) > _MAX_PAIRWISE_POINT_COUNT:
        from scipy.spatial import KDTree

        return float(KDTree(points).query(points, [2])[0].min())
    squared_distances = sum((axis[:, None] - axis) ** 2 for axis in points.T) + np.diag(np.full(len(points), np.inf))
    return float(np.sqrt(squared_distances.min()))


def list_promotable_hyperparameters(problem: Problem) -> list[tuple[Term, Hyperparameter]]:
    """Return the `auto` hyperparameters with their terms, except those of `list_unnormalised_keys`."""
    excluded_keys = list_unnormalised_keys(problem)
    return [
        (term, parameter)
        for term in problem.terms
        for parameter in term.hyperparameters
        if parameter.node is None and format_auto_key(term, parameter) not in excluded_keys
    ]


def list_unnormalised_keys(problem: Problem) -> list[str]:
    """Return the dotted key of each `auto` value in a product of priors that has no closed-form normaliser."""
    return [
        format_auto_key(factor.term, parameter)
        for factors in list_prior_products(problem)
        if not can_normalise_product(problem, factors)
        for factor in factors
        for parameter in factor.term.hyperparameters
        if parameter.node is None
    ]


def promote_auto_hyperparameters(
    task: Task,
    reference_values: Mapping[str, float],
    starts: UnknownValues | None = None,
    start_values: Mapping[str, float] | None = None,
    fixed_values: Mapping[str, float] | None = None,
) -> Task:
    """Return `task` with an unknown for the logarithm of each `auto` value, after the unknowns of the spec.

    Each has the default prior for its element of `reference_values`, and starts at that of `start_values` if they are
    given. Their keys are dotted spec keys. `starts` replaces the starts of the other unknowns. The values of
    `list_unnormalised_keys` are fixed at `fixed_values` instead.
    """
    problem = task.posterior.problem.fix_hyperparameters({}, starts)
    start_values = start_values or reference_values
    unknowns = dict(problem.unknowns)
    hyperpriors = []
    propriety_tests = list(problem.propriety_tests)
    value_nodes = {}
    for term, hyperparameter in list_promotable_hyperparameters(problem):
        key = format_auto_key(term, hyperparameter)
        hyperprior = build_default_hyperprior(task.posterior, term, hyperparameter, reference_values[key])
        if not hyperprior.slope and np.isinf(hyperprior.log_upper) and problem.has_proper_prior:
            log_lower = max(hyperprior.log_lower, math.log(reference_values[key] / _MAX_NOISE_FACTOR))
            hyperprior = Hyperprior(0, log_lower, math.log(_MAX_NOISE_FACTOR * reference_values[key]))
        unknown = _build_log_unknown(format_promoted_name(key), hyperprior, start_values[key])
        unknowns[unknown.name] = unknown
        value_nodes[key] = exp(unknown.node)
        if hyperprior.slope:
            energy = EnergyTerm(-hyperprior.slope * unknown.node, (*term.key, *hyperparameter.key), is_separable=True)
            hyperpriors.append(Prior((unknown.name,), energy))
        if np.isfinite(hyperprior.log_upper):
            propriety_tests.append(((unknown.name,), lambda: True))

    for factors in list_prior_products(problem):
        if can_normalise_product(problem, factors):
            hyperpriors.append(_build_normalising_prior(problem, factors, value_nodes, start_values))

    def promote_term(term: Term) -> Term:
        keys = [format_auto_key(term, parameter) for parameter in term.hyperparameters if parameter.node is None]
        if not any(key in value_nodes for key in keys):
            return fix_hyperparameter_values(term, fixed_values or reference_values)
        if isinstance(term, GaussianTerm):
            promoted_term = _promote_gaussian_term(term, value_nodes)
            # The mass of one truncated factor is no part of the normaliser of a product.
            return replace(promoted_term, normaliser=None) if is_product_factor(problem, term) else promoted_term
        return _promote_energy_term(term, value_nodes[keys[0]])

    promoted = replace(
        problem,
        unknowns=unknowns,
        observations=[replace(item, term=promote_term(item.term)) for item in problem.observations],
        priors=[*(replace(prior, term=promote_term(prior.term)) for prior in problem.priors), *hyperpriors],
        derived={name: _promote_noise_scale(quantity, value_nodes) for name, quantity in problem.derived.items()},
        propriety_tests=propriety_tests,
    )
    estimator = task.estimator
    # The new unknowns must not take the problem beyond the size up to which a covariance is written.
    if estimator.requires_covariance(problem.size) and not estimator.requires_covariance(promoted.size):
        estimator = estimator.model_copy(update={"covariance": True})
    proposal = _extend_proposal(task.proposal, problem, promoted) if task.proposal else None
    return replace(task.with_problem(promoted), estimator=estimator, proposal=proposal)


def drop_promoted_unknowns(estimate: Estimate, problem: Problem) -> None:
    """Restrict `estimate`, that of a promoted task, to the quantities of the original `problem`."""
    names = problem.quantities.keys()

    def select_quantities[T](values: dict[str, T]) -> dict[str, T]:
        return {name: value for name, value in values.items() if name in names}

    estimate.marginals = select_quantities(estimate.marginals)
    estimate.samples = select_quantities(estimate.samples)
    estimate.draws = select_quantities(estimate.draws)
    if estimate.covariance is not None:
        estimate.covariance = estimate.covariance[: problem.size, : problem.size]
    if estimate.lazy_draws:
        cost_ns, draw = estimate.lazy_draws
        estimate.lazy_draws = (cost_ns, lambda count: select_quantities(draw(count)))


def fix_hyperparameter_values(term: Term, values: Mapping[str, float]) -> Term:
    """Return `term` with a number for each hyperparameter whose dotted spec key is in `values`."""

    def get_value(hyperparameter: Hyperparameter | None) -> float | None:
        return values.get(format_auto_key(term, hyperparameter)) if hyperparameter else None

    if isinstance(term, EnergyTerm):
        scale = get_value(term.auto_scale)
        return term.with_scale(scale) if scale else term
    scale = get_value(term.scale_hyperparameter)
    length = get_value(term.length_hyperparameter)
    fixed = term.with_scale(scale) if scale else term
    if not length:
        return fixed
    assert isinstance(fixed.covariance, KernelCovariance)
    return replace(fixed, covariance=fixed.covariance.with_length(length), length_hyperparameter=None)


def substitute_scales(problem: Problem, scales: UnknownValues) -> Problem:
    """Return `problem` with the values `scales` as constants, so that solvers see the structure of each term."""
    constants = {problem.unknowns[name].node: make_constant(value) for name, value in scales.items()}

    def fix_term(term: Term) -> Term:
        fixed = term.substitute(constants)
        if isinstance(fixed, GaussianTerm):
            scale = fixed.scale_hyperparameter.node if fixed.scale_hyperparameter else None
            if scale is None or scale.value is None or scale.ndim:
                return fixed
            return fixed.with_scale(float(scale.value))
        if not (fixed.potential and fixed.scale_nodes) or find_variables(*fixed.scale_nodes) - constants.keys():
            return fixed
        return replace(EnergyTerm.from_potential(fixed.potential), key=term.key, normaliser=fixed.normaliser)

    return problem.fix_hyperparameters(scales, fix_term=fix_term)


def _build_log_unknown(name: str, hyperprior: Hyperprior, start_value: float) -> Unknown:
    """Return the unknown `name`, which starts at the logarithm of `start_value`, or just inside the nearer bound."""
    lower = hyperprior.log_lower
    upper = hyperprior.log_upper
    start = math.log(start_value)
    if not lower < start < upper:
        margin = min(upper - lower, 1) / 4
        start = min(max(start, lower + margin), upper - margin)
    return Unknown(name, make_variable(()), np.array([lower]), np.array([upper]), np.array([start]), is_promoted=True)


def _build_normalising_prior(
    problem: Problem, factors: list[Prior], value_nodes: Mapping[str, Node], typical_values: Mapping[str, float]
) -> Prior:
    """Return the factor of the promoted unknowns' prior that normalises the product of `factors`."""
    keys = {
        factor: format_auto_key(factor.term, parameter)
        for factor in factors
        for parameter in factor.term.hyperparameters
    }
    stds = {factor: (value_nodes[key], typical_values[key]) for factor, key in keys.items()}
    energy = EnergyTerm(build_product_normaliser(problem, factors, stds), factors[0].term.key[:-1])
    return Prior(tuple(map(format_promoted_name, keys.values())), energy)


def _extend_proposal(proposal: SpecifiedProposal, problem: Problem, promoted: Problem) -> SpecifiedProposal:
    """Return the spec's `proposal` with an independent component for each unknown that `promoted` adds to `problem`.

    A term of n elements determines the logarithm of its scale to about 1 / √(2 n), which is the step of a random walk.
    An independent proposal must cover the tails, so it is wider.
    """
    terms = [term for term, _ in list_promotable_hyperparameters(problem)]
    sizes = np.array([term.node.size if isinstance(term, GaussianTerm) else get_argument(term).size for term in terms])
    stds = (2 * sizes) ** -0.5
    mean = proposal.mean
    if mean is not None:
        stds *= _INDEPENDENT_PROPOSAL_WIDTH
        starts = [np.asarray(unknown.start) for unknown in promoted.unknowns.values() if unknown.is_promoted]
        mean = np.concatenate([mean, *starts])
    factor = proposal.covariance_factor.matrix
    extended_factor = np.diag(np.append(np.zeros(len(factor)), stds))
    extended_factor[: len(factor), : len(factor)] = factor
    return SpecifiedProposal(mean, LowerTriangular(extended_factor))


def _promote_gaussian_term(term: GaussianTerm, value_nodes: Mapping[str, Node]) -> GaussianTerm:
    """Return `term` with each `auto` value replaced by its graph in `value_nodes`."""

    def promote(hyperparameter: Hyperparameter | None) -> Hyperparameter | None:
        if hyperparameter is None or hyperparameter.node:
            return hyperparameter
        return Hyperparameter(hyperparameter.key, value_nodes[format_auto_key(term, hyperparameter)])

    scale = term.scale_hyperparameter
    normaliser = term.normaliser
    if scale and scale.build_normaliser:
        normaliser = scale.build_normaliser(value_nodes[format_auto_key(term, scale)])
    return replace(
        term,
        scale_hyperparameter=promote(scale),
        length_hyperparameter=promote(term.length_hyperparameter),
        normaliser=normaliser,
    )


def _promote_energy_term(term: EnergyTerm, scale: Node) -> EnergyTerm:
    """Return `term` with the graph `scale` for its `auto` scale."""
    hyperparameter = term.auto_scale
    assert term.potential
    assert hyperparameter
    assert hyperparameter.build_normaliser
    potential = replace(term.potential, argument=term.potential.argument / scale)
    return EnergyTerm(
        potential.build_energy(),
        term.key,
        scale_nodes=(scale,),
        location_scale=hyperparameter.build_location_scale(scale) if hyperparameter.build_location_scale else None,
        potential=potential,
        normaliser=hyperparameter.build_normaliser(scale),
        has_unknown_settings=True,
    )


def _promote_noise_scale(quantity: Quantity, value_nodes: Mapping[str, Node]) -> Quantity:
    """Return `quantity` with an unknown scale for its new noise, if that scale was `auto`.

    An `auto` length of the noise keeps its tuned value, on which no std or interval of a new datum depends.
    """
    noise = quantity.noise
    if noise is None or noise.auto_scale_key is None or noise.auto_scale_key not in value_nodes:
        return quantity
    scale = noise.scale * value_nodes[noise.auto_scale_key]
    return replace(quantity, noise=replace(noise, scale=scale, auto_scale_key=None))
