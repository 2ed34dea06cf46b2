"""The sampler `billiards`: reflective Hamiltonian Monte Carlo with a dense metric (Afshar and Domke, 2015).

Moving in the log of the distance to a bound would bend the narrow valleys of a correlated field. Exact reflections
leave them straight.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import override

import numpy as np

from bayescli.checkpoint.serialisation import serialisable
from bayescli.core.arrays import Array
from bayescli.linalg.triangular import LowerTriangular
from bayescli.solvers.mcmc.driver import ChainDriver
from bayescli.solvers.mcmc.hamiltonian_warmup import warm_up_hamiltonian
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS
from bayescli.solvers.mcmc.leapfrog_hmc import LeapfrogHMC
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState

# One step has fewer reflections than this multiple of the number of elements.
MAX_REFLECTIONS_PER_ELEMENT = 10


@serialisable("reflective_hmc")
@dataclass
class ReflectiveHMC(LeapfrogHMC):
    """Leapfrog trajectories whose drift is followed from one reflection to the next."""

    supports_transform = False

    @override
    def advance_points(self, points: Array, momenta: Array, step_size: float) -> tuple[Array, float]:
        scale_matrix = self.scale_matrix
        if not isinstance(scale_matrix, LowerTriangular):
            return super().advance_points(points, momenta, step_size)
        lower = self.target.lower
        upper = self.target.upper
        covariance = _compute_covariance(scale_matrix)
        points = points.copy()
        velocities = scale_matrix.matvec(momenta)
        remaining_times = np.full(len(points), step_size)
        rows = np.arange(len(points))
        total_impulses = np.zeros(points.shape)
        segment_count = 0
        while remaining_times.any():
            segment_count += 1
            if segment_count >= MAX_REFLECTIONS_PER_ELEMENT * self.target.size:
                break
            # The reciprocal of the time until each element reaches the bound ahead of it.
            rates = velocities / (np.where(velocities > 0, upper, lower) - points + np.copysign(1e-300, velocities))
            elements = abs(rates).argmax(axis=1)
            times = np.fmin(1 / abs(rates[rows, elements]), remaining_times)
            points += times[:, None] * velocities
            remaining_times -= times
            impulses = np.where(remaining_times > 0, 2, 0) * velocities[rows, elements] / covariance[elements, elements]
            velocities -= impulses[:, None] * covariance[elements]
            total_impulses[rows, elements] += impulses
        momenta -= scale_matrix.matvec(total_impulses, transposed=True)
        # A trajectory that is trapped in a corner would be trapped in reverse too, so rejecting it keeps reversibility.
        momenta[remaining_times > 0] = np.nan
        return np.clip(points, lower, upper), segment_count * (25 * NUMPY_CALL_NS + 8 * points.size)

    @override
    def estimate_boundary_forces(self, points: Array) -> Array:
        distances = np.minimum(points - self.target.lower, self.target.upper - points).mean(axis=0)
        return np.random.default_rng(0).choice([-1, 1], points.shape) / distances


@lru_cache(1)
def _compute_covariance(scale_matrix: LowerTriangular) -> Array:
    return scale_matrix.matrix @ scale_matrix.matrix.T


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Adapt a `ReflectiveHMC` kernel."""
    return warm_up_hamiltonian(ReflectiveHMC, driver, context)
