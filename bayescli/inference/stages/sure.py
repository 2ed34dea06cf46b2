"""Selection of `auto` scales by Stein's unbiased risk estimate (SURE), where no marginal likelihood is available.

The risk is the expected deviance of the mode on new data. Its estimate is the deviance plus twice the degrees of
freedom, which are measured by the response of the fit to random perturbations of the data (Ramani, Blu and Unser,
2008). The scale of the noise is estimated from the residuals and the remaining degrees of freedom.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import format_key_path
from bayescli.covariance.kernels import KernelCovariance
from bayescli.distributions.potentials import MIN_SCALE_FACTOR, estimate_residual_dof, estimate_rms_scale
from bayescli.distributions.terms import (
    EnergyTerm,
    GaussianTerm,
    Hyperparameter,
    Term,
    build_residuals,
    get_argument,
    has_heavy_tails,
)
from bayescli.graph import Program
from bayescli.inference.hyperpriors import format_auto_key, is_product_factor
from bayescli.inference.modes.splitting import choose_splitting_start
from bayescli.inference.stages.conditional_task import substitute_hyperparameters
from bayescli.inference.stages.tuned_hyperparameters import TunedHyperparameters
from bayescli.inference.task import Task
from bayescli.linalg.jacobian import linearise
from bayescli.posterior.objective import Objective, build_energy
from bayescli.problem import Prior
from bayescli.result import Check
from bayescli.solvers.optimize.composite import CompositeMinimiser
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.preconditioners import estimate_unit_weights

_SURE_RULE = "the minimum estimated error in predicting new data (SURE)"
_RESIDUAL_RULE = "the size of the residuals"

# The magnitude of the perturbation of each datum, in units of the noise scale.
_PERTURBATION = 0.5
# Perturbations are repeated until they cover about this many data, up to the maximum count.
_TARGET_PERTURBED_DATA_COUNT = 2000
MAX_PERTURBATION_COUNT = 8
# The relative accuracy of the objective in each solve.
_SOLVE_TOLERANCE = 1e-3
# The spacing of the line search in the log of a hyperparameter, and its maximum number of steps in each direction.
_LOG_STEP = 0.7
_MAX_STEP_COUNT = 25
# A line search ends where the fit has this fraction of the possible degrees of freedom, or fewer than this number.
_SATURATED_DOF_FRACTION = 0.97
_MIN_DOF = 1.2
# Bounds and other priors limit those degrees of freedom, so it also ends where a step moves no fitted datum by this
# many noise scales, at the end of the range that the search is moving toward.
_MAX_SATURATED_CHANGE = 0.01
# In units of the error of the risk: the rise below which the risk has no minimum in a direction, and the second
# difference below which no parabola is fitted.
_FLAT_RISK_DIVISOR = 10
_FLAT_CURVATURE_DIVISOR = 100
# The number of sweeps over all hyperparameters. It is doubled if only noise scales are updated, which is cheaper.
_MAX_SWEEP_COUNT = 16
# The change of a log noise scale that counts as converged, with and without line searches over other hyperparameters.
_NOISE_TOLERANCE_WITH_SEARCH = 0.03
_NOISE_TOLERANCE = 0.002
# Above this fraction of degrees of freedom per datum, the residuals hold too little of the noise to measure its scale.
_MAX_DOF_FRACTION = 0.8
# The residual degrees of freedom are at least this fraction of the data.
_MIN_RESIDUAL_DOF_FRACTION = 0.02
# From this many data, the initial noise scale is the median absolute second difference divided by the second number,
# which is about that median for unit white noise.
_MIN_DIFFERENCED_DATA_COUNT = 8
_MEDIAN_SECOND_DIFFERENCE = 1.7


class _NoiseFittedError(Exception):
    """The priors are so wide that the mode interpolates almost every datum."""


def tune_by_sure(task: Task) -> TunedHyperparameters:
    """Return the `auto` values that minimise the estimated risk of the mode of `task`."""
    minimiser = _RiskMinimiser(task)
    guesses = np.exp(minimiser.log_values)
    try:
        point, check = minimiser.minimise()
    except _NoiseFittedError:
        return _tune_noise_with_free_priors(task)
    values = np.exp(minimiser.log_values)
    mode = _fix_values(task, values).evaluate_unknowns(point)
    auto_values = dict(zip(_list_keys(task), values.tolist(), strict=True))
    rule = _SURE_RULE if task.posterior.priors else _RESIDUAL_RULE
    typical_values = {}
    if minimiser.limit_offsets.any():
        typical_logs = minimiser.log_values + minimiser.limit_offsets
        typical_values = dict(zip(auto_values, np.exp(typical_logs).tolist(), strict=True))
    tuned = TunedHyperparameters(values, mode, auto_values, check, rule, typical_values=typical_values)
    for (term, hyperparameter), value in zip(task.hyperparameters, np.maximum(values, guesses).tolist(), strict=True):
        if is_product_factor(task.posterior.problem, term):
            tuned.reference_values[format_auto_key(term, hyperparameter)] = value
    return tuned


def _tune_noise_with_free_priors(task: Task) -> TunedHyperparameters:
    """Estimate the noise as if the scales of the homogeneous priors were `auto` too. The solve keeps their values."""
    problem = task.posterior.problem
    priors = []
    for prior in problem.priors:
        term = prior.term
        if isinstance(term, EnergyTerm) and _has_fixed_homogeneous_potential(prior):
            term = replace(term, auto_scale=Hyperparameter(("scale",)))
        priors.append(replace(prior, term=term))
    tuned = tune_by_sure(task.with_problem(replace(problem, priors=priors)))
    auto_values = {key: tuned.auto_values[key] for key in _list_keys(task)}
    rule = f"{_RESIDUAL_RULE} under the prior scale that predicts best, because the specified scale fits the noise too"
    return replace(tuned, values=np.array([*auto_values.values()]), auto_values=auto_values, rule=rule)


def _fix_values(task: Task, values: Array) -> Task:
    """Return the task for the mode with `values` as its hyperparameters."""
    return task.with_problem(substitute_hyperparameters(task, values, {}, {})).with_joint_posterior("none")


def _list_keys(task: Task) -> list[str]:
    return [format_key_path((*term.key, *hyperparameter.key)) for term, hyperparameter in task.hyperparameters]


def _is_homogeneous(term: Term) -> bool:
    return term.potential is not None and term.potential.is_homogeneous


def _has_fixed_homogeneous_potential(prior: Prior) -> bool:
    """Return whether `prior` is like total variation or Laplace, with a number as its scale."""
    return _is_homogeneous(prior.term) and not (prior.term.hyperparameters or prior.term.scale_nodes)


def _perturb_data(term: Term, signs: Array) -> Term:
    if isinstance(term, GaussianTerm):
        return replace(term, mean=term.mean - _PERTURBATION * term.scale * term.covariance.colour(signs))
    assert term.potential
    return EnergyTerm.from_potential(term.potential.perturb_data(signs, _PERTURBATION))


def _estimate_dof(term: Term, fitted: Array, refitted: Array, signs: Array) -> float:
    estimate_dof = term.potential.estimate_dof if term.potential else estimate_residual_dof
    return estimate_dof(fitted, refitted, signs, _PERTURBATION)


def _compute_optimism(term: Term, fitted: Array, dof: float) -> float:
    """Return the expected increase of the deviance of `term` on new data."""
    excess_optimism = term.potential.excess_optimism if term.potential else 0
    return 2 * dof + excess_optimism * dof**2 / fitted.size


def _estimate_scale_factor(term: Term, fitted: Array, dof: float) -> float:
    residual_dof = max(fitted.size - dof, _MIN_RESIDUAL_DOF_FRACTION * fitted.size)
    if term.potential:
        return term.potential.estimate_scale_factor(fitted, residual_dof)
    return estimate_rms_scale(fitted, residual_dof)


@dataclass
class _RiskEstimate:
    """The result of the solves at one set of hyperparameters."""

    risk: float
    dof: float
    # For each likelihood, the factor by which its scale should grow according to its residuals.
    scale_factors: list[float]
    mode: Array
    # The argument of each likelihood at the mode.
    fitted: list[Array]


class _RiskMinimiser:
    """Alternates line searches of the risk in each prior scale and each length with updates of the noise scales."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._monitor = Monitor(task.context.progress, task.record_point)
        self._solve_count = 0
        unit_task = _fix_values(task, np.ones(len(task.hyperparameters)))
        posterior = unit_task.posterior
        likelihood_keys = [term.key for term in posterior.likelihood]
        self._likelihood_count = len(likelihood_keys)
        self._is_length = [hyperparameter.key[-1] == "length" for _, hyperparameter in task.hyperparameters]
        # The index of each noise scale among the hyperparameters, mapped to the index of its likelihood.
        self._noise_likelihoods = {
            index: likelihood_keys.index(term.key)
            for index, (term, _) in enumerate(task.hyperparameters)
            if term.key in likelihood_keys and not self._is_length[index]
        }
        sizes = [get_argument(term).size for term in posterior.likelihood]
        data_count = sum(sizes)
        self._max_dof = min(data_count, posterior.size)
        has_fixed_prior = any(map(_has_fixed_homogeneous_potential, task.posterior.problem.priors))
        self._max_measurable_dof = _MAX_DOF_FRACTION * data_count if has_fixed_prior else np.inf
        perturbation_count = int(np.clip(_TARGET_PERTURBED_DATA_COUNT // max(data_count, 1), 1, MAX_PERTURBATION_COUNT))
        rng = task.create_rng("nudges")
        self._signs = [[rng.choice([-1.0, 1.0], size) for size in sizes] for _ in range(perturbation_count)]
        start = choose_splitting_start(unit_task)
        # Each solver is warm-started from its previous solution.
        self._solver, *self._perturbed_solvers = [
            CompositeMinimiser(
                posterior.objective, start, posterior.coordinates.domains, unit_task.create_rng("starts")
            )
            for _ in range(perturbation_count + 1)
        ]
        self.log_values = np.log(self._guess_values(unit_task, start))
        # For a value whose risk is least at 0 or at infinity: the change of its logarithm at which the risk rises.
        self.limit_offsets = np.zeros(self.log_values.size)
        # Whether a mode that fits every datum is possible, and would leave no residuals to measure the noise by.
        self._may_fit_noise = bool(self._noise_likelihoods) and posterior.size >= data_count

    def minimise(self) -> tuple[Array, Check]:
        """Update `log_values` until they converge, and return the approximate mode there and a check."""
        searched_indices = [index for index in range(self.log_values.size) if index not in self._noise_likelihoods]
        keys = _list_keys(self._task)
        for _ in range(_MAX_SWEEP_COUNT if searched_indices else 2 * _MAX_SWEEP_COUNT):
            previous_logs = self.log_values
            undetermined_keys = []
            for index in searched_indices:
                estimate, is_determined = self._search_axis(index)
                if not is_determined:
                    undetermined_keys.append(keys[index])
            if not searched_indices:
                estimate = self._estimate_risk(self.log_values)
                if estimate.dof > self._max_measurable_dof:
                    raise _NoiseFittedError
            log_changes = np.where(self.limit_offsets == 0, abs(self.log_values - previous_logs), 0)
            has_search_converged = len(searched_indices) < 2 or log_changes.max() < _LOG_STEP / 2
            max_noise_change = self._update_noise_scales(estimate.scale_factors)
            if undetermined_keys:
                cause = f"the risk has no minimum in {', '.join(undetermined_keys)}"
                return estimate.mode, _create_failed_check(cause)
            noise_tolerance = _NOISE_TOLERANCE_WITH_SEARCH if searched_indices else _NOISE_TOLERANCE
            if has_search_converged and max_noise_change < noise_tolerance:
                message = "the scales minimise the estimated risk"
                return estimate.mode, Check("scales", True, message, {"solves": self._solve_count})
        return estimate.mode, _create_failed_check("the scales did not converge")

    def _guess_values(self, unit_task: Task, start: Array) -> list[float]:
        """Guess each noise scale from second differences of the data, and each prior scale from one gradient step."""
        posterior = unit_task.posterior
        residuals, jacobian = linearise(build_residuals(posterior.likelihood), posterior.x, start)
        gradient = np.nan_to_num(jacobian.rmatvec(residuals))
        direction = gradient * estimate_unit_weights(jacobian, posterior.coordinates.domains)
        step_length = np.nan_to_num(gradient @ direction / np.sum(jacobian.matvec(direction) ** 2))
        stepped_point = start - direction * step_length
        unit_terms = {term.key: term for term in posterior.terms}
        # A prior that starts wide enough to fit outliers would continue to fit them.
        use_median = has_heavy_tails(posterior.likelihood)
        guesses = []
        for index, (term, _) in enumerate(self._task.hyperparameters):
            if self._is_length[index]:
                assert isinstance(term, GaussianTerm)
                assert isinstance(term.covariance, KernelCovariance)
                guesses.append(term.covariance.length[0])
                continue
            is_noise = index in self._noise_likelihoods
            values = unit_task.evaluate(get_argument(unit_terms[term.key]), start if is_noise else stepped_point)
            if is_noise and values.size >= _MIN_DIFFERENCED_DATA_COUNT:
                guess = np.median(abs(np.diff(values, 2))) / _MEDIAN_SECOND_DIFFERENCE
            else:
                guess = np.median(abs(values)) if use_median else abs(values).mean()
            if not guess:
                guess = abs(values).max() if values.any() else np.float64(1)
            guesses.append(guess)
        return guesses

    def _estimate_risk(self, log_values: Array) -> _RiskEstimate:
        posterior = _fix_values(self._task, np.exp(log_values)).posterior
        objective = posterior.objective
        likelihood = posterior.likelihood
        self._solver.minimise(objective, _SOLVE_TOLERANCE, self._monitor)
        mode = self._solver.point
        argument_program = Program([posterior.x], [get_argument(term) for term in likelihood])
        fitted = argument_program(mode)
        dofs = np.zeros(self._likelihood_count)
        for solver, signs in zip(self._perturbed_solvers, self._signs, strict=True):
            terms = [*map(_perturb_data, likelihood, signs, strict=True), *posterior.priors]
            perturbed_objective = Objective(terms, objective.x, objective.lower, objective.upper)
            solver.minimise(perturbed_objective, _SOLVE_TOLERANCE, self._monitor)
            refitted = argument_program(solver.point)
            sampled_dofs = list(map(_estimate_dof, likelihood, fitted, refitted, signs, strict=True))
            dofs += np.array(sampled_dofs) / len(self._perturbed_solvers)
        self._solve_count += 1 + len(self._perturbed_solvers)
        (prior_energy,) = Program([posterior.x], [build_energy(posterior.priors)])(mode)
        deviance = 2 * (self._solver.value - float(prior_energy))
        optimism = sum(map(_compute_optimism, likelihood, fitted, dofs, strict=True))
        scale_factors = list(map(_estimate_scale_factor, likelihood, fitted, dofs, strict=True))
        risk = float(np.nan_to_num(deviance + optimism, nan=np.inf))
        return _RiskEstimate(risk, float(dofs.sum()), scale_factors, mode, list(fitted))

    def _search_axis(self, index: int) -> tuple[_RiskEstimate, bool]:
        """Move the hyperparameter at `index` to its minimum risk. Also return whether that determines the mode.

        A minimum at 0 or at infinity does, since the mode has a limit there, unless that limit fits the noise.
        """
        step_vector = np.eye(self.log_values.size)[index] * _LOG_STEP
        estimates: dict[int, _RiskEstimate] = {}

        def get_risk(step: int) -> float:
            if step not in estimates:
                estimates[step] = self._estimate_risk(self.log_values + step * step_vector)
            return estimates[step].risk

        # The risk is constant where the prior flattens the mode and where it has no effect. Between them it is noisy.
        risk_error = _SOLVE_TOLERANCE * min(abs(get_risk(0)), 2 * self._max_dof) + 2
        significant_rise = 2 * risk_error if self._max_dof < _TARGET_PERTURBED_DATA_COUNT else risk_error
        end_steps = []
        for direction in (1, -1):
            has_moved = False
            for step in range(direction, direction * _MAX_STEP_COUNT, direction):
                has_risen = get_risk(step) > min(map(get_risk, estimates)) + significant_rise
                dof = estimates[step].dof
                is_saturated = dof > _SATURATED_DOF_FRACTION * self._max_dof if direction > 0 else dof < _MIN_DOF
                pairs = zip(estimates[step].fitted, estimates[step - direction].fitted, strict=True)
                is_moving = max(abs(new - old).max() for new, old in pairs) > _MAX_SATURATED_CHANGE
                is_at_far_end = has_moved or direction * (dof - self._max_dof / 2) > 0
                if has_risen or is_saturated or (is_at_far_end and not is_moving):
                    break
                has_moved |= is_moving
            end_steps.append(step)
        best_step = min(estimates, key=get_risk)
        best_risk = get_risk(best_step)
        flat_steps = [step for step in estimates if get_risk(step) < best_risk + risk_error / _FLAT_RISK_DIVISOR]
        is_flat_above, is_flat_below = (step in flat_steps for step in end_steps)
        is_determined = not (is_flat_above and (is_flat_below or self._may_fit_noise))
        self.limit_offsets[index] = 0
        if is_flat_above != is_flat_below:
            rising_step = min(flat_steps) - 1 if is_flat_above else max(flat_steps) + 1
            self.limit_offsets[index] = (rising_step - best_step) * _LOG_STEP
        lower_risk = get_risk(best_step - 1)
        upper_risk = get_risk(best_step + 1)
        vertex_offset = 0.0
        if lower_risk + upper_risk > 2 * best_risk + risk_error / _FLAT_CURVATURE_DIVISOR:
            second_difference = lower_risk - 2 * best_risk + upper_risk
            vertex_offset = np.nan_to_num(np.clip((lower_risk - upper_risk) / (2 * second_difference), -0.5, 0.5))
        self.log_values = self.log_values + (best_step + vertex_offset) * step_vector
        return estimates[best_step], is_determined

    def _update_noise_scales(self, scale_factors: list[float]) -> float:
        """Multiply each noise scale by the factor of its likelihood, and return the largest change of a logarithm.

        The prior scales change too, so that the balance of the energies, and hence the mode, is preserved.
        """
        hyperparameters = self._task.hyperparameters
        log_changes = np.zeros(len(hyperparameters))
        for index, likelihood_index in self._noise_likelihoods.items():
            log_changes[index] = np.log(max(scale_factors[likelihood_index], MIN_SCALE_FACTOR))
        # Each energy is proportional to its scale to the negative of this power.
        powers = np.array([1 if _is_homogeneous(term) else 2 for term, _ in hyperparameters])
        prior_changes = (log_changes * powers).sum() / self._likelihood_count / powers
        is_prior_scale = [
            index not in self._noise_likelihoods and not is_length for index, is_length in enumerate(self._is_length)
        ]
        self.log_values = self.log_values + np.where(is_prior_scale, prior_changes, log_changes)
        return float(abs(log_changes).max())


def _create_failed_check(cause: str) -> Check:
    message = f"{cause}. The data do not determine this value, so give a number."
    return Check("scales", False, message, code="scales_no_optimum")
