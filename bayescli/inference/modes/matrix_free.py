"""MAP and ML of a large smooth problem: Newton-CG descents, and the Laplace approximation at the best end."""

from functools import partial
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, build_identity_rows
from bayescli.core.deadline import should_stop
from bayescli.core.limits import fits_in_memory
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph.black_box import MODE_ACCURACY, SCREENING_ACCURACY
from bayescli.inference.memory import MAX_UNCERTAINTY_FACTOR_SIZE
from bayescli.inference.modes.basin_search import BasinSearch, search_basins
from bayescli.inference.modes.heavy_tails import compare_basins
from bayescli.inference.modes.multistart import (
    choose_descent_start,
    create_undefined_start_error,
    rescale_to_noise_level,
)
from bayescli.inference.summaries.black_box import adapt_tolerances, relax_tolerances
from bayescli.inference.summaries.checks import create_convergence_check, create_no_std_note
from bayescli.inference.summaries.information import compute_signal_dofs
from bayescli.inference.summaries.mode import summarise_mode
from bayescli.inference.summaries.mode_search import CheckGroup, LaplaceApproximation, ModeSearchResult
from bayescli.inference.summaries.uncertainty import GaussianUncertainty
from bayescli.inference.task import Task, UnknownValues
from bayescli.linalg.factor import factorise_gram
from bayescli.posterior.linearisation import linearise_posterior
from bayescli.posterior.objective import Objective, linearise_terms
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import GaussianPosterior
from bayescli.solvers.gaussian.dense import DensePosterior
from bayescli.solvers.gaussian.low_rank import solve_low_rank
from bayescli.solvers.gaussian.selection import SolverCost, Workload, estimate_matvec_cost, require_solver
from bayescli.solvers.optimize.mode import compute_mode_tolerance
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.optimize.newton_cg import NewtonCG

# Matrix-vector products. An exact Gaussian solver that costs less is used without trying a low-rank approximation.
MAX_EXACT_SOLVER_PRODUCTS = 600

# The maximum rank of that approximation.
_MAX_RANK = 2000
# Distances from the mode in std, at which a descent stops: for the reported estimate; before the tolerances of black
# boxes are adapted; and before ML's noise level is estimated, when the objective's unit is still arbitrary.
_FINAL_TOLERANCE = 5e-4
_PRELIMINARY_TOLERANCE = 0.1
_UNKNOWN_NOISE_TOLERANCE = 1e-6
# The distance in std for a point that only serves to linearise at: its minimum, and its factor of sqrt(size).
_MIN_LINEARISATION_TOLERANCE = 0.01
_LINEARISATION_TOLERANCE_PER_ELEMENT = 0.003
# A descent continues from at most this many saddle points.
_MAX_SADDLE_COUNT = 10
# The cost of a Newton step apart from its products with the Hessian, and the overhead of each product.
_STEP_OVERHEAD_NS = 2e6
_GRADIENTS_PER_STEP = 3
_PRODUCT_OVERHEAD_NS = 1e5
# Bytes for each entry of a dense Hessian, including the copies that its factorisation makes.
_HESSIAN_BYTES_PER_ENTRY = 40
# The number of random elements along which the density is compared with its Gaussian, and the relative tolerance of the
# solves that give those lines.
_PROBED_ELEMENT_COUNT = 8
_PROBE_SOLVE_TOLERANCE = 0.01

_APPROXIMATION_PREFIX = "; the uncertainty is the Laplace approximation, with "


def estimate_mode(task: Task) -> Estimate:
    """Return the MAP or ML estimate, with the Laplace approximation if it is needed and no bound is active."""
    task = task.with_joint_posterior("shifted")
    posterior = task.posterior
    basins = find_basins(task, posterior.objective, _choose_start(task), _FINAL_TOLERANCE)
    descent = basins.best
    point = descent.point
    needs_std = task.estimator.requires_uncertainty(posterior.problem.size)
    is_on_bound = (point <= posterior.lower) | (point >= posterior.upper)
    uncertainty = None
    diagnostics: dict[str, Any] = {}
    laplace_cost_ns = 0.0
    if (needs_std or task.uses_residual_noise or task.estimator.resolution) and not is_on_bound.any():
        uncertainty, diagnostics, laplace_cost_ns = _fit_laplace(task, point, needs_std)
    diagnostics |= {
        "iterations": descent.iteration_count,
        "inner_iterations": descent.cg_iteration_count,
        "preconditioner": descent.preconditioner_name,
    }
    laplace = None
    no_std_note = None
    check_order: tuple[CheckGroup, ...]
    if uncertainty:
        system = uncertainty.system
        compute_dofs = (
            partial(compute_signal_dofs, task, system, uncertainty.gaussian) if system and system.likelihood else None
        )
        laplace = LaplaceApproximation(
            uncertainty, partial(_measure_width_ratios, task, descent, uncertainty), compute_dofs
        )
        check_order = ("convergence", "noise_level", "model_accuracy")
    else:
        if needs_std:
            no_std_note = create_no_std_note(task, is_on_bound, False)
        check_order = ("convergence", "uniqueness", "noise_level")
    tolerance = compute_mode_tolerance(descent.objective.estimate_error(point))
    convergence_check = create_convergence_check(task, descent.newton_decrement, tolerance)
    search_result = ModeSearchResult(
        point,
        descent.objective,
        convergence_check,
        diagnostics,
        laplace,
        no_std_note,
        check_order=check_order,
        cost_ns=basins.cost_ns + laplace_cost_ns,
        secondary_points=basins.significant_points,
    )
    estimate = summarise_mode(task, search_result)
    basins.add_findings(task, estimate)
    return estimate


def find_mode_values(task: Task) -> UnknownValues:
    """Return the value of each unknown near enough to the mode to linearise there, without checks."""
    task = task.with_joint_posterior("shifted")
    # A distance in std grows as the square root of the number of elements.
    tolerance = max(_MIN_LINEARISATION_TOLERANCE, _LINEARISATION_TOLERANCE_PER_ELEMENT * task.posterior.size**0.5)
    objective = task.posterior.objective
    start = _choose_start(task)
    descend = partial(_descend_once, task, objective, tolerance=tolerance)
    # The comparison evaluates the objective, which a prior that is never inverted does not allow.
    if any(_avoids_inversion(task, term) for term in objective.terms):
        return task.evaluate_unknowns(descend(start).point)
    domains = task.posterior.coordinates.domains
    return task.evaluate_unknowns(compare_basins(task, objective, domains, start, descend).best.point)


def find_basins(task: Task, objective: Objective, start: Array, tolerance: float) -> BasinSearch[NewtonCG]:
    """Minimise `objective` from `start` and from dispersed starts, each to within `tolerance` std of a minimum."""
    descend = partial(_descend_once, task, objective, tolerance=tolerance)
    implicit_terms = [term for term in objective.terms if _avoids_inversion(task, term)]
    domains = task.posterior.coordinates.domains
    return search_basins(task, objective, domains, start, descend, _estimate_descent_cost, implicit_terms)


def _choose_start(task: Task) -> Array:
    objective = task.posterior.objective
    coordinates = task.posterior.coordinates
    start = choose_descent_start(task)
    start = np.where(np.isnan(coordinates.start), start, coordinates.apply_shift(start))
    resumed_point = task.get_resumed_point()
    # A descent under a prior that is never inverted must start at the mean of that prior.
    if resumed_point is not None and not any(_avoids_inversion(task, term) for term in objective.terms):
        return resumed_point
    return start


def _estimate_descent_cost(descent: NewtonCG) -> float:
    """Return the nanoseconds that `descent` has taken. A product with the Hessian costs at most a gradient."""
    gradient_ns = descent.objective.gradient_program.cost_ns
    step_ns = _STEP_OVERHEAD_NS + _GRADIENTS_PER_STEP * gradient_ns
    return (descent.iteration_count + 1) * step_ns + descent.cg_iteration_count * (_PRODUCT_OVERHEAD_NS + gradient_ns)


def _descend_once(task: Task, objective: Objective, start: Array, tolerance: float) -> NewtonCG:
    """Run Newton-CG, with the priors that need no inversion taken out of the objective and passed as covariances."""
    is_unbounded = np.isinf(objective.lower) & np.isinf(objective.upper)
    implicit_priors = []
    explicit_terms = []
    for term in objective.terms:
        block = linearise_terms([term], objective.x, 0 * start)[0] if _avoids_inversion(task, term) else None
        if block is not None and block.is_on_coordinates and is_unbounded[block.indices].all():
            implicit_priors.append(block)
        else:
            explicit_terms.append(term)
    explicit_objective = Objective(explicit_terms, objective.x, objective.lower, objective.upper)
    monitor = Monitor(task.context.progress, task.record_point)
    relax_tolerances(explicit_objective, start, SCREENING_ACCURACY)
    models = explicit_objective.numerical_error.black_boxes
    # Second derivatives from finite differences of finite differences would cost the square of the size.
    has_second_derivatives = all(model.is_matrix_free for model in models)
    domains = task.posterior.coordinates.domains
    has_priors = bool(task.posterior.priors)
    descent = NewtonCG(explicit_objective, implicit_priors, domains, start, task.create_rng("starts"), has_priors)
    if not np.isfinite(descent.value):
        raise create_undefined_start_error(task, start)
    if models or task.uses_residual_noise:
        preliminary_tolerance = _UNKNOWN_NOISE_TOLERANCE if task.uses_residual_noise else _PRELIMINARY_TOLERANCE
        descent.run(monitor, preliminary_tolerance, has_second_derivatives)
        descent.objective = rescale_to_noise_level(task, explicit_objective, descent.point[None])
        adapt_tolerances(descent.objective, descent.point, MODE_ACCURACY)
        descent.recompute_value()
    for _ in range(_MAX_SADDLE_COUNT):
        descent.run(monitor, tolerance, has_second_derivatives)
        if not has_second_derivatives or should_stop() or not descent.escape_saddle():
            break
    return descent


def _avoids_inversion(task: Task, term: Term) -> bool:
    """Return whether `term` is the only prior of its unknowns, with a covariance that is better not inverted."""
    if not isinstance(term, GaussianTerm) or term not in task.posterior.priors:
        return False
    problem = task.posterior.problem
    names = problem.get_prior_names(term)
    is_only_prior = sum(prior.names == names for prior in problem.priors) == 1
    return is_only_prior and bool(term.covariance.whitening_element_count or term.covariance.is_ill_conditioned)


def _fit_laplace(task: Task, point: Array, needs_std: bool) -> tuple[GaussianUncertainty | None, dict[str, Any], float]:
    """Return the Gaussian fitted at the mode `point`, if there is one, its diagnostics and its cost in nanoseconds."""
    linearised_posterior = linearise_posterior(task.posterior, point)
    if not linearised_posterior:
        uncertainty = _fit_full_hessian(task, point) if needs_std else None
        return (
            uncertainty,
            {"reason": f"{_APPROXIMATION_PREFIX}the full Hessian" if uncertainty else ""},
            point.size * task.posterior.objective.gradient_program.cost_ns,
        )
    system = linearised_posterior.linear_system
    choice = require_solver(system, Workload(needs_std))
    reason = f"{_APPROXIMATION_PREFIX}the Gauss-Newton Hessian"
    approximation = _try_low_rank(task, system, choice.cost) if needs_std else None
    if approximation:
        gaussian, rank, std_error = approximation
        cost_ns = rank * estimate_matvec_cost(system)
        diagnostics = {"reason": f"{reason} truncated to rank {rank:,}", "low_rank": rank, "std_error": std_error}
    else:
        gaussian = choice.load_class()(system, task.create_rng("route"), task.context.progress).solve(system.scales)
        cost_ns = choice.cost.cost_ns
        diagnostics = {"reason": f"{reason} and the solver {choice.name}" if needs_std else ""}
    return GaussianUncertainty(gaussian, system), diagnostics, cost_ns


def _try_low_rank(
    task: Task, system: LinearGaussianSystem, cost: SolverCost
) -> tuple[GaussianPosterior, int, float] | None:
    """Return a low-rank Gaussian with its rank and std error, if it beats a Gaussian solver with this `cost`."""
    if not system.has_data_space_form:
        return None
    product_count = cost.cost_ns / estimate_matvec_cost(system)
    if cost.is_exact and product_count < MAX_EXACT_SOLVER_PRODUCTS:
        return None
    task.context.progress("finding the directions that the data determine", None)
    max_rank = int(min(product_count / 3, _MAX_RANK, MAX_UNCERTAINTY_FACTOR_SIZE / (system.size + system.data_count)))
    return solve_low_rank(system, task.estimator.std_error, max_rank, task.create_rng("low rank"))


def _fit_full_hessian(task: Task, point: Array) -> GaussianUncertainty | None:
    """Return the Gaussian with the exact Hessian at `point`, or None if that is too large or not positive definite."""
    if not fits_in_memory(_HESSIAN_BYTES_PER_ENTRY * point.size**2):
        return None
    factor = factorise_gram(task.posterior.objective.compute_hessians(point[None], exact=True)[0])
    return GaussianUncertainty(DensePosterior(point, factor)) if factor else None


def _measure_width_ratios(task: Task, descent: NewtonCG, uncertainty: GaussianUncertainty) -> Array:
    """Return the density's width over the Gaussian's, along lines on which a random element moves by 2 std."""
    point = descent.point
    objective = descent.objective
    indices = task.create_rng("probes").choice(point.size, min(_PROBED_ELEMENT_COUNT, point.size), replace=False)
    covariance_rows = uncertainty.gaussian.apply_covariance(
        build_identity_rows(indices, point.size), _PROBE_SOLVE_TOLERANCE
    )
    stds = np.sqrt(covariance_rows[np.arange(indices.size), indices])
    steps = 2 * uncertainty.factor * covariance_rows / stds[:, None]
    steps = np.vstack([steps, -steps])
    # The energy of the Gaussian rises by 2 along each step. The priors that the objective omits are quadratic, and
    # account for the part of that rise which the objective's curvature does not.
    omitted_differences = steps @ descent.prior_gradient + 2 - np.vecdot(steps, descent.hessian.matvec(steps)) / 2
    energy_differences = objective.evaluate(point + steps) - objective.evaluate(point[None])
    if descent.prior_gradient.any():
        energy_differences = energy_differences + omitted_differences
    return np.sqrt(2 / np.maximum(energy_differences, 0))
