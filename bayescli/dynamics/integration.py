"""Integration of a batch from the start time to the last observation, stopping at every event and breakpoint."""

from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.dynamics.batch import DECAYED_FRACTION, IntegrationBatch, IntegrationStatus, StepControl
from bayescli.dynamics.equations import BoundStateFunction, OdeSystem, copy_into
from bayescli.dynamics.explicit import DormandPrinceIntegrator
from bayescli.dynamics.switches import BreakpointFinder

# The step limit of a member when neither the spec nor an earlier solution gives one.
DEFAULT_MAX_STEPS = 100_000
# The first trial step is the duration divided by this.
_INITIAL_STEP_DIVISOR = 100
# A second pass keeps the relative tolerance of each state down to this fraction of its peak.
_EXTENDED_DYNAMIC_RANGE = 1e-60
# By default, a second pass may take this multiple of the steps of the first, plus the margin.
_SECOND_PASS_STEP_RATIO = 30
_SECOND_PASS_STEP_MARGIN = 3000


def integrate_batch(
    system: OdeSystem, breakpoint_finder: BreakpointFinder, control: StepControl, points: Array, scales: Array | None
) -> IntegrationBatch:
    """Integrate `system` for each row of `points`.

    With `scales`, which is shaped like `points`, the result includes the sensitivity to each parameter times its scale.

    Keeping the relative accuracy of every decaying state would take many steps, and unboundedly many for a state that
    is only rounding error. A second pass therefore attempts it only for the members in which a decayed state is
    observed or grows again, or in which one state is far smaller than another.
    """
    batch = _integrate_once(system, breakpoint_finder, control, points, scales)
    members = _find_inaccurate_members(batch)
    if not members.size or control.atol is not None:
        return batch
    max_steps = control.max_steps
    if max_steps == DEFAULT_MAX_STEPS:
        max_steps = min(max_steps, _SECOND_PASS_STEP_RATIO * int(batch.step_counts.max()) + _SECOND_PASS_STEP_MARGIN)
    control = replace(
        control, dynamic_range=_EXTENDED_DYNAMIC_RANGE, max_steps=max_steps, min_steps_to_abandon=max_steps // 2
    )
    member_scales = None if scales is None else scales[members]
    second_pass = _integrate_once(system, breakpoint_finder, control, points[members], member_scales)
    has_succeeded = second_pass.status < IntegrationStatus.UNDEFINED
    batch.outputs[..., members[has_succeeded]] = second_pass.outputs[..., has_succeeded]
    batch.step_counts[members[has_succeeded]] = second_pass.step_counts[has_succeeded]
    return batch


def _find_inaccurate_members(batch: IntegrationBatch) -> Array:
    """Return the indices of the successful members for which the default absolute tolerance may be too large."""
    observed_indices = batch.system.observed_indices
    values = batch.outputs[:, :, 0]
    is_decayed = abs(values) < DECAYED_FRACTION * batch.peaks[observed_indices, 0]
    is_decayed &= batch.min_peak_fractions[observed_indices] < DECAYED_FRACTION
    has_decayed_output = (is_decayed & (values != 0)).any(axis=(0, 1))
    is_inaccurate = batch.has_regrown | batch.find_badly_scaled_members() | has_decayed_output
    return np.flatnonzero(is_inaccurate & (batch.status < IntegrationStatus.UNDEFINED))


def _integrate_once(
    system: OdeSystem, breakpoint_finder: BreakpointFinder, control: StepControl, points: Array, scales: Array | None
) -> IntegrationBatch:
    member_count = len(points)
    directions = None if scales is None else np.eye(points.shape[1])[:, None] * scales
    batch = _initialise_batch(system, control, points, directions)
    breakpoints, has_too_many = breakpoint_finder.find_breakpoints(points, control.max_steps)
    batch.status[has_too_many] = IntegrationStatus.TOO_MANY_STEPS

    # Each impulse is one time of one event: its increments, and its index among the times of that event.
    impulses: list[tuple[BoundStateFunction, int]] = []
    for event in system.events:
        increments = event.increments.bind(points, directions)
        impulses += [(increments, time_index) for time_index in range(event.times.size)]
    # The first columns of `stop_times` correspond to `impulses`. It has one row, or one for each member.
    blocks = [*(event.evaluate_times(points) for event in system.events), np.array([[system.end_time]]), breakpoints]
    row_count = max(map(len, blocks))
    stop_times = np.hstack([np.broadcast_to(block, (row_count, block.shape[1])) for block in blocks])
    batch.status[np.broadcast_to(np.isnan(stop_times).any(axis=1), member_count)] = IntegrationStatus.UNDEFINED
    stop_times = np.nan_to_num(stop_times).clip(system.start_time, system.end_time)

    times = np.full(member_count, system.start_time)
    for columns in np.argsort(stop_times, axis=1, kind="stable").T:
        next_times = np.broadcast_to(stop_times[np.arange(row_count), columns], member_count)
        _advance(batch, times, next_times)
        times = next_times
        for column in np.unique(columns[columns < len(impulses)]):
            members = np.flatnonzero(np.broadcast_to(columns == column, member_count))
            increments, time_index = impulses[column]
            _apply_impulse(batch, members, increments.select_members(members), time_index, times[members])
    # The outputs from before a failure may be wrong too.
    batch.outputs[..., batch.status >= IntegrationStatus.UNDEFINED] = np.nan
    return batch


def _initialise_batch(
    system: OdeSystem, control: StepControl, points: Array, directions: Array | None
) -> IntegrationBatch:
    member_count = len(points)
    zeros = np.zeros((system.size, 1 if directions is None else 1 + len(directions), member_count))
    initial_function = system.initial_function.bind(points, directions)
    states = initial_function.evaluate_into(np.asarray(system.start_time), zeros, zeros.copy())
    observed_states = states[system.observed_indices]
    outputs = np.full((system.observation_times.size, *observed_states.shape), np.nan)
    outputs[system.observation_times == system.start_time] = observed_states
    return IntegrationBatch(
        system=system,
        control=control,
        points=points,
        rate_function=system.rate_function.bind(points, directions),
        states=states,
        peaks=abs(states),
        step_sizes=np.full(member_count, system.duration / _INITIAL_STEP_DIVISOR),
        step_counts=np.zeros(member_count, int),
        status=np.full(member_count, IntegrationStatus.NONSTIFF),
        outputs=outputs,
        min_peak_fractions=np.ones((system.size, member_count)),
        has_regrown=np.zeros(member_count, bool),
    )


def _apply_impulse(
    batch: IntegrationBatch, members: Array, increments: BoundStateFunction, time_index: int, times: Array
) -> None:
    states = batch.states[..., members]
    amounts = increments.build_evaluator(states)(times)
    jumps = np.empty(states.shape)
    copy_into(increments.split_states(jumps), [amount[..., time_index] for amount in amounts])
    batch.states[..., members] += jumps
    # Growth by an impulse does not amplify earlier errors.
    batch.min_peak_fractions[:, members] = np.where(jumps[:, 0] != 0, 1, batch.min_peak_fractions[:, members])


def _advance(batch: IntegrationBatch, start_times: Array, end_times: Array) -> None:
    """Integrate each member over its interval. The stiff solver repeats it for members that turn out to be stiff."""
    is_nonempty = end_times > start_times
    members = np.flatnonzero((batch.status == IntegrationStatus.NONSTIFF) & is_nonempty)
    if members.size:
        DormandPrinceIntegrator(batch, members, start_times[members], end_times[members]).run()
    members = np.flatnonzero((batch.status == IntegrationStatus.STIFF) & is_nonempty)
    if members.size:
        from bayescli.dynamics.stiff import advance_stiff_members

        advance_stiff_members(batch, members, start_times[members], end_times[members])
