"""Matrix-free optimisation: inexact Gauss-Newton or Newton steps by conjugate gradients, projected onto the bounds.

A kernel prior's covariance G is never inverted. Each vector v is stored with its dual, inv(G) v, which costs nothing
because G is the preconditioner: the dual of G r is r. Such a pair is one array of twice the length.

The residual energy of a vector r is r' inv(M) r, where M is the preconditioner.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.deadline import should_stop
from bayescli.geometry.domain import Domain
from bayescli.linalg.conjugate_gradients import ConjugateGradientResult, MatvecFunction, solve_conjugate_gradients
from bayescli.posterior.hessian_operator import HessianOperator
from bayescli.posterior.objective import Objective
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.solvers.optimize.basins import ERROR_MARGIN
from bayescli.solvers.optimize.levenberg_marquardt import (
    BLACK_BOX_ERROR_MARGIN,
    RELATIVE_ENERGY_NOISE,
    ROUNDING_ERROR_MARGIN,
    find_active_bounds,
)
from bayescli.solvers.optimize.multistart import Monitor
from bayescli.solvers.optimize.preconditioners import PRECONDITIONER_NAMES, build_preconditioner

_MAX_ITERATIONS = 300
_MAX_CG_ITERATIONS = 2000
# The forcing term is the factor by which a solve reduces the residual energy. It shrinks with the gradient, within
# this range, and has the second value when convergence is verified.
_FORCING_TERM_RANGE = (1e-3, 0.05)
_FINAL_FORCING_TERM = 1e-6
# That verification may also stop at a residual energy of the squared tolerance divided by this.
_FINAL_ENERGY_DIVISOR = 10

# If a solve needs more iterations than this, the preconditioners are compared, at most this many times in all.
_COMPARISON_ITERATIONS = 80
_MAX_COMPARISON_COUNT = 2
# Among those that reach this fraction of the best decrease, the one with the fewest iterations is selected.
_COMPARISON_TIE_FRACTION = 0.98

# The line search tries these fractions of a step, and accepts this fraction of the linear decrease.
_STEP_FRACTIONS = 0.4 ** np.arange(25)
_ARMIJO_FRACTION = 0.1
# An iteration is slow if it is within this many stds of the mode, and its step was shortened or its decrement is
# above this fraction of the previous one.
_MAX_SLOW_DECREMENT = 10
_SLOW_CONVERGENCE_RATE = 0.3
# Exact Hessians are used once the slow iterations outnumber their relative cost divided by this, or this limit.
_EXACT_COST_DIVISOR = 5
_MAX_SLOW_ITERATIONS = 40

# The search for negative curvature stops at this residual energy, or after this many iterations.
_SADDLE_TOLERANCE = 0.01
_MAX_SADDLE_ITERATIONS = 240
# It tries these distances along the direction, in units of 1 / sqrt(|curvature|).
_SADDLE_DISTANCES = 4.0 ** np.arange(-8, 2)
# The energy must decrease by more than this relative part, this absolute part and the error margin.
_MIN_RELATIVE_DECREASE = 1e-12
_MIN_ABSOLUTE_DECREASE = 1e-9


@dataclass
class _PreconditionerTrial:
    """The result of a short solve with one preconditioner."""

    name: str
    precondition: MatvecFunction
    result: ConjugateGradientResult
    # The directional derivative along the resulting step. It is more negative for a better preconditioner.
    slope: float


class NewtonCG:
    """A minimiser of `objective` plus the Gaussian priors `implicit_priors`, whose elements have no bounds.

    `has_priors` is false for maximum likelihood, whose steps need an additional safeguard.
    """

    def __init__(
        self,
        objective: Objective,
        implicit_priors: Sequence[ResidualBlock],
        domains: Sequence[Domain],
        start: Array,
        rng: np.random.Generator,
        has_priors: bool,
    ) -> None:
        self.objective = objective
        self._implicit_priors = implicit_priors
        self._domains = domains
        self._rng = rng
        self._has_priors = has_priors
        self._size = start.size
        self._implicit_mask = np.zeros(start.size, bool)
        self._prior_mean = np.zeros(start.size)
        self._pair = np.append(start, 0 * start)
        for term in implicit_priors:
            self._implicit_mask[term.indices] = True
            self._prior_mean[term.indices] = term.target
            dual = term.covariance.solve_regularised(start[term.indices] - term.target)
            self.point[term.indices] = term.target + term.covariance.matvec(dual)
            self.prior_gradient[term.indices] = dual / term.scale**2
        self.value = self._evaluate(self._pair)
        self.preconditioner_name = PRECONDITIONER_NAMES[0]
        self._comparison_count = 0
        self.iteration_count = 0
        self.cg_iteration_count = 0
        # The length of the last step that was proposed, in stds.
        self.newton_decrement = np.inf

    @property
    def point(self) -> Array:
        """The current iterate."""
        return self._pair[: self._size]

    @property
    def prior_gradient(self) -> Array:
        """The gradient of the energy of the implicit priors, which is the dual of the point minus their mean."""
        return self._pair[self._size :]

    def recompute_value(self) -> None:
        """Update `value` after the objective has changed, as when a black box's tolerance is tightened."""
        self.value = self._evaluate(self._pair)

    def run(self, monitor: Monitor, tolerance: float, allow_exact_hessian: bool) -> None:
        """Iterate until the Newton step is shorter than `tolerance` stds, or until no progress is possible.

        Early steps are solved inexactly, which also keeps them out of the most weakly determined directions.
        """
        use_exact_hessian = False
        max_energy = 0.0
        slow_count = 0
        rounding_error = 0.0
        while self.iteration_count < _MAX_ITERATIONS and not should_stop():
            monitor.record_point(self.point)
            gradient = self.linearise()
            energy = float(self._compute_residual_energy(gradient)) if np.isfinite(gradient).all() else np.nan
            if not np.isfinite(energy):
                self.newton_decrement = np.inf
                return
            max_energy = max(max_energy, energy)
            forcing_term = np.clip(np.sqrt(energy / max_energy if max_energy else energy), *_FORCING_TERM_RANGE)
            result = self._solve_newton_system(gradient, forcing_term, use_exact_hessian)
            if use_exact_hessian and not result.has_converged:
                use_exact_hessian = False
                result = self._solve_newton_system(gradient, forcing_term, use_exact_hessian)
            step = result.solution[0]
            previous_decrement = self.newton_decrement
            self.newton_decrement = self._compute_decrement(gradient, step)

            black_box_error = float(self.objective.estimate_black_box_error(self.point[None])[0])
            max_decrement = max(tolerance, np.sqrt(black_box_error) / BLACK_BOX_ERROR_MARGIN)
            if self.newton_decrement < max_decrement:
                # The part of the step that an inexact solve omits may be the larger one.
                min_energy = tolerance**2 / _FINAL_ENERGY_DIVISOR
                result = self._solve_newton_system(
                    gradient, _FINAL_FORCING_TERM, use_exact_hessian=False, min_energy=min_energy
                )
                step = result.solution[0]
                self.newton_decrement = self._compute_decrement(gradient, step)
                if self.newton_decrement < max_decrement:
                    return

            self.iteration_count += 1
            monitor.progress(f"optimising: iteration {self.iteration_count}, objective {self.value:.6g}", None)
            fraction, rounding_error = self._take_step(step, gradient, black_box_error, rounding_error)
            if not (fraction or use_exact_hessian):
                return
            is_slow = self.newton_decrement < _MAX_SLOW_DECREMENT and (
                fraction < 1 or self.newton_decrement > _SLOW_CONVERGENCE_RATE * previous_decrement
            )
            if is_slow:
                slow_count += 1
            if not (allow_exact_hessian and fraction):
                use_exact_hessian = False
            elif is_slow and not use_exact_hessian:
                # Expensive second derivatives are postponed until slow iterations have cost about as much.
                max_slow_count = min(self.hessian.exact_cost_ratio / _EXACT_COST_DIVISOR, _MAX_SLOW_ITERATIONS)
                use_exact_hessian = slow_count > max_slow_count

    def linearise(self) -> Array:
        """Update the Hessian, the preconditioner and the active bounds, and return the projected gradient."""
        objective = self.objective
        gradient = objective.evaluate_with_gradients(self.point[None])[1][0] + self.prior_gradient
        self._free_mask = ~find_active_bounds(objective, self.point, gradient) & (objective.lower < objective.upper)
        self.hessian = HessianOperator(objective, self.point)
        self._precondition = self._build_preconditioner(self.preconditioner_name)
        return np.where(self._free_mask, gradient, 0)

    def escape_saddle(self) -> bool:
        """Look for negative curvature by solving for a random vector. Return whether a step along it was taken."""
        probe = self.hessian.draw_probe(self._rng)
        for term in self._implicit_priors:
            stds = np.sqrt(term.covariance.compute_variances())
            probe[term.indices] += self._rng.standard_normal(term.target.size) / term.scale / stds
        result = self._run_cg(
            self._free_mask * probe, _SADDLE_TOLERANCE, _MAX_SADDLE_ITERATIONS, use_exact_hessian=True
        )
        if result.has_converged or len(result.step_lengths) == _MAX_SADDLE_ITERATIONS:
            return False
        direction = self._last_direction
        primal, dual = np.split(direction, 2)
        width = abs(primal @ (self.hessian.matvec(primal[None], exact=True)[0] + dual)) ** -0.5
        trials = [
            self._apply_step(sign * distance * width * direction) for distance in _SADDLE_DISTANCES for sign in (1, -1)
        ]
        values = np.nan_to_num([self._evaluate(pair) for pair in trials], nan=np.inf)
        max_value = self.value - _MIN_RELATIVE_DECREASE * abs(self.value) - _MIN_ABSOLUTE_DECREASE
        if not values.min() < max_value - ERROR_MARGIN * self.objective.estimate_error(self.point):
            return False
        self._pair = trials[values.argmin()]
        self.value = float(values.min())
        self.newton_decrement = np.inf
        return True

    def _evaluate(self, pair: Array) -> float:
        point, dual = np.split(pair, 2)
        return float(self.objective.evaluate(point[None])[0] + dual @ (point - self._prior_mean) / 2)

    def _compute_residual_energy(self, vector: Array) -> float:
        return vector @ self._precondition(vector[None])[0]

    def _compute_decrement(self, gradient: Array, step: Array) -> float:
        return float(np.sqrt(abs(gradient @ step[: self._size])))

    def _build_preconditioner(self, name: str) -> MatvecFunction:
        precondition = build_preconditioner(name, self.hessian, self._implicit_priors, self._domains, self._rng)
        return lambda residuals: self._free_mask * precondition(residuals)

    def _run_cg(
        self, rhs: Array, max_energy: float, max_iterations: int, use_exact_hessian: bool
    ) -> ConjugateGradientResult:
        """Solve for a pair to the residual energy `max_energy`. It stops early at a curvature that is not positive."""
        size = self._size

        def apply_hessian(pairs: Array) -> Array:
            self._last_direction = pairs[0].copy()
            self.cg_iteration_count += 1
            images = self._free_mask * self.hessian.matvec(pairs[:, :size], use_exact_hessian) + pairs[:, size:]
            return np.hstack([images, np.zeros(images.shape)])

        def precondition(pairs: Array) -> Array:
            return np.hstack([self._precondition(pairs[:, :size]), self._implicit_mask * pairs[:, :size]])

        padded_rhs = np.append(rhs, 0 * rhs)[None]
        return solve_conjugate_gradients(
            apply_hessian, precondition, padded_rhs, lambda _, energies, __: energies < max_energy, max_iterations
        )

    def _solve_newton_system(
        self, gradient: Array, forcing_term: float, use_exact_hessian: bool, min_energy: float = 0
    ) -> ConjugateGradientResult:
        """Solve for the step, and switch to a better preconditioner if the current one converges slowly."""

        def solve(max_iterations: int) -> ConjugateGradientResult:
            max_energy = max(forcing_term * self._compute_residual_energy(gradient), min_energy)
            return self._run_cg(-gradient, max_energy, max_iterations, use_exact_hessian)

        def record_trial(name: str, result: ConjugateGradientResult) -> _PreconditionerTrial:
            return _PreconditionerTrial(name, self._precondition, result, gradient @ result.solution[0, : self._size])

        may_compare = (
            self._comparison_count < _MAX_COMPARISON_COUNT
            and not use_exact_hessian
            and np.sum(~self._implicit_mask) > _COMPARISON_ITERATIONS
        )
        result = solve(_COMPARISON_ITERATIONS if may_compare else _MAX_CG_ITERATIONS)
        if may_compare and len(result.step_lengths) == _COMPARISON_ITERATIONS and not result.has_converged:
            self._comparison_count += 1
            trials = [record_trial(self.preconditioner_name, result)]
            for name in PRECONDITIONER_NAMES:
                if name != self.preconditioner_name:
                    self._precondition = self._build_preconditioner(name)
                    trials.append(record_trial(name, solve(_COMPARISON_ITERATIONS)))
            tied_slope = _COMPARISON_TIE_FRACTION * min(trial.slope for trial in trials)
            best = min(trials, key=lambda trial: (max(trial.slope, tied_slope), len(trial.result.step_lengths)))
            self.preconditioner_name = best.name
            self._precondition = best.precondition
            result = best.result if best.result.has_converged else solve(_MAX_CG_ITERATIONS)
        if not (use_exact_hessian or len(result.step_lengths) or result.has_converged):
            # The first direction had no positive curvature, so the step is the preconditioned negative gradient.
            result.solution[0] = self._last_direction
        return result

    def _take_step(
        self, step: Array, gradient: Array, black_box_error: float, rounding_error: float
    ) -> tuple[float, float]:
        """Search along `step`. Return the accepted fraction of it, or 0, and the objective's rounding error.

        `rounding_error` is 0 until a search first fails, since it is expensive to estimate.
        """
        noise = BLACK_BOX_ERROR_MARGIN * black_box_error + RELATIVE_ENERGY_NOISE * abs(self.value)
        noise += ROUNDING_ERROR_MARGIN * rounding_error
        clipped_step = None if self._has_priors else self._clip_step(step)
        fraction = 0.0 if clipped_step is None else self._search_line(clipped_step, gradient, noise)
        if not fraction:
            fraction = self._search_line(step, gradient, noise)
        if not fraction and not rounding_error:
            # The decrease may have been lost in the rounding errors of the objective, which spare the gradient.
            rounding_error = float(self.objective.estimate_rounding_error(self.point[None])[0])
            fraction = self._search_line(step, gradient, noise + ROUNDING_ERROR_MARGIN * rounding_error)
        return fraction, rounding_error

    def _clip_step(self, step: Array) -> Array | None:
        """Return a shorter step if some elements need one, or else None.

        Without a prior, a step can move an element onto a plateau, where it then stays. The step is therefore limited
        to the largest move among the elements whose sensitivity changes by a typical factor.
        """
        trial_hessian = HessianOperator(self.objective, self._apply_step(step)[: self._size])
        sensitivities = abs(self.hessian.draw_probe(np.random.default_rng(0)))
        trial_sensitivities = abs(trial_hessian.draw_probe(np.random.default_rng(0)))
        log_changes = np.log(trial_sensitivities / sensitivities)
        finite_changes = log_changes[np.isfinite(log_changes)]
        typical_change = np.median(finite_changes) if finite_changes.size else 0
        is_typical = abs(log_changes - typical_change) < 1
        max_move = abs(step[: self._size][is_typical]).max(initial=0)
        return np.clip(step, -max_move, max_move) if 0 < max_move < abs(step).max() else None

    def _search_line(self, step: Array, gradient: Array, noise: float) -> float:
        """Move by the longest fraction of the projected `step` that meets the Armijo condition. Return it, or 0.

        The full step may miss the condition by `noise`.
        """
        for fraction in _STEP_FRACTIONS:
            pair = self._apply_step(fraction * step)
            linear_change = min(gradient @ (pair[: self._size] - self.point), 0)
            value = self._evaluate(pair)
            if value < self.value + _ARMIJO_FRACTION * linear_change + (noise if fraction == 1 else 0):
                self._pair = pair
                self.value = value
                return float(fraction)
        return 0

    def _apply_step(self, step: Array) -> Array:
        pair = self._pair + step
        pair[: self._size] = np.clip(pair[: self._size], self.objective.lower, self.objective.upper)
        return pair
