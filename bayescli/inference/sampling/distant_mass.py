"""The proposals that take chains to appreciable mass far from the heaviest mode, such as a low and wide plateau.

They are added after warm-up, so that they neither distort the adaptation nor are lost in a refit.
"""

import math
from dataclasses import replace

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.diagnostics.importance import MAX_MISSED_VARIANCE_FRACTION
from bayescli.inference.sampling.parameterisation import SamplingTarget
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.kernel import KernelCycle, TransitionKernel
from bayescli.solvers.mcmc.metropolis_hastings import IndependenceKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.ridge_jumps import Ridge, RidgeJumps
from bayescli.solvers.mcmc.scale_matrices import ScaleMatrix, factorise_gram, to_diagonal_scale
from bayescli.solvers.mcmc.warmup import WarmupState
from bayescli.solvers.optimize.ridges import MAX_STEP_COUNT, follow_ridges

# The other elements are optimised along the ridges for up to this many elements, within this cost. Straight lines are
# followed otherwise, if the first point of each is within that cost.
MAX_OPTIMISED_SIZE = 30
SEARCH_BUDGET_NS = 1e9
# A ridge gets jumps if it holds this fraction of the mass, or `MAX_MISSED_VARIANCE_FRACTION` of a variance. It ends at
# the last point that has the second fraction of either limit.
MIN_RIDGE_MASS = 0.005
MIN_POINT_FRACTION = 0.05
# A tail has no variance, so that no number of draws covers it, if its mass decreases over this many last points to
# below the second constant, and the last still has this fraction of the largest contribution to the variance.
HEAVY_TAIL_POINT_COUNT = 4
MAX_HEAVY_TAIL_MASS = 1e-5
MIN_HEAVY_TAIL_FRACTION = 0.5
# That point is also at least this many stds away.
MIN_HEAVY_TAIL_DISTANCE = 1e4
# A point belongs to another listed mode if its squared Mahalanobis distance is below this plus the size.
MAX_MODE_SQUARED_DISTANCE = 25
# The knots of a ridge near the mode, in stds, and the proposal probabilities of the segments that begin at them. The
# distant segments share the remainder equally.
NEAR_KNOTS = np.array([-4, -2, 2, 4])
NEAR_PROBABILITIES = np.array([0.04, 0.44, 0.06, 0.06])
# The last segment is continued by the first of these multiples at which the energy has risen by the second constant.
EXTENSION_FACTORS = np.array([0.25, 0.5, 1, 2])
MAX_EXTENSION_ENERGY = 2
# In an independence proposal, a distant component has this multiple of its mass, up to a total of the second constant.
# More would not add visits, and a model can be slow there, as a stiff ODE is. Each component adds to a step's cost.
MASS_INFLATION = 4
MAX_DISTANT_WEIGHT = 0.3
MAX_DISTANT_COMPONENT_COUNT = 24


def find_distant_ridges(target: SamplingTarget, mixture: Mixture) -> list[Ridge]:
    """Return the ridges from the heaviest mode of `mixture` that matter for the mass or for a variance."""
    objective = target.objective
    size = objective.size
    line_cost_ns = 2 * size * (objective.program.cost_ns + size**2 / 4)
    # The tails of a log-concave density decay at least exponentially, so the draws cover them.
    is_log_concave = target.bounded_objective.is_smooth_convex or target.bounded_objective.is_proximable
    if is_log_concave or (line_cost_ns > SEARCH_BUDGET_NS and size > MAX_OPTIMISED_SIZE):
        return []
    heaviest = mixture.weights.argmax()
    mode = mixture.means[heaviest]
    root = mixture.scale_matrices[heaviest].matvec(np.eye(size))
    may_minimise = size <= MAX_OPTIMISED_SIZE and MAX_STEP_COUNT * (size + 1) * line_cost_ns < SEARCH_BUDGET_NS
    found = follow_ridges(objective, mode[None], root[None], may_minimise)
    if not found.masses.size:
        return []
    # The weights of `mixture` are the square roots of the masses.
    mode_masses = mixture.weights**2 / (mixture.weights**2).sum()
    masses = found.masses * mode_masses[heaviest]
    for index in np.flatnonzero(np.arange(mixture.component_count) != heaviest):
        squared_distances = compute_squared_norms(
            mixture.scale_matrices[index].solve(found.points - mixture.means[index])
        )
        masses[squared_distances < MAX_MODE_SQUARED_DISTANCE + size] = 0
    squared_scores = _compute_squared_scores(target, mixture, mode_masses, found.points)
    sides = np.sign(found.points - mode)[np.arange(masses.size), found.coordinates]
    ridges = []
    for index, side in sorted({*zip(found.coordinates.tolist(), sides.tolist(), strict=True)}):
        rows = np.flatnonzero((found.coordinates == index) & (sides == side))
        tangent = side * root[:, index] @ root / np.linalg.norm(root[:, index])
        distances = (found.points[rows, index] - mode[index]) / tangent[index]
        rows = rows[: _count_significant_points(masses[rows], squared_scores[rows], distances)]
        if rows.size:
            points = _extend_ridge(objective, np.vstack([mode + NEAR_KNOTS[:, None] * tangent, found.points[rows]]))
            segment_scores = _compute_squared_scores(target, mixture, mode_masses, (points[1:] + points[:-1]) / 2)
            ridges.append(_build_ridge(index, points, masses[rows], segment_scores))
    return ridges


def add_ridge_jumps(warmup: WarmupState, target: SamplingTarget, mixture: Mixture, thin: int) -> TransitionKernel:
    """Return the kernel of `warmup`, with proposals for any distant mass. `mixture` has a component at each mode."""
    kernel = warmup.kernel
    ridges = find_distant_ridges(target, mixture)
    if not ridges:
        return kernel
    cycle_length = 1
    if isinstance(kernel, KernelCycle):
        cycle_length = sum(kernel.step_counts)
        mode_scale = mixture.select_heaviest().scale_matrices[0]
        kernels = [
            replace(part, proposal=_add_distant_components(part.proposal, ridges, mode_scale))
            if isinstance(part, IndependenceKernel)
            else part
            for part in kernel.kernels
        ]
        kernel = KernelCycle(kernels, kernel.step_counts)
    jumps = RidgeJumps(target.objective, kernel, ridges, cycle_length, thin)
    # The jumps cost no more than the steps between them.
    chain_count = warmup.chains.state.chain_count
    cycle_cost_ns = cycle_length * kernel.estimate_step_cost(chain_count)
    return replace(jumps, period=cycle_length * math.ceil(jumps.estimate_sweep_cost(chain_count) / cycle_cost_ns))


def _compute_squared_scores(target: SamplingTarget, mixture: Mixture, mode_masses: Array, points: Array) -> Array:
    """Return the largest squared distance of any element of each of `points` from the mean of the modes, in stds.

    Distances are measured with the bounds in place, as the results are reported.
    """
    stds = np.array([to_diagonal_scale(scale_matrix).stds for scale_matrix in mixture.scale_matrices])
    means = target.to_bounded(mixture.means)
    bounded_stds = (target.to_bounded(mixture.means + stds) - target.to_bounded(mixture.means - stds)) / 2
    mean = mode_masses @ means
    variances = mode_masses @ (bounded_stds**2 + (means - mean) ** 2)
    posterior = target.task.posterior
    coordinates = posterior.scale_coordinates if target.collapsed else posterior.coordinates
    is_reported = ~coordinates.get_mask(posterior.problem.promoted_names)
    squared_scores = (target.to_bounded(points) - mean) ** 2 / variances
    return squared_scores.max(axis=1, where=is_reported & np.isfinite(squared_scores), initial=1)


def _count_significant_points(masses: Array, squared_scores: Array, distances: Array) -> int:
    """Return how many of the consecutive points of one ridge need proposals. `distances` are in stds."""
    variances = masses * squared_scores
    is_far = max(distances[-1], squared_scores[-1] ** 0.5) > MIN_HEAVY_TAIL_DISTANCE
    is_decaying = masses[-1] < MAX_HEAVY_TAIL_MASS and (np.diff(masses[-HEAVY_TAIL_POINT_COUNT:]) < 0).all()
    if is_far and is_decaying and variances[-1] > MIN_HEAVY_TAIL_FRACTION * variances.max():
        return 0
    influences = np.maximum(masses / MIN_RIDGE_MASS, variances / MAX_MISSED_VARIANCE_FRACTION)
    if not influences.sum() > 1:
        return 0
    return int(np.flatnonzero(influences >= min(MIN_POINT_FRACTION, influences.max()))[-1]) + 1


def _extend_ridge(objective: Objective, points: Array) -> Array:
    """Return `points` with one more, which continues the last segment while the density remains comparable."""
    ends = points[-1] + EXTENSION_FACTORS[:, None] * (points[-1] - points[-2])
    max_energy = objective.evaluate(points[-1:])[0] + MAX_EXTENSION_ENERGY
    comparable_count = np.count_nonzero(objective.evaluate(ends[:-1], max_energy) < max_energy)
    return np.vstack([points, ends[comparable_count]])


def _build_ridge(index: int, points: Array, point_masses: Array, squared_scores: Array) -> Ridge:
    """Return the ridge through `points`: those at `NEAR_KNOTS`, one for each of `point_masses`, and its end."""
    distant_count = point_masses.size
    near_zeros = np.zeros(NEAR_KNOTS.size)
    distant_probabilities = np.full(distant_count, (1 - NEAR_PROBABILITIES.sum()) / distant_count)
    arrays = (
        points,
        np.append(NEAR_PROBABILITIES, distant_probabilities),
        np.append(near_zeros, squared_scores[-distant_count:]),
        np.append(near_zeros, (point_masses + np.append(point_masses[1:], 0)) / 2),
    )
    order = 1 if points[-1, index] > points[0, index] else -1
    return Ridge(index, *(array[::order].copy() for array in arrays))


def _add_distant_components(proposal: Mixture, ridges: list[Ridge], mode_scale: ScaleMatrix) -> Mixture:
    """Return `proposal` with a component for each distant segment: the mode's Gaussian, stretched along it."""
    segments = [ridge.points[start : start + 2] for ridge in ridges for start in np.flatnonzero(ridge.masses).tolist()]
    if len(segments) > MAX_DISTANT_COMPONENT_COUNT or not isinstance(mode_scale, LowerTriangular):
        return proposal
    masses = np.concatenate([ridge.masses[ridge.masses > 0] for ridge in ridges])
    scale_matrices = [factorise_gram(np.vstack([mode_scale.matrix.T, (end - start) / 2])) for start, end in segments]
    return replace(
        proposal,
        weights=np.append(proposal.weights, np.minimum(MASS_INFLATION * masses, MAX_DISTANT_WEIGHT / masses.size)),
        means=np.vstack([proposal.means, np.mean(segments, axis=1)]),
        scale_matrices=[*proposal.scale_matrices, *scale_matrices],
    )
