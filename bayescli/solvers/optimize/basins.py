"""Clustering of points by the basin of attraction that they lie in, and the pruning of basins by their mass."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.posterior.objective import Objective
from bayescli.solvers.optimize.levenberg_marquardt import find_active_bounds

# A mode whose energy is this much above the best has 1e-13 of its density.
NEGLIGIBLE_ENERGY_DIFFERENCE = 30.0
# A mode whose log mass is this much below the greatest has 1e-6 of that mass.
NEGLIGIBLE_LOG_MASS = 14.0
# Two energies are distinguished only if they differ by this multiple of the objective's numerical error.
ERROR_MARGIN = 6
# The number of basins that are examined further, unless more have appreciable mass.
DEFAULT_BASIN_COUNT = 32
# The fractions of the segment between two points at which a barrier is sought. They are irrational, so that they do
# not all fall on the minima of a periodic energy.
_SEGMENT_FRACTIONS = np.sqrt([0.029, 0.167, 0.533])[:, None, None]
# In energy. A barrier must be higher than the first, and two points of one basin tie within the second.
_MIN_BARRIER_HEIGHT = 1e-3
_TIE_TOLERANCE = 1e-9
# The log of the largest factor by which one mode may be wider than another, on average over the elements.
_MAX_LOG_WIDTH_RATIO = 20
# A point has a Laplace approximation if the eigenvalues of its Hessian, scaled to a unit diagonal, exceed the first,
# and if a Newton step is predicted to lower its energy by less than the second.
_MIN_CURVATURE = 1e-9
_MAX_REMAINING_DECREASE = 0.5


def select_distinct_basins(objective: Objective, points: Array, max_count: int = DEFAULT_BASIN_COUNT) -> Array:
    """Return the best of `points` in each basin of appreciable height or mass, in order of each basin's first point.

    `points` is shaped (count, size). Two points are in one basin if the segment between them crosses no barrier.
    Beyond `DEFAULT_BASIN_COUNT`, only basins of appreciable mass are returned, up to `max_count` in all.
    """
    if len(points) == 1:
        return points
    values = objective.evaluate(points)
    # At a singularity, rounding error can make the objective infinite at the end of every descent.
    if np.isinf(values).all():
        return points[:1]
    heights = values - values.min()
    remaining = np.argsort(values, kind="stable")
    remaining = remaining[heights[remaining] <= NEGLIGIBLE_ENERGY_DIFFERENCE + _MAX_LOG_WIDTH_RATIO * objective.size]
    mass_deficits = np.full(len(points), np.inf)
    is_low = heights[remaining] <= NEGLIGIBLE_ENERGY_DIFFERENCE
    if not is_low.all():
        mass_deficits[remaining] = compute_mass_deficits(objective, points[remaining])
        remaining = remaining[is_low | (mass_deficits[remaining] < NEGLIGIBLE_LOG_MASS)]
    representatives = _cluster_points(objective, points, values, remaining)
    if is_low.all() and len(representatives) > DEFAULT_BASIN_COUNT:
        indices = list(representatives.values())
        mass_deficits[indices] = compute_mass_deficits(objective, points[indices])

    def compute_priority(first: int) -> tuple[bool, int, bool, float]:
        """Prefer high or heavy basins, and among near ties that of the first point and then those near the origin."""
        index = representatives[first]
        deficit = round(min(heights[index], mass_deficits[index]))
        return round(heights[index]) > 0, deficit, first > 0, abs(points[index]).max()

    by_priority = sorted(representatives, key=compute_priority)
    heavy = [
        first
        for first in by_priority[DEFAULT_BASIN_COUNT:]
        if mass_deficits[representatives[first]] < NEGLIGIBLE_LOG_MASS
    ]
    selected = (by_priority[:DEFAULT_BASIN_COUNT] + heavy)[: max(max_count, DEFAULT_BASIN_COUNT)]
    return points[[representatives[first] for first in sorted(selected)]]


def compute_mass_deficits(objective: Objective, points: Array, tolerance: float = _MAX_REMAINING_DECREASE) -> Array:
    """Return the log of the greatest mass over the mass of the basin of each point, by the Laplace approximation.

    It is inf for a point whose energy is not within `tolerance` of a regular minimum, and for all points if the
    lowest is not.
    """
    values, gradients = objective.evaluate_with_gradients(points)
    is_active = find_active_bounds(objective, points, gradients)
    hessians = objective.compute_hessians(points, exact=not objective.uses_black_box)
    # At an active bound the density is exponential, or half of a Gaussian. This curvature gives the same integral.
    bound_curvatures = np.where(is_active, 2 * np.pi * gradients**2 + 4 * np.fmax(hessians.diagonal(0, 1, 2), 0), 0)
    hessians = np.where(is_active[:, None] | is_active[..., None], 0, hessians)
    hessians += bound_curvatures[..., None] * np.eye(objective.size)
    scales = np.sqrt(hessians.diagonal(0, 1, 2))
    scaled_hessians = hessians / scales[:, None] / scales[..., None]
    is_finite = np.isfinite(scaled_hessians).all(axis=(1, 2))
    curvatures, eigenvectors = np.linalg.eigh(np.where(is_finite[:, None, None], scaled_hessians, 0))
    projections = np.vecmat(np.where(is_active, 0, gradients / scales), eigenvectors)
    decreases = (projections**2 / curvatures).sum(axis=1) / 2
    log_masses = -values - np.log(scales).sum(axis=1) - np.log(curvatures).sum(axis=1) / 2
    is_regular = (curvatures[:, 0] > _MIN_CURVATURE) & (decreases < tolerance) & np.isfinite(log_masses)
    if not is_regular[values.argmin()]:
        return np.full(len(points), np.inf)
    return np.where(is_regular, log_masses[is_regular].max() - log_masses, np.inf)


def _cluster_points(objective: Objective, points: Array, values: Array, indices: Array) -> dict[int, int]:
    """Map the smallest of `indices` in each basin to the one that represents it. They are sorted by `values`."""
    margin = ERROR_MARGIN * objective.estimate_error(points[indices[0]])
    representatives = {}
    remaining = indices
    while remaining.size:
        best = remaining[0]
        others = remaining[1:]
        heights = _compute_segment_maxima(objective, points[best], points[others])
        is_separated = heights > values[others] + _MIN_BARRIER_HEIGHT + margin
        first = min([best, *others[~is_separated]])
        representatives[first] = first if values[first] <= values[best] + _TIE_TOLERANCE + margin else best
        remaining = others[is_separated]
    return representatives


def _compute_segment_maxima(objective: Objective, origin: Array, ends: Array) -> Array:
    """Return the highest sampled energy on the segment from `origin` to each row of `ends`."""
    if not len(ends):
        return np.zeros(0)
    samples = np.clip(origin + _SEGMENT_FRACTIONS * (ends - origin), objective.lower, objective.upper)
    return objective.evaluate(samples.reshape(-1, objective.size)).reshape(len(_SEGMENT_FRACTIONS), -1).max(axis=0)
