"""The choice of the scans by which the search over the hyperparameters finds every local maximum."""

from collections.abc import Callable
from itertools import product

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.kernels import KernelCovariance
from bayescli.inference.closed_form.hyperparameter_model import HyperparameterModel
from bayescli.inference.hyperpriors import compute_length_range
from bayescli.solvers.optimize.profile_scan import EVALUATIONS_PER_PROFILED_AXIS, AxisScan

# Nanoseconds. Scans are fine if their solves take less than this in all, and are coarse otherwise. The second limit
# applies to expensive solves, whose search has made no wide scan that a fine one could share.
_MAX_FINE_SCAN_NS = 1e9
_MAX_EXPENSIVE_FINE_SCAN_NS = 1e8
# The spacing of a fine and of a coarse scan in the logarithm of a length, and the most positions that each has.
_FINE_LENGTH_STEP = 0.35
_COARSE_LENGTH_STEP = 0.9
_MAX_FINE_LENGTH_COUNT = 24
_MAX_COARSE_LENGTH_COUNT = 8
# A fine scan extends this far in the logarithm beyond each end of the range of a length's prior.
_FINE_LENGTH_MARGIN = 0.7
# The shifts of the logarithm of a scale from its first guess: on a fine line, a fine profile and a coarse line.
_LINE_SHIFTS = np.arange(-14.0, 15)
_PROFILE_SHIFTS = np.arange(-7.5, 8, 1.5)
_COARSE_SHIFTS = np.arange(-6.0, 7, 2)
# The scales are profiled only in up to this many dimensions, since the cost grows as their square.
_MAX_PROFILED_DIMENSION = 3
# The shifts of a coordinate among which those that give the scanned lengths are looked up.
_LOOKUP_SHIFTS = np.arange(-500, 501) / 25
# The distances from a fixed point, in the logarithm of one scale, at which the slope of the energy is estimated.
_SLOPE_SCAN_STEP = 1.5
_SLOPE_SCAN_COUNT = 4
# That scan ends where a term has fewer degrees of freedom than this, since its slope is then mostly random error.
_MIN_SCAN_DOFS = 10
# Its energies are rough integrals of the slope, so a fall to this fraction of their greatest rise suggests another.
_OTHER_MAXIMUM_ENERGY_FRACTION = 0.6


def may_have_other_maximum(
    estimate_misfits_and_dofs: Callable[[Array], tuple[Array, Array] | None], point: Array, has_common_factor: bool
) -> bool:
    """Return whether the marginal likelihood rises again along an axis from `point`, a fixed point in the log scales.

    The slope of the energy is the degrees of freedom minus the misfit, which needs no determinant. With
    `has_common_factor` all scales are in `point`, and are multiplied by their optimal factor at each position.
    """
    for index, sign in product(range(int(has_common_factor), point.size), (-1, 1)):
        step = sign * _SLOPE_SCAN_STEP * (np.arange(point.size) == index)
        rises = [0.0]
        for position in range(1, _SLOPE_SCAN_COUNT + 1):
            estimates = estimate_misfits_and_dofs(point + position * step)
            if estimates is None:
                break
            misfits, dofs = estimates
            variance_factor = misfits.sum() / dofs.sum() if has_common_factor else 1
            rises.append(float((dofs - misfits / variance_factor) @ step))
            energies = np.cumsum(rises) - np.array(rises) / 2
            if energies[-1] + min(rises[-1], 0) < _OTHER_MAXIMUM_ENERGY_FRACTION * energies.max():
                return True
            if dofs.min() < _MIN_SCAN_DOFS:
                break
    return False


def plan_scans(
    model: HyperparameterModel, compute_values: Callable[[Array], Array], start: Array, is_free: Array
) -> list[AxisScan]:
    """Return the scans over the coordinates `is_free` of `start`, which `compute_values` maps to hyperparameters.

    The scales that suit one length do not suit another, so a length is always profiled.
    """
    fine_scans = _list_scans(model, compute_values, start, is_free, is_fine=True)
    profile_solve_count = 1 + EVALUATIONS_PER_PROFILED_AXIS * (int(is_free.sum()) - 1)
    solve_count = sum(scan.positions.size * (profile_solve_count if scan.is_profile else 1) for scan in fine_scans)
    max_cost_ns = _MAX_FINE_SCAN_NS if model.is_cheap else _MAX_EXPENSIVE_FINE_SCAN_NS
    if solve_count * model.solve_cost.cost_ns < max_cost_ns and not model.is_stochastic:
        return fine_scans
    return _list_scans(model, compute_values, start, is_free, is_fine=False)


def _list_scans(
    model: HyperparameterModel, compute_values: Callable[[Array], Array], start: Array, is_free: Array, is_fine: bool
) -> list[AxisScan]:
    length_scans = []
    scale_scans = []
    is_scale_profiled = is_fine and 1 < is_free.sum() <= _MAX_PROFILED_DIMENSION and not model.is_length.any()
    scale_shifts = _LINE_SHIFTS if is_fine else _COARSE_SHIFTS
    if is_scale_profiled:
        scale_shifts = _PROFILE_SHIFTS
    for free_axis, axis in enumerate(np.flatnonzero(is_free).tolist()):
        shifts = _find_length_shifts(model, compute_values, start, axis, is_fine)
        if shifts.size > 1:
            length_scans.append(AxisScan(free_axis, start[axis] + shifts, is_profile=True))
        else:
            scale_scans.append(AxisScan(free_axis, start[axis] + scale_shifts, bool(is_scale_profiled)))
    return length_scans + scale_scans


def _find_length_shifts(
    model: HyperparameterModel, compute_values: Callable[[Array], Array], start: Array, axis: int, is_fine: bool
) -> Array:
    """Return the shifts of `axis` that span the range of the first length that depends on it, or none if none does."""
    if not model.is_length.any():
        return np.zeros(0)
    log_values = np.log(compute_values(start + np.outer(_LOOKUP_SHIFTS, np.arange(start.size) == axis)))
    for column in np.flatnonzero(model.is_length):
        is_valid = np.isfinite(log_values[:, column])
        log_lengths = log_values[is_valid, column]
        if not log_lengths.size or not np.ptp(log_lengths):
            continue
        term_index, _ = model.hyperparameters[column]
        kernel = model.system.terms[term_index].covariance
        assert isinstance(kernel, KernelCovariance)
        margin = _FINE_LENGTH_MARGIN if is_fine else 0
        lower, upper = np.log(compute_length_range(kernel)) + np.array([-margin, margin])
        step = _FINE_LENGTH_STEP if is_fine else _COARSE_LENGTH_STEP
        max_count = _MAX_FINE_LENGTH_COUNT if is_fine else _MAX_COARSE_LENGTH_COUNT
        targets = np.linspace(lower, upper, min(int((upper - lower) / step) + 2, max_count))
        return np.unique(_LOOKUP_SHIFTS[is_valid][abs(log_lengths - targets[:, None]).argmin(axis=1)])
    return np.zeros(0)
