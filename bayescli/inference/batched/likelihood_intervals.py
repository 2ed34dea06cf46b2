"""The profile-likelihood intervals of a batch of ML estimates."""

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.inference.batched.base import BatchSolution
from bayescli.inference.batched.descent import BatchMinimiser, BatchModes
from bayescli.inference.batched.quantities import compute_noise_stds
from bayescli.inference.batched.uncertainty import EstimatedNoise, compute_critical_values
from bayescli.inference.corrections.profile_quantities import Profiles, QuantityProfiler, add_gaussian_noise
from bayescli.inference.corrections.profile_region import ConfidenceRegions
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.inference.task import Task
from bayescli.parallel.threads import map_in_threads
from bayescli.posterior.objective import Objective
from bayescli.problem import Quantity
from bayescli.result import NoteCode

# The number of limits, times the number of coordinates, in one block of problems.
_BLOCK_ELEMENT_COUNT = 2**16


def correct_likelihood_intervals(
    task: Task,
    objective: Objective,
    quantities: dict[str, Quantity],
    minimiser: BatchMinimiser,
    modes: BatchModes,
    noise: EstimatedNoise | None,
    solution: BatchSolution,
) -> None:
    """Replace each Wald interval in `solution` that fails its test. `quantities` are graphs of the objective's point.

    A problem whose profile fails, or finds a better maximum, is marked as unreliable.
    """
    critical_values = np.broadcast_to(compute_critical_values(task.estimator.level, noise), modes.energies.shape)
    regions = ConfidenceRegions(
        objective,
        modes.points,
        modes.energies,
        minimiser.estimate_variance_ratios(modes.points, modes.energies),
        critical_values,
        modes.padded_axes,
        ~modes.is_on_bound,
    )
    minima, minimum_counts = regions.select_minima(modes.other_points, modes.other_heights)
    row_size = 2 * objective.size * sum(quantity.node.size for quantity in quantities.values())
    blocks = []
    for minimum_count in np.unique(minimum_counts).tolist():
        group = np.flatnonzero(solution.is_reliable & (minimum_counts == minimum_count))
        blocks += [group[span] for span in iter_blocks(group.size, row_size, _BLOCK_ELEMENT_COUNT)]

    def compute_profiles(indices: Array) -> Profiles:
        count = int(minimum_counts[indices[0]])
        profiler = QuantityProfiler(regions.select(indices), quantities)
        return profiler.run(task.posterior.problem.unknowns, minima[indices, :count], count)

    for code in (NoteCode.INTERVAL_AT_BOUND, NoteCode.INTERVAL_UNBOUNDED):
        solution.notes[code] = np.zeros(len(modes.points), bool)
    noise_half_widths = {}
    for name, quantity in quantities.items():
        if quantity.noise:
            factors = critical_values * (noise.scales if noise else 1)
            noise_half_widths[name] = (factors * compute_noise_stds(quantity, objective.x, modes.points).T).T
    for indices, profiles in zip(blocks, map_in_threads(compute_profiles, blocks), strict=True):
        _store_profiles(task, profiles, noise_half_widths, indices, solution)


def _store_profiles(
    task: Task, profiles: Profiles, noise_half_widths: dict[str, Array], indices: Array, solution: BatchSolution
) -> None:
    """Write the `profiles` of the problems `indices` to `solution`, with their notes."""
    has_better_point = ~np.isnan(profiles.better_points).all(axis=1)
    solution.is_reliable[indices] = profiles.has_converged & ~profiles.has_no_finite_maximum & ~has_better_point
    unknowns = task.posterior.problem.unknowns
    for name, profile in profiles.quantities.items():
        marginal = solution.estimate.marginals[name]
        assert marginal.lower is not None
        assert marginal.upper is not None
        lower = profile.lower
        upper = profile.upper
        if name in noise_half_widths:
            lower, upper = add_gaussian_noise(marginal.value[indices], lower, upper, noise_half_widths[name][indices])
        is_replaced = ~profile.passes_wald_test | task.estimator.requires_profile
        marginal.lower[indices[is_replaced]] = lower[is_replaced]
        marginal.upper[indices[is_replaced]] = upper[is_replaced]
        solution.interval_methods[indices[is_replaced]] = IntervalMethod.PROFILE
        solution.notes[NoteCode.INTERVAL_UNBOUNDED][indices] |= profile.is_unbounded
        if name in unknowns:
            solution.notes[NoteCode.INTERVAL_AT_BOUND][indices] |= profile.find_truncated(unknowns[name])
