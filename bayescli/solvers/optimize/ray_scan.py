"""A search for other basins along rays from a mode, for basins that are too small for random starts to hit."""

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.solvers.optimize.mode import Mode

_RAY_POINT_COUNT = 128
# The distances along a ray, in stds of the mode.
_DISTANCES = np.geomspace(1, 3000, _RAY_POINT_COUNT)
# The absolute values that one element is set to, which cover any unit.
_MAGNITUDES = np.geomspace(1e-15, 1e15, _RAY_POINT_COUNT)
_RANDOM_DIRECTION_COUNT = 48
_MAX_SCAN_COST_NS = 2e7
# In energy. A local minimum on a ray must be this much below the preceding point.
_MIN_DEPTH = 1e-6


def find_ray_starts(mode: Mode, count: int, rng: np.random.Generator) -> Array:
    """Return up to `count` starts: the lowest among the local minima on the rays and the mode's sign flips."""
    objective = mode.objective
    size = mode.point.size
    # Each direction is scanned both ways.
    max_direction_count = int(_MAX_SCAN_COST_NS / (2 * _RAY_POINT_COUNT * (objective.program.cost_ns + size)))
    single_flips = 1 - 2 * np.eye(min(size, 2 * _RAY_POINT_COUNT), size)
    starts = mode.point * np.vstack([-np.ones(size), single_flips])
    values = objective.evaluate(starts)
    if max_direction_count >= 2 * size:
        rays = _build_rays(mode, max_direction_count, rng)
        profiles = objective.evaluate(rays.reshape(-1, size)).reshape(rays.shape[:2])
        interior = profiles[:, 1:-1]
        is_minimum = (interior < profiles[:, :-2] - _MIN_DEPTH) & (interior <= profiles[:, 2:])
        starts = np.concatenate([starts, rays[:, 1:-1][is_minimum]])
        values = np.concatenate([values, interior[is_minimum]])
    lowest = np.argsort(values, kind="stable")[:count]
    return starts[lowest[np.isfinite(values[lowest])]]


def _build_rays(mode: Mode, max_direction_count: int, rng: np.random.Generator) -> Array:
    """Return points, shaped (ray, distance, element), along coordinate, principal and random directions."""
    size = mode.point.size
    factor = mode.covariance_factor
    unit_vectors = rng.standard_normal((_RANDOM_DIRECTION_COUNT if size > 1 else 0, size))
    unit_vectors /= np.sqrt(compute_squared_norms(unit_vectors))[:, None]
    directions = np.vstack([np.diag(mode.stds), factor, unit_vectors @ factor])[: max_direction_count - size]
    rays = [mode.point + np.concatenate([directions, -directions])[:, None] * _DISTANCES[:, None]]
    # A black box is not called with extreme values.
    if not mode.objective.numerical_error.black_boxes:
        is_replaced = np.eye(size, dtype=bool)[:, None]
        rays += [np.where(is_replaced, sign * _MAGNITUDES[:, None], mode.point) for sign in (1, -1)]
    return np.concatenate(rays)
