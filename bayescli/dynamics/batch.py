"""The state of a batch of ODE solutions during integration. Each parameter vector is one member of the batch."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from bayescli.core.arrays import Array
from bayescli.dynamics.equations import BoundStateFunction, OdeSystem

# Below this fraction of its peak, a state has lost too many digits to the default absolute tolerance.
DECAYED_FRACTION = 1e-7
# A decayed state whose magnitude returns to this fraction of its peak has amplified those errors.
_REGROWN_FRACTION = 1e-5
# This ratio times `StepControl.dynamic_range` is the scale of a state at 0, relative to the largest state.
_ZERO_STATE_RATIO = 1e-8
# The absolute tolerance is at least this, so that it never underflows to 0.
_MIN_ATOL = 1e-200
# The additional absolute tolerance of a sensitivity is rtol times these weights of its peak and of its state's peak.
_SENSITIVITY_PEAK_WEIGHT = 10
_STATE_PEAK_WEIGHT = 0.1
# The inverse of the default `StepControl.dynamic_range`. That tolerance shrinks in proportion to a smaller one.
_INVERSE_DEFAULT_DYNAMIC_RANGE = 1e4


class IntegrationStatus(IntEnum):
    """The status of one member. The values from `UNDEFINED` upwards are failures."""

    NONSTIFF = 0
    STIFF = 1
    UNDEFINED = 2
    TOO_MANY_STEPS = 3


@dataclass
class StepControl:
    """The tolerances and step limits of an integration."""

    rtol: float
    # None makes the absolute tolerance follow the peak magnitude of each state.
    atol: float | None
    max_steps: int
    # After this many steps, a member is abandoned if it would exceed `max_steps` at its average step size.
    min_steps_to_abandon: int
    # `rtol` holds for a state down to this fraction of its peak magnitude.
    dynamic_range: float = 1e-4
    allows_stiff_solver: bool = True


@dataclass
class IntegrationBatch:
    """The progress of all members. Except for `points`, each array has the members on its last axis."""

    system: OdeSystem
    control: StepControl
    # The parameters, shaped (member, parameter).
    points: Array
    rate_function: BoundStateFunction
    # The states and their sensitivities, shaped (element, 1 + direction, member).
    states: Array
    # The largest magnitude so far of each entry of `states`.
    peaks: Array
    # The size of the next explicit step.
    step_sizes: Array
    step_counts: Array
    status: Array
    # The solution at the observation times, shaped (time, observed element, 1 + direction, member).
    outputs: Array
    # The smallest magnitude so far of each state as a fraction of its peak, shaped (element, member).
    min_peak_fractions: Array
    # Whether some state has decayed and then grown again.
    has_regrown: Array

    def record_decay(self, members: Array, states: Array, peaks: Array) -> None:
        """Update `min_peak_fractions` and `has_regrown` for `members`, from their current `states` and `peaks`."""
        fractions = abs(states[:, 0]) / peaks[:, 0]
        min_fractions = self.min_peak_fractions[:, members]
        self.has_regrown[members] |= ((min_fractions < DECAYED_FRACTION) & (fractions > _REGROWN_FRACTION)).any(axis=0)
        self.min_peak_fractions[:, members] = np.fmin(min_fractions, fractions)

    def find_badly_scaled_members(self) -> Array:
        """Return whether each member has a state whose tolerance was set by a far larger one, as in other units."""
        peaks = self.peaks[:, 0]
        return ((peaks > 0) & (peaks < _ZERO_STATE_RATIO * self.control.dynamic_range * peaks.max(axis=0))).any(axis=0)

    def compute_absolute_tolerances(self, peaks: Array) -> Array:
        """Return the absolute tolerance for each entry of `peaks`. The default does not depend on the units."""
        control = self.control
        if control.atol is not None:
            return np.full(peaks.shape, max(control.atol, _MIN_ATOL))
        state_peaks = peaks[:, :1]
        # A state that has not yet risen from 0 takes its scale from the others.
        min_scales = _ZERO_STATE_RATIO * control.dynamic_range * state_peaks.max(axis=0)
        tolerances = (
            control.rtol * (control.dynamic_range * peaks + min_scales * (state_peaks < min_scales)) + _MIN_ATOL
        )
        # A sensitivity needs fewer digits than its state, and passes through 0 more often.
        sensitivity_scales = _SENSITIVITY_PEAK_WEIGHT * peaks[:, 1:] + _STATE_PEAK_WEIGHT * state_peaks
        tolerances[:, 1:] += control.rtol * _INVERSE_DEFAULT_DYNAMIC_RANGE * control.dynamic_range * sensitivity_scales
        return tolerances
