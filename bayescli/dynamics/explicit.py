"""The explicit Runge-Kutta pair of orders 5 and 4 of Dormand and Prince (1980), with dense output.

All members of a batch step simultaneously, each with its own step size.
"""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.dynamics.batch import IntegrationBatch, IntegrationStatus
from bayescli.dynamics.equations import copy_into
from bayescli.dynamics.switches import compute_time_margin

# The Butcher tableau, without the first stage. The last stage is the first stage of the next step.
_STAGE_COUNT = 7
_STAGE_TIMES = np.array([1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1])[:, None]
_STAGE_WEIGHTS = [
    np.array([1 / 5]),
    np.array([3 / 40, 9 / 40]),
    np.array([44 / 45, -56 / 15, 32 / 9]),
    np.array([19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    np.array([9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    np.array([35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
]
_SOLUTION_WEIGHTS = np.append(_STAGE_WEIGHTS[-1], 0)
_ERROR_WEIGHTS = np.array([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40])
_QUARTIC_WEIGHTS = np.divide(
    [-12715105075, 0, 87487479700, -10690763975, 701980252875, -1453857185, 69997945],
    [11282082432, 1, 32700410799, 1880347072, 199316789632, 822651844, 29380423],
)
# The map from the stage rates to the coefficients of the dense output, a quartic in the elapsed fraction of the step.
_DENSE_OUTPUT_WEIGHTS = np.array([[1, 0, 0, 0], [-2, 3, -1, 1], [1, -2, 1, -2], [0, 0, 0, 1]]) @ np.array(
    [np.eye(_STAGE_COUNT)[0], _SOLUTION_WEIGHTS, np.eye(_STAGE_COUNT)[-1], _QUARTIC_WEIGHTS]
)
# One product gives the error estimate, the difference between the states of the last two stages, and the dense output.
_COMBINED_WEIGHTS = np.vstack(
    [_ERROR_WEIGHTS, _SOLUTION_WEIGHTS - np.append(_STAGE_WEIGHTS[-2], [0, 0]), _DENSE_OUTPUT_WEIGHTS]
)

# The next step size is the last one times safety * error**exponent, within the two bounds.
_SAFETY_FACTOR = 0.87
_ERROR_EXPONENT = -0.2
_MIN_STEP_FACTOR = 0.1
_MAX_STEP_FACTOR = 8
# The smallest step size, as a fraction of the time since the start.
_MIN_RELATIVE_STEP = 1e-11
# The number of steps between checks for stiffness and failure.
_STEPS_PER_CHECK = 8
# The method is stable while the step size times the largest eigenvalue is below 3.3. Above this, it is near that bound.
_STABILITY_THRESHOLD = 2.5
# With more remaining steps than this, the threshold is multiplied by the factor.
_LONG_INTEGRATION_STEPS = 100_000
_LONG_INTEGRATION_FACTOR = 0.1
# Each check near the stability bound adds 1 to a score, and each other check halves it. A member is stiff if its score
# and its number of remaining steps exceed these values.
_STIFFNESS_SCORE_THRESHOLD = 1.6
_STIFF_REMAINING_STEPS = 600
# Dense output is evaluated when the stored steps take more elements than this. A step stores up to 5 state arrays.
_MAX_PENDING_ELEMENTS = 2**19
_ARRAYS_PER_PENDING_STEP = 5
# Finished members stay in the arrays while more than this fraction is running, or the arrays are smaller than this.
_MIN_RUNNING_FRACTION = 0.7
_MIN_COMPACTION_SIZE = 100


class DormandPrinceIntegrator:
    """The integration of some `members` of a batch over intervals that contain no event or breakpoint."""

    def __init__(self, batch: IntegrationBatch, members: Array, start_times: Array, end_times: Array) -> None:
        self._batch = batch
        self._duration = batch.system.duration
        self._rate_function = batch.rate_function.select_members(members)
        self._members = members
        self._times = start_times
        self._end_times = end_times
        self._states = batch.states[..., members]
        self._peaks = batch.peaks[..., members]
        self._step_sizes = batch.step_sizes[members]
        self._step_counts = batch.step_counts[members]
        self._stiffness_scores = np.zeros(members.size)
        self._checked_step_sizes = self._step_sizes.copy()
        # For each step whose dense output is pending: members, start times, end times, states and coefficients.
        self._pending_steps: list[tuple[Array, ...]] = []
        first_times = start_times + compute_time_margin(start_times, self._duration)
        self._allocate_buffers(
            self._rate_function.evaluate_into(first_times, self._states, np.empty(self._states.shape))
        )

    def _allocate_buffers(self, initial_rates: Array) -> None:
        """Create all buffers and views in advance, because NumPy's overhead dominates the cost of a step."""
        self._stage_rates = np.empty((_STAGE_COUNT, *initial_rates.shape))
        self._stage_rates[0] = initial_rates
        self._flat_stage_rates = self._stage_rates.reshape(_STAGE_COUNT, -1)
        self._trial_states = np.empty(initial_rates.shape)
        self._evaluate_rates = self._rate_function.build_evaluator(self._trial_states)
        self._stages = [
            (weights, self._flat_stage_rates[:stage], self._rate_function.split_states(self._stage_rates[stage]))
            for stage, weights in enumerate(_STAGE_WEIGHTS, 1)
        ]

    def run(self) -> None:
        """Advance every member to its end time, or until it fails or turns out to be stiff, and update the batch."""
        while self._members.size:
            peaks = np.maximum(self._peaks, abs(self._states))
            self._absolute_tolerances = self._batch.compute_absolute_tolerances(peaks)
            self._max_stage_times = self._end_times - compute_time_margin(self._end_times, self._duration)
            elapsed = self._times - self._batch.system.start_time
            self._min_step_sizes = compute_time_margin(self._times, self._duration) + _MIN_RELATIVE_STEP * elapsed
            for _ in range(_STEPS_PER_CHECK):
                is_running = self._times < self._end_times
                if not is_running.any():
                    break
                self._step_counts += is_running
                self._attempt_step()
            else:
                self._check_members()
            if len(self._pending_steps) * _ARRAYS_PER_PENDING_STEP * self._states.size > _MAX_PENDING_ELEMENTS:
                self._write_dense_output()
            np.maximum(self._peaks, abs(self._states), out=self._peaks)
            self._batch.record_decay(self._members, self._states, self._peaks)
            self._remove_finished_members()
        self._write_dense_output()

    def _attempt_step(self) -> None:
        """Take one trial step for all members, accept it where its error is tolerable, and adapt the step sizes."""
        times = self._times
        states = self._states
        trial_states = self._trial_states
        flat_trial_states = trial_states.ravel()
        remaining = self._end_times - times
        # The states must advance by exactly as much as the time does, which is rounded if it has a large offset.
        steps = np.minimum((times + self._step_sizes) - times, remaining)
        all_stage_times = np.minimum(times + _STAGE_TIMES * steps, self._max_stage_times)
        for stage_times, (weights, earlier_rates, rate_views) in zip(all_stage_times, self._stages, strict=False):
            np.dot(weights, earlier_rates, out=flat_trial_states)
            trial_states *= steps
            trial_states += states
            copy_into(rate_views, self._evaluate_rates(stage_times))

        tolerances = np.maximum(abs(states), abs(trial_states)) * self._batch.control.rtol + self._absolute_tolerances
        combined = np.dot(_COMBINED_WEIGHTS, self._flat_stage_rates).reshape(-1, *states.shape)
        scaled_errors = abs(combined[0]) / tolerances
        error_ratios = np.maximum.reduce(scaled_errors.reshape(-1, steps.size)) * steps
        if states.shape[1] > 1 and np.isnan(error_ratios).any():
            # A sensitivity that is not finite must not stop the integration of the states.
            state_errors = scaled_errors[:, 0].max(axis=0)
            error_ratios = np.maximum(state_errors, np.fmax.reduce(scaled_errors, axis=(0, 1))) * steps
        # The smallest step is accepted regardless of its error, so that a member can pass a jump in its rate.
        is_accepted = (error_ratios <= 1) | (np.minimum(steps, self._step_sizes) <= self._min_step_sizes)
        new_times = np.where(is_accepted, np.where(steps < remaining, times + steps, self._end_times), times)

        self._last_tolerances = tolerances
        self._last_stage_differences = combined[1]
        self._last_steps = steps
        observed_indices = self._batch.system.observed_indices
        self._pending_steps.append(
            (self._members, times, new_times, states.take(observed_indices, 0), combined[2:].take(observed_indices, 1))
        )
        factors = np.fmax(
            np.minimum(_SAFETY_FACTOR * error_ratios**_ERROR_EXPONENT, _MAX_STEP_FACTOR), _MIN_STEP_FACTOR
        )
        np.copyto(
            self._step_sizes, np.maximum(steps * factors, self._min_step_sizes), where=new_times < self._end_times
        )
        self._times = new_times
        self._states = np.where(is_accepted, trial_states, states)
        self._stage_rates[0] = np.where(is_accepted, self._stage_rates[-1], self._stage_rates[0])

    def _check_members(self) -> None:
        """Stop the members that are stiff, would take too many steps, or are no longer finite."""
        control = self._batch.control
        progress = (self._times - self._batch.system.start_time) / self._duration
        is_stiff = self._detect_stiffness(remaining_steps=(1 - progress) * self._duration / self._last_steps)
        status = np.where(is_stiff & control.allows_stiff_solver, IntegrationStatus.STIFF, IntegrationStatus.NONSTIFF)
        is_too_slow = (self._step_counts > control.min_steps_to_abandon) & (
            self._step_counts > progress * control.max_steps
        )
        status[is_too_slow & (status == IntegrationStatus.NONSTIFF)] = IntegrationStatus.TOO_MANY_STEPS
        is_finite = np.isfinite(self._states[:, 0].sum(axis=0) + self._stage_rates[0, :, 0].sum(axis=0))
        status[~is_finite] = IntegrationStatus.UNDEFINED
        should_stop = (status != IntegrationStatus.NONSTIFF) & (self._times < self._end_times)
        if should_stop.any():
            self._batch.status[self._members[should_stop]] = status[should_stop]
            self._times = np.where(should_stop, self._end_times, self._times)

    def _detect_stiffness(self, remaining_steps: Array) -> Array:
        """Update the stiffness scores, and return whether each member is stiff.

        The last two stages have the same time, so the ratio of the differences of their rates and of their states
        estimates the largest eigenvalue of the Jacobian (Hairer and Wanner, 1996).
        """
        tolerances = self._last_tolerances[:, 0]
        rate_differences = (abs(self._stage_rates[-1, :, 0] - self._stage_rates[-2, :, 0]) / tolerances).max(axis=0)
        state_differences = (abs(self._last_stage_differences[:, 0]) / tolerances).max(axis=0)
        # A step size that keeps growing or shrinking is limited by accuracy, as when a state starts from 0.
        is_steady = abs(np.log(self._last_steps / self._checked_step_sizes)) < 1
        self._checked_step_sizes = self._last_steps
        factors = np.where(remaining_steps > _LONG_INTEGRATION_STEPS, _LONG_INTEGRATION_FACTOR, 1)
        is_near_bound = is_steady & (rate_differences > factors * _STABILITY_THRESHOLD * state_differences)
        self._stiffness_scores = np.where(is_near_bound, self._stiffness_scores + 1, self._stiffness_scores / 2)
        return (self._stiffness_scores > _STIFFNESS_SCORE_THRESHOLD) & (remaining_steps > _STIFF_REMAINING_STEPS)

    def _remove_finished_members(self) -> None:
        """Write finished members to the batch and compact the arrays, once that is worth its cost."""
        is_running = self._times < self._end_times
        if is_running.any() and (is_running.mean() > _MIN_RUNNING_FRACTION or self._states.size < _MIN_COMPACTION_SIZE):
            return
        batch = self._batch
        members = self._members
        batch.peaks[..., members] = self._peaks
        batch.step_sizes[members] = self._step_sizes
        batch.step_counts[members] = self._step_counts
        # A stiff member keeps its initial states, because the stiff solver repeats this interval.
        has_finished = ~is_running & (batch.status[members] == IntegrationStatus.NONSTIFF)
        batch.states[..., members[has_finished]] = self._states[..., has_finished]
        running = np.flatnonzero(is_running)
        self._rate_function = self._rate_function.select_members(running)
        self._allocate_buffers(self._stage_rates[0].take(running, axis=-1))
        self._members = members[running]
        self._times = self._times[running]
        self._end_times = self._end_times[running]
        self._states = self._states.take(running, axis=-1)
        self._peaks = self._peaks.take(running, axis=-1)
        self._step_sizes = self._step_sizes[running]
        self._step_counts = self._step_counts[running]
        self._stiffness_scores = self._stiffness_scores[running]
        self._checked_step_sizes = self._checked_step_sizes[running]

    def _write_dense_output(self) -> None:
        """Interpolate the solution at each observation time that lies within a pending step."""
        if not self._pending_steps:
            return
        members, start_times, end_times, states, coefficients = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*self._pending_steps, strict=True)
        )
        self._pending_steps = []
        observation_times = self._batch.system.observation_times
        first_indices, stop_indices = np.searchsorted(observation_times, [start_times, end_times], side="right")
        observation_counts = stop_indices - first_indices
        # These two arrays list each pair of a step and an observation time within it.
        step_indices = np.repeat(np.arange(first_indices.size), observation_counts)
        time_indices = np.arange(step_indices.size) - (np.cumsum(observation_counts) - stop_indices)[step_indices]
        elapsed = observation_times[time_indices] - start_times[step_indices]
        fractions = elapsed / (end_times - start_times)[step_indices]
        linear, quadratic, cubic, quartic = coefficients.take(step_indices, axis=-1)
        mean_rates = linear + fractions * (quadratic + fractions * (cubic + fractions * quartic))
        values = states.take(step_indices, axis=-1) + elapsed * mean_rates
        self._batch.outputs[time_indices, :, :, members[step_indices]] = values.transpose(2, 0, 1)
