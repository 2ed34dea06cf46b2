"""MAP and ML estimates of many small, smooth problems, with tested or corrected uncertainties."""

from dataclasses import replace
from functools import partial

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import EnergyTerm, GaussianTerm
from bayescli.graph import Node, Program, compute_max_degree, find_variables, make_constant, make_variable, substitute
from bayescli.graph.elementwise import Elementwise, where
from bayescli.graph.linear import flatten, index, reshape, slice_vector
from bayescli.inference.batched.base import BatchSolution, count_data, evaluate_in_blocks, evaluate_rows
from bayescli.inference.batched.descent import BatchMinimiser, BatchModes
from bayescli.inference.batched.likelihood_intervals import correct_likelihood_intervals
from bayescli.inference.batched.multistart import BatchMultistart
from bayescli.inference.batched.posterior_intervals import correct_posterior_intervals
from bayescli.inference.batched.representatives import compute_input_features
from bayescli.inference.batched.uncertainty import EstimatedNoise, summarise_modes
from bayescli.inference.corrections.profile_region import EQUIVALENT_ENERGY_DIFFERENCE
from bayescli.inference.planner import Plan
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.task import Task
from bayescli.posterior.objective import Objective, build_energy
from bayescli.posterior.posterior import Posterior
from bayescli.problem import Observation, Problem, ProblemStack, Quantity, substitute_quantities
from bayescli.result import Estimate
from bayescli.solvers.optimize.starts import draw_starts, find_feasible_start

# Problems with more elements than this are solved individually.
MAX_BATCHED_SIZE = 40
# If a restart finds a better mode, this many more problems are also solved individually as a check.
MULTIMODAL_AUDIT_COUNT = 8
# Another mode within this energy of the best suggests that similar problems have one that changes their intervals.
MAX_COMPETING_MODE_HEIGHT = 12.0


def _mark_observed(data: Array) -> Array:
    return np.where(np.isnan(data), 0.0, 1.0)


_is_observed = Elementwise("is_observed", 1, _mark_observed, kind="mask")


class _BatchObjective:
    """The energy of all problems of `stack`, as a function of a point whose last element is the index of a problem.

    If `noise_scale` is set, the only term is the likelihood with that scale.
    """

    def __init__(self, stack: ProblemStack, task: Task, noise_scale: float | None) -> None:
        self.stack = stack
        self.posterior = Posterior(stack.problem, task.estimator.type != "ML", True, "smooth")
        posterior = self.posterior
        self._terms = [term for term in posterior.terms if posterior.x in find_variables(term.node)]
        if noise_scale is not None:
            self._terms = [self._terms[0].with_scale(noise_scale)]
        self._point = make_variable((posterior.size + 1,))
        self._substitutions = {posterior.x: slice_vector(self._point, slice(-1)), stack.row: index(self._point, (-1,))}
        self.objective = Objective(
            [term.substitute(self._substitutions) for term in self._terms],
            self._point,
            np.append(posterior.lower, -np.inf),
            np.append(posterior.upper, np.inf),
        )
        self.has_gaussian_terms = all(isinstance(term, GaussianTerm) for term in self._terms)
        self.is_linear = self.has_gaussian_terms and self._are_linear([term.node for term in self._terms])

    @property
    def has_exact_mean(self) -> bool:
        """Whether the value of every reported quantity at the mode is also its posterior mean."""
        quantity_nodes = [quantity.node for quantity in self.posterior.quantities.values()]
        return self.is_linear and not self.posterior.is_bounded and self._are_linear(quantity_nodes)

    def build_quantities(self) -> dict[str, Quantity]:
        """Return the reported quantities as graphs of a point."""
        quantities = self.posterior.quantities
        return dict(zip(quantities, substitute_quantities(list(quantities.values()), self._substitutions), strict=True))

    def _are_linear(self, nodes: list[Node]) -> bool:
        return compute_max_degree(nodes, [self.posterior.x]) <= 1

    def build_single_objective(self, row: int) -> Objective:
        """Return the objective of the problem `row` alone."""
        terms = [term.substitute({self.stack.row: make_constant(row)}) for term in self._terms]
        return Objective(terms, self.posterior.x, self.posterior.lower, self.posterior.upper)

    def build_residuals(self) -> Program:
        """Return the program that evaluates the data minus the prediction of each observation at a point."""
        residuals = []
        for observation in self.stack.problem.observations:
            data = observation.stacked_nodes[0] if observation.stacked_nodes else make_constant(observation.data)
            declared = substitute([flatten(data - observation.prediction.node)], self.posterior.coordinates.declared)
            residuals += substitute(declared, self._substitutions)
        return Program([self._point], residuals)

    def create_starts(self, rows: Array, default_start: Array) -> Array:
        """Return a point for each of `rows`: `default_start`, except where a `start` differs between the problems."""
        stack = self.stack
        coordinates = self.posterior.coordinates
        starts = np.column_stack([np.tile(default_start, (len(rows), 1)), rows])
        if coordinates.noncentred_terms:
            return starts
        for name, values in zip(stack.starts, evaluate_rows(stack, list(stack.starts.values()), rows), strict=True):
            unknown = stack.problem.unknowns[name]
            columns = np.flatnonzero(coordinates.get_mask([name]))
            starts[:, columns] = values.reshape(len(rows), -1)[:, unknown.lower < unknown.upper]
        return starts

    def compute_misfits(self, modes: BatchModes) -> Array:
        """Return the chi-squared of the Gaussian likelihood of each problem."""
        likelihood = [term for term in self.posterior.likelihood if isinstance(term, GaussianTerm)]
        program = Program([self.posterior.x, self.stack.row], [2 * build_energy(likelihood)])
        return evaluate_in_blocks(program, modes.points[:, :-1], modes.points[:, -1])[0]


def solve_batch(
    stack: ProblemStack, rows: Array, plan: Plan, pilot_row: int, pilot_estimate: Estimate
) -> BatchSolution | None:
    """Solve the problems `rows` by one vectorised descent, or return None if they do not suit that.

    `pilot_estimate` is the estimate that `plan` gave for the problem `pilot_row`.
    """
    task = plan.task
    if stack.problem.size > MAX_BATCHED_SIZE or not _is_supported(task, stack.problem):
        return None
    # These are indexed by row, for all problems up to the last of `rows`.
    all_data_counts = count_data(stack, np.arange(rows.max() + 1))
    data_counts = all_data_counts[rows]
    stack = _adapt_observations(stack, has_missing_data=data_counts.min() < stack.problem.data_count)
    # An estimated noise level is found as a multiple of the pilot's.
    noise_scale = (next(iter(pilot_estimate.tuned.values()), 0) or 1) if task.uses_residual_noise else None
    batch = _BatchObjective(stack, task, noise_scale)
    posterior = batch.posterior
    if task.estimator.type == "CM" and not batch.has_exact_mean:
        return None

    pilot_objective = batch.build_single_objective(pilot_row)
    starts = batch.create_starts(rows, find_feasible_start(pilot_objective, posterior.coordinates.start))
    first_start = starts[0, :-1]
    is_least_squares = batch.has_gaussian_terms and (batch.is_linear or task.estimator.type == "ML")
    residual_dofs = None if noise_scale is None else all_data_counts - posterior.size
    minimiser = BatchMinimiser(batch.objective, not is_least_squares, residual_dofs, first_start)
    modes = minimiser.find_modes(starts[:, None])
    is_multimodal = False
    suspicion_scores = np.zeros(len(rows))
    if not batch.is_linear:
        rng = task.create_rng("starts")
        centre = first_start if stack.starts else posterior.coordinates.start
        input_features = compute_input_features(stack, rows, task.create_rng("features"))
        multistart = BatchMultistart(
            batch.objective,
            minimiser,
            modes,
            batch.build_residuals(),
            data_counts,
            input_features,
            _choose_height_range(task),
        )
        is_multimodal = multistart.improve_modes(partial(draw_starts, pilot_objective, centre, rng), rng)
        suspicion_scores = multistart.compute_suspicion_scores()

    noise = None
    if noise_scale is not None:
        scales = noise_scale * np.sqrt(minimiser.estimate_variance_ratios(modes.points, modes.energies))
        noise = EstimatedNoise(scales, data_counts - posterior.size)
    solution = summarise_modes(stack, task, posterior, modes, noise)
    solution.is_reliable &= data_counts > 0
    if _requires_correction(task) and not batch.has_exact_mean:
        if task.estimator.type == "ML":
            correct_likelihood_intervals(
                task, batch.objective, batch.build_quantities(), minimiser, modes, noise, solution
            )
        else:
            correct_posterior_intervals(task, batch.objective, batch.build_quantities(), minimiser, modes, solution)
    if task.estimator.requires_profile and _requires_correction(task):
        solution.interval_methods[:] = IntervalMethod.PROFILE
    solution.suspicion_scores = suspicion_scores
    if is_multimodal:
        solution.audit_count += MULTIMODAL_AUDIT_COUNT
    if noise:
        solution.scalars[next(iter(pilot_estimate.tuned))] = noise.scales
    elif all(isinstance(observation.term, GaussianTerm) for observation in task.posterior.problem.observations):
        signal_dofs = pilot_estimate.diagnostics.get("dofs", posterior.size)
        solution.check_fit(batch.compute_misfits(modes), data_counts - signal_dofs)
    signal_fractions = pilot_estimate.diagnostics.get("dofs", posterior.size) / np.maximum(data_counts, 1)
    solution.check_autocorrelation(stack, task, signal_fractions)
    return solution


def _requires_correction(task: Task) -> bool:
    return task.estimator.corrects_intervals and task.estimator.requires_uncertainty(task.posterior.problem.size)


def _choose_height_range(task: Task) -> tuple[float, float]:
    """Return the range of energies above the best in which another mode can change an interval."""
    if not _requires_correction(task):
        return np.inf, np.inf
    # A profile interval does not cover the images of the estimate under a symmetry.
    return EQUIVALENT_ENERGY_DIFFERENCE if task.estimator.type == "ML" else -np.inf, MAX_COMPETING_MODE_HEIGHT


def _is_supported(task: Task, problem: Problem) -> bool:
    """Return whether the task needs only modes, without a search over hyperparameters or draws of new noise."""
    options = task.estimator
    if options.type == "MCMC" or options.resolution:
        return False
    has_auto_values = any(not hyperparameter.node for _, hyperparameter in task.hyperparameters)
    if has_auto_values != task.uses_residual_noise or (options.type != "ML" and problem.hyperparameter_names):
        return False
    samplers = [quantity.noise.sampler for quantity in problem.derived.values() if quantity.noise]
    if not all(
        sampler.is_gaussian and sampler.is_independent and not sampler.is_multiplicative for sampler in samplers
    ):
        return False
    return all(map(_can_batch_data, problem.observations))


def _can_batch_data(observation: Observation) -> bool:
    """Return False if the data differ between problems, but the likelihood stores them and cannot replace them."""
    if not (observation.stacked_nodes and observation.embeds_data):
        return True
    potential = observation.term.potential
    return potential is not None and potential.supports_batched_data


def _adapt_observations(stack: ProblemStack, has_missing_data: bool) -> ProblemStack:
    """Return `stack` with likelihood terms that hold for the data of every problem."""
    observations = [
        _adapt_observation(observation, stack.row, has_missing_data) for observation in stack.problem.observations
    ]
    return replace(stack, problem=replace(stack.problem, observations=observations))


def _adapt_observation(observation: Observation, row: Node, has_missing_data: bool) -> Observation:
    """Make a potential read each problem's data, and omit missing data wherever a zero residual achieves that."""
    if not observation.stacked_nodes:
        return observation
    data, residual = observation.stacked_nodes
    term = observation.term
    if observation.embeds_data:
        assert term.potential
        energy, fisher_vector = term.potential.build_batched_energy(flatten(data))
        return replace(observation, term=EnergyTerm(energy, term.key, fisher_vector=fisher_vector))
    if not (has_missing_data and isinstance(term, GaussianTerm) and isinstance(term.covariance, DiagonalCovariance)):
        return observation
    if term.mean.any() or term.mean_node or find_variables(*term.scale_nodes) - {row}:
        return observation
    masked_residual = where(_is_observed(reshape(data, residual.shape)), residual, 0)
    return replace(observation, term=term.substitute({residual: masked_residual}))
