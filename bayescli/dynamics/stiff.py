"""Integration of stiff members by the BDF method of SciPy's VODE, as one system with a banded Jacobian.

SciPy's LSODA is not used, because it takes twenty times as many steps with a banded Jacobian.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.integrate import ode

from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.deadline import DeadlineExceeded
from bayescli.dynamics.batch import DECAYED_FRACTION, IntegrationBatch, IntegrationStatus
from bayescli.dynamics.equations import copy_into
from bayescli.dynamics.switches import compute_time_margin

# VODE has a larger global error than the explicit method and needs more steps, so both settings are multiplied.
_TOLERANCE_FACTOR = 0.3
_STEP_LIMIT_FACTOR = 3
# The smallest relative tolerance that is passed to VODE.
_MIN_RTOL = 1e-14
# The approximate number of equations in one call of VODE.
_MAX_SYSTEM_SIZE = 4000
# The states are left unchanged over an interval that is no longer than this multiple of its time margins.
_MIN_INTERVAL_MARGINS = 100
# A failed integration with a rate of at least this magnitude has diverged, and has not merely run out of steps.
_DIVERGENT_RATE = 1e100
# This many evaluations of the rates count as one step.
_EVALUATIONS_PER_STEP = 3


def advance_stiff_members(batch: IntegrationBatch, members: Array, start_times: Array, end_times: Array) -> None:
    """Integrate each of `members` over its interval, grouping those that have the same interval."""
    intervals, interval_indices = np.unique([start_times, end_times], axis=1, return_inverse=True)
    for interval_index, (start_time, end_time) in enumerate(intervals.T):
        group = members[interval_indices.ravel() == interval_index]
        for block in iter_blocks(group.size, batch.states[..., 0].size, _MAX_SYSTEM_SIZE):
            _advance_group(batch, group[block], start_time, end_time)


def _advance_group(batch: IntegrationBatch, members: Array, start_time: float, end_time: float) -> None:
    """Integrate `members` as one system. One failing member stops it, in which case the group is bisected."""
    observation_times = batch.system.observation_times
    time_indices = np.arange(*np.searchsorted(observation_times, [start_time, end_time], side="right"))
    trajectory, step_count = _integrate(
        batch, members, np.array([start_time, *observation_times[time_indices], end_time])
    )
    if trajectory is None:
        if members.size == 1:
            batch.status[members] = IntegrationStatus.TOO_MANY_STEPS if step_count else IntegrationStatus.UNDEFINED
        else:
            for half in np.array_split(members, 2):
                _advance_group(batch, half, start_time, end_time)
        return
    observed = trajectory[1:-1, :, :, batch.system.observed_indices]
    batch.outputs[time_indices[:, None], :, :, members] = observed.transpose(0, 1, 3, 2)
    batch.states[..., members] = trajectory[-1].T
    batch.step_counts[members] += step_count
    batch.peaks[..., members] = np.maximum(batch.peaks[..., members], abs(trajectory).max(axis=0).T)
    if (abs(trajectory[:, :, 0]) < DECAYED_FRACTION * batch.peaks[:, 0, members].T).any():
        for states in trajectory:
            batch.record_decay(members, states.T, batch.peaks[..., members])


@contextmanager
def _propagate_interrupts() -> Iterator[None]:
    """Re-raise a KeyboardInterrupt or DeadlineExceeded from a callback, which SciPy converts to another error."""
    try:
        yield
    except (ValueError, SystemError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, KeyboardInterrupt | DeadlineExceeded):
            cause = cause.__context__ if cause.__cause__ is None else cause.__cause__
        raise (error if cause is None else cause) from None


class _VodeCallbacks:
    """The rates and the Jacobian of `members`, for states that are flattened from (member, 1 + direction, element).

    Their time argument counts from `start_time`, and is clipped to `time_bounds` to stay clear of the breakpoints.
    """

    def __init__(
        self, batch: IntegrationBatch, members: Array, start_time: float, time_bounds: tuple[float, float]
    ) -> None:
        system = batch.system
        self._start_time = start_time
        self._min_time, self._max_time = time_bounds
        self._states, self.rates = np.empty((2, members.size, batch.states.shape[1], system.size))
        self.evaluation_count = 0
        rate_function = batch.rate_function.select_members(members)
        self._evaluate_rates = rate_function.build_evaluator(self._states.T)
        self._rate_views = rate_function.split_states(self.rates.T)
        # With fixed parameters and unit vectors as the sensitivities, the tangents of the rates are their Jacobian.
        zero_directions = np.zeros((system.size, 1, system.parameters.size))
        self._linearised_function = system.rate_function.bind(batch.points[members], zero_directions)
        self._unit_vectors = np.broadcast_to(np.eye(system.size)[..., None], (system.size, system.size, members.size))
        self._rows, self._columns = np.indices((system.size, system.size))

    def _get_time(self, elapsed: float) -> Array:
        return np.asarray(min(max(self._start_time + elapsed, self._min_time), self._max_time))

    def compute_rates(self, elapsed: float, flat_states: Array) -> Array:
        self.evaluation_count += 1
        self._states.ravel()[:] = flat_states
        copy_into(self._rate_views, self._evaluate_rates(self._get_time(elapsed)))
        return self.rates.ravel()

    def compute_banded_jacobian(self, elapsed: float, flat_states: Array) -> Array:
        """Return the block-diagonal Jacobian in band storage, with the Jacobian of the states for each sensitivity.

        Omitting the dependence of the sensitivities on the states only slows the convergence of Newton's method.
        """
        shape = self._states.shape
        size = shape[-1]
        probes = np.concatenate([flat_states.reshape(shape).T[:, :1], self._unit_vectors], axis=1)
        tangents = self._linearised_function.evaluate_into(self._get_time(elapsed), probes, np.empty(probes.shape))
        jacobians = np.nan_to_num(tangents[:, 1:], posinf=0, neginf=0)
        diagonals = np.zeros((2 * size - 1, *shape))
        diagonals[self._rows - self._columns + size - 1, :, :, self._columns] = jacobians[..., None]
        return diagonals.reshape(2 * size - 1, -1)


def _integrate(batch: IntegrationBatch, members: Array, times: Array) -> tuple[Array | None, int]:
    """Return the states at `times`, shaped (time, member, 1 + direction, element), and the step count.

    After a failure the states are None, and the count is 1 if the step limit was reached and 0 if they diverged.
    """
    initial_states = batch.states[..., members].T.copy()
    start_margin, end_margin = compute_time_margin(times[[0, -1]], batch.system.duration)
    if times[-1] - times[0] <= _MIN_INTERVAL_MARGINS * (start_margin + end_margin):
        return np.array([initial_states] * times.size), 0
    callbacks = _VodeCallbacks(batch, members, times[0], (times[0] + start_margin, times[-1] - end_margin))
    # VODE controls the root mean square of the scaled errors. This factor makes that a bound for each of them.
    tolerance_factor = _TOLERANCE_FACTOR / np.sqrt(initial_states.size)
    max_steps = _STEP_LIMIT_FACTOR * batch.control.max_steps
    solver = ode(callbacks.compute_rates, callbacks.compute_banded_jacobian).set_initial_value(initial_states.ravel())
    solver.set_integrator(
        "vode",
        method="bdf",
        lband=batch.system.size - 1,
        uband=batch.system.size - 1,
        rtol=max(tolerance_factor * batch.control.rtol, _MIN_RTOL),
        atol=tolerance_factor * batch.compute_absolute_tolerances(batch.peaks[..., members]).T.ravel(),
        nsteps=max_steps,
    )
    trajectory = [initial_states.ravel()]
    for elapsed in times[1:] - times[0]:
        with warnings.catch_warnings(action="ignore"), _propagate_interrupts():
            trajectory.append(solver.integrate(elapsed).copy() if elapsed > solver.t + start_margin else trajectory[-1])
        if not np.isfinite(trajectory[-1]).all():
            return None, 0
        if not solver.successful() or callbacks.evaluation_count > 2 * max_steps:
            return None, int(abs(callbacks.rates).max() < _DIVERGENT_RATE)
        # Each output time counts as one evaluation.
        callbacks.evaluation_count += 1
    return np.reshape(trajectory, (-1, *initial_states.shape)), callbacks.evaluation_count // _EVALUATIONS_PER_STEP
