"""The observed solution of an ODE system as a black box of its parameters, with tolerances adapted to the data."""

from dataclasses import replace
from typing import override

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.dynamics.batch import IntegrationBatch, IntegrationStatus, StepControl
from bayescli.dynamics.equations import OdeSystem
from bayescli.dynamics.integration import DEFAULT_MAX_STEPS, integrate_batch
from bayescli.dynamics.switches import MAX_BREAKPOINTS, BreakpointFinder
from bayescli.graph.black_box import (
    MAX_CACHED_BATCH_SIZE,
    SAMPLING_ACCURACY,
    SCREENING_ACCURACY,
    AccuracyTarget,
    BlackBox,
    ErrorNorm,
)

# Relative tolerances: before any adaptation, during a search for modes, and the smallest that float64 can attain.
_INITIAL_RTOL = 1e-9
_MAX_RTOL = 1e-4
_MIN_RTOL = 1e-13
# The error of a solution is measured against one with this fraction of its tolerances.
_REFERENCE_TOLERANCE_FACTOR = 0.03
# The bounds of the factor by which one iteration of the adaptation reduces rtol.
_MIN_RTOL_FACTOR = 1e-3
_MAX_RTOL_FACTOR = 0.3
# Earlier evaluations are unreliable if adaptation multiplies rtol by less than this,
_UNRELIABLE_RTOL_RATIO = 1e-4
# or if the point needs this many times the typical step count, so that the step limit may have excluded others.
_UNRELIABLE_STEP_RATIO = 1.5
# The step count of a fifth-order method is proportional to rtol to minus this power.
_STEP_COUNT_EXPONENT = 0.2
# The typical step count while it is unknown, its lower bound, and its lower bound as the basis of a step limit.
_DEFAULT_TYPICAL_STEPS = 200
_MIN_TYPICAL_STEPS = 10
_MIN_STEP_LIMIT_BASIS = 30
# An automatic step limit is extrapolated once a member has used one part in this many.
_STEP_LIMIT_PARTS = 4
# The number of step sizes that a finite difference tries during screening.
_SCREENING_STEP_TRIALS = 2
# The state array of one batch has about this many elements, and its outputs at most the ratio times as many.
_BATCH_ELEMENTS = 2**15
_MAX_OUTPUT_RATIO = 2000
# The cost model in nanoseconds: for a step, for a state element in a step, and for an output.
_STEP_COST_NS = 70
_ELEMENT_COST_NS = 40
_OUTPUT_COST_NS = 30
# The cost of a step includes this multiple of that of the right-hand side.
_RATE_COST_FACTOR = 5
# The NumPy calls of a step, apart from this multiple of those of the right-hand side; and the nanoseconds of one call.
_CALLS_PER_STEP = 110
_RATE_CALL_FACTOR = 8
_CALL_COST_NS = 1e3


class OdeBlackBox(BlackBox):
    """The function from the parameters to the solution, flattened from the shape (time, observed element).

    `rtol`, `atol` and `max_steps` are used as specified, and adapted where they are None. The checkpointed `state` has
    these additional keys: "usual_steps" is the step count at the adaptation point, "stiff" is whether that point is
    stiff, "leeway" is the step limit as a multiple of that count, "is_rough" is true during screening, and
    "for_chains" is true during sampling.
    """

    has_step_limit = True

    def __init__(
        self,
        system: OdeSystem,
        bounds: tuple[Array, Array],
        rtol: float | None,
        atol: float | None,
        max_steps: int | None,
    ) -> None:
        super().__init__(system.observation_times.size * system.observed_indices.size, *bounds)
        self._system = system
        self._breakpoint_finder = BreakpointFinder(system)
        self._specified_rtol = rtol
        self._specified_atol = atol
        self._specified_max_steps = max_steps
        # The sensitivity equations miss the effect of a discontinuity whose time depends on the parameters.
        has_constant_event_times = all(event.times.value is not None for event in system.events)
        self.has_jacobian = has_constant_event_times and not self._breakpoint_finder.has_moving_discontinuity
        initial_state = {
            "rounding": _INITIAL_RTOL if rtol is None else rtol,
            "usual_steps": None,
            "stiff": False,
            "leeway": 1,
            "is_rough": False,
        }
        self.restore_state(self.state | initial_state)

    @property
    def _typical_step_count(self) -> int:
        step_count = self.state["usual_steps"]
        return _DEFAULT_TYPICAL_STEPS if step_count is None else step_count

    @property
    @override
    def cost_ns(self) -> float:  # type: ignore[override]
        rate_cost_ns = self._system.rate_function.value_program.cost_ns
        step_cost_ns = _STEP_COST_NS + _ELEMENT_COST_NS * self._system.size + _RATE_COST_FACTOR * rate_cost_ns
        return self._typical_step_count * step_cost_ns + _OUTPUT_COST_NS * self.output_size

    @property
    @override
    def call_count(self) -> float:  # type: ignore[override]
        rate_call_count = self._system.rate_function.value_program.call_count
        return self._typical_step_count * (_CALLS_PER_STEP + _RATE_CALL_FACTOR * rate_call_count)

    @property
    @override
    def max_step_trials(self) -> int:  # type: ignore[override]
        return _SCREENING_STEP_TRIALS if self.state["is_rough"] else BlackBox.max_step_trials

    @override
    def should_cache(self, point_count: int) -> bool:
        # A stiff solution depends slightly on its batch, so a cache would change the draws of a resumed chain.
        return point_count <= MAX_CACHED_BATCH_SIZE and not self.state.get("for_chains")

    @override
    def estimate_output_errors(self, values: Array) -> Array:
        return self.relative_error * abs(values)

    def _build_step_control(self, rtol: float, typical_step_count: int | None) -> StepControl:
        """Return the step control, with a step limit that follows `typical_step_count` unless that is None."""
        if self._specified_max_steps:
            max_steps = self._specified_max_steps
        elif typical_step_count:
            # A point that needs far more steps than the best known one is irrelevant, and would delay its batch.
            max_steps = int(self.state["leeway"] * max(typical_step_count, _MIN_STEP_LIMIT_BASIS))
        else:
            max_steps = DEFAULT_MAX_STEPS
        min_steps_to_abandon = max_steps if self._specified_max_steps else max_steps // _STEP_LIMIT_PARTS
        # The stiff solver integrates members with different breakpoints serially, which is too slow for screening.
        is_screening = bool(typical_step_count) and self.state["is_rough"]
        avoids_stiff_solver = is_screening and self._breakpoint_finder.depends_on_parameters and not self.state["stiff"]
        return StepControl(
            rtol, self._specified_atol, max_steps, min_steps_to_abandon, allows_stiff_solver=not avoids_stiff_solver
        )

    def _integrate_points(self, points: Array, scales: Array | None) -> Array:
        """Return the outputs and, with `scales`, their scaled sensitivities, shaped (point, 1 + direction, output)."""
        control = self._build_step_control(self.relative_error, self.state["usual_steps"])
        state_size = self._system.size * (1 if scales is None else 1 + points.shape[1])
        member_size = max(state_size, self.output_size * state_size // _MAX_OUTPUT_RATIO)
        outputs = []
        for block in iter_blocks(len(points), member_size, _BATCH_ELEMENTS):
            block_scales = None if scales is None else scales[block]
            batch = integrate_batch(self._system, self._breakpoint_finder, control, points[block], block_scales)
            abandoned_count = int(np.sum(batch.status == IntegrationStatus.TOO_MANY_STEPS))
            if abandoned_count:
                limit = min(control.max_steps, MAX_BREAKPOINTS)
                self.record_failure(
                    f"the equations would take more than {limit:,} steps (`max_steps`)", abandoned_count
                )
            self._count_cost(batch, has_sensitivities=scales is not None)
            outputs.append(batch.outputs.reshape(self.output_size, -1, block.stop - block.start).T)
        return np.concatenate(outputs)

    def _count_cost(self, batch: IntegrationBatch, has_sensitivities: bool) -> None:
        """Add the cost of `batch` to `total_cost_ns`. The member with the most steps determines the call overhead."""
        step_ratios = batch.step_counts / self._typical_step_count
        overhead_ns = (2 if has_sensitivities else 1) * _CALL_COST_NS * self.call_count * step_ratios.max()
        self.total_cost_ns += overhead_ns + self.cost_ns * batch.states.shape[1] * step_ratios.sum()

    @override
    def compute_values(self, points: Array) -> Array:
        return self._integrate_points(points, None)[:, 0]

    @override
    def prefetch(self, points: Array) -> None:
        is_mostly_overhead = points.size * self.cost_ns < 2 * _CALL_COST_NS * self.call_count
        if self.has_jacobian and self.should_cache(len(points)) and is_mostly_overhead:
            self.evaluate_jacobians(points)

    @override
    def compute_jacobians(self, points: Array) -> Array:
        if not self.has_jacobian:
            return super().compute_jacobians(points)
        scales = np.where(points == 0, 1, abs(points))
        outputs = self._integrate_points(points, scales)
        values = outputs[:, 0]
        jacobians = outputs[:, 1:] / scales[..., None]
        if self.should_cache(len(points)):
            self._value_cache.store(points, values)
        # The sensitivity equations may be singular although the solution is not, as when a square root starts at 0.
        is_singular = np.isfinite(values).all(axis=1) & ~np.isfinite(jacobians).all(axis=(1, 2))
        if is_singular.any():
            jacobians[is_singular] = super().compute_jacobians(points[is_singular])
        return jacobians

    def _integrate_point(self, point: Array, rtol: float, tolerance_factor: float = 1) -> IntegrationBatch:
        """Integrate one point without an adaptive step limit, with both tolerances times `tolerance_factor`."""
        control = self._build_step_control(max(tolerance_factor * rtol, _MIN_RTOL / 3), None)
        if control.atol is not None:
            control = replace(control, atol=tolerance_factor * control.atol)
        return integrate_batch(self._system, self._breakpoint_finder, control, point[None], None)

    def _measure_error(self, point: Array, rtol: float, error_norm: ErrorNorm) -> tuple[float, IntegrationBatch]:
        """Integrate `point` at `rtol`. Return its distance from a more accurate solution, and the batch."""
        batch = self._integrate_point(point, rtol)
        reference = self._integrate_point(point, rtol, _REFERENCE_TOLERANCE_FACTOR)
        return error_norm((batch.outputs - reference.outputs).ravel()), batch

    def _choose_rtol(
        self, point: Array, error_norm: ErrorNorm | None, max_error: float
    ) -> tuple[float, IntegrationBatch]:
        """Return an rtol at which the error norm at `point` is at most `max_error`, and the solution at that rtol."""
        if self._specified_rtol:
            return self._specified_rtol, self._integrate_point(point, self._specified_rtol)
        rtol = min(max_error**2 / 4, _MAX_RTOL)
        if error_norm is None:
            return rtol, self._integrate_point(point, rtol)
        error, batch = self._measure_error(point, rtol, error_norm)
        while error > max_error and rtol > _MIN_RTOL:
            rtol = max(rtol * np.clip(0.5 * max_error / error, _MIN_RTOL_FACTOR, _MAX_RTOL_FACTOR), _MIN_RTOL)
            error, batch = self._measure_error(point, rtol, error_norm)
        return rtol, batch

    @override
    def adapt_tolerances(
        self, point: Array, error_norm: ErrorNorm | None = None, accuracy_target: AccuracyTarget = SCREENING_ACCURACY
    ) -> bool:
        previous_rtol = self.relative_error
        rtol, batch = self._choose_rtol(point, error_norm, accuracy_target.max_error)
        step_count = _DEFAULT_TYPICAL_STEPS
        if batch.status[0] < IntegrationStatus.UNDEFINED:
            step_count = max(int(batch.step_counts[0]), _MIN_TYPICAL_STEPS)
        steps_at_previous_rtol = step_count * (rtol / previous_rtol) ** _STEP_COUNT_EXPONENT
        step_limit_basis = max(self._typical_step_count, _MIN_STEP_LIMIT_BASIS)
        was_step_limit_tight = steps_at_previous_rtol > _UNRELIABLE_STEP_RATIO * step_limit_basis
        adapted_state = {
            "rounding": float(rtol),
            "usual_steps": step_count,
            "stiff": bool(batch.status[0] == IntegrationStatus.STIFF),
            "origin": None,
            "leeway": accuracy_target.max_cost_ratio,
            "for_chains": accuracy_target is SAMPLING_ACCURACY,
            "is_rough": error_norm is None,
        }
        self.restore_state(self.state | adapted_state)
        if error_norm and not self.has_jacobian:
            self.store_steps(point)
        return was_step_limit_tight or rtol < _UNRELIABLE_RTOL_RATIO * previous_rtol

    @override
    def estimate_posterior_error(self, point: Array, error_norm: ErrorNorm) -> tuple[float, str]:
        error, _ = self._measure_error(point, self.relative_error, error_norm)
        if self._specified_rtol or self._specified_atol:
            return error, "Lower rtol and atol, or remove them."
        return error, "Check the noise level, and that no rate is singular."

    @override
    def get_statistics(self) -> dict[str, object]:
        return {"rtol": self.relative_error, "steps": self._typical_step_count, "stiff": self.state["stiff"]}
