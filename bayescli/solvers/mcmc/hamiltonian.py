"""The base class of the Hamiltonian Monte Carlo kernels (Neal, 2011).

Momenta and gradients are expressed in the coordinates that the metric whitens, where the mass matrix is the identity.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored
from bayescli.core.arrays import Array
from bayescli.solvers.mcmc.driver import WarmupRun
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, ChainStatistics, TargetKernel, estimate_point_cost
from bayescli.solvers.mcmc.scale_matrices import LowRankScale, ScaleMatrix
from bayescli.solvers.mcmc.sinh_arcsinh import SinhArcsinhTransform

# A trajectory is divergent if the error in its Hamiltonian reaches this, as in Stan.
DIVERGENCE_THRESHOLD = 1000.0
# A trajectory has at most 2**MAX_DEPTH steps.
MAX_DEPTH = 10
# The log of each transition's step size is offset by the first, minus an exponential variate with the second as its
# mean. An occasional short step lets a chain into a region where the typical one would diverge.
MAX_LOG_STEP_JITTER = 0.2
LOG_STEP_JITTER_SCALE = 0.3
# The gradients per transition that are assumed until warm-up has counted them.
ASSUMED_GRADIENT_COUNT = 15


class Positions(NamedTuple):
    """Points, shaped (chain, element), with their potential energies and whitened gradients."""

    points: Array
    energies: Array
    gradients: Array

    def copy_rows(self, rows: Array, source: Positions, source_rows: Array) -> None:
        """Overwrite `rows` with the `source_rows` of `source`."""
        for array, source_array in zip(self, source, strict=True):
            array[rows] = source_array[source_rows]


@dataclass
class HamiltonianKernel(TargetKernel):
    """A kernel that follows Hamiltonian trajectories. `mean` and `scale_matrix` are a Gaussian that fits the target."""

    mean: Annotated[Array, Stored("mean")]
    scale_matrix: Annotated[ScaleMatrix, Stored("scale_matrix")]
    step_size: Annotated[float, Stored("step_size")]
    max_depth: Annotated[int, Stored("max_depth")] = MAX_DEPTH
    # The mean cost of one transition in warm-up, or 0 before it is counted.
    transition_cost_ns: Annotated[float, Stored("transition_cost_ns")] = 0.0
    # If it is set, `mean`, `scale_matrix` and all `Positions` are in the transformed coordinates.
    transform: Annotated[SinhArcsinhTransform | None, Stored("transform")] = None

    max_step_size: ClassVar[float] = np.inf
    target_acceptance_rate: ClassVar[float] = 0.8
    supports_transform: ClassVar[bool] = True

    @abstractmethod
    def apply_transition(
        self, current: Positions, step_size: float, statistics: ChainStatistics, rng: np.random.Generator
    ) -> ChainStatistics:
        """Update `current` in place by one transition, and return `statistics` plus those of the transition."""

    def adapt_trajectory(self, run: WarmupRun) -> None:
        """Adapt the length of the trajectories to a round of warm-up, if the kernel has such a parameter."""

    def estimate_boundary_forces(self, points: Array) -> Array:
        """Return the forces at `points` that the gradients omit. Only their covariance is used, to fit the metric."""
        return np.zeros(points.shape)

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        current = self.evaluate_positions(self.apply_transform(state.points))
        statistics = state.statistics
        path = np.empty((step_count, *state.points.shape))
        for step in range(step_count):
            # All chains take the same step size, since the one with the longest trajectory sets the cost.
            jitter = np.exp(MAX_LOG_STEP_JITTER - LOG_STEP_JITTER_SCALE * rng.standard_exponential())
            statistics = self.apply_transition(current, self.step_size * jitter, statistics, rng)
            path[step] = current.points
        energies = current.energies
        if self.transform:
            path, derivatives, _ = self.transform.invert(path)
            energies = energies + np.log(derivatives[-1]).sum(axis=1)
        return ChainState(path[-1].copy(), energies, state.step_count + step_count, statistics), path

    def apply_transform(self, points: Array) -> Array:
        """Return a new array of `points` in the coordinates of the trajectories."""
        return self.transform.apply(points) if self.transform else points.copy()

    def evaluate_positions(self, transformed: Array) -> Positions:
        """Evaluate the energy, including the Jacobian of any transform, and its whitened gradient."""
        if self.transform:
            points, derivatives, log_jacobian_gradients = self.transform.invert(transformed)
            energies, gradients = self._evaluate_target(points)
            energies = energies - np.log(derivatives).sum(axis=1)
            gradients = gradients * derivatives - log_jacobian_gradients
        else:
            energies, gradients = self._evaluate_target(transformed)
        return Positions(transformed, energies, self.scale_matrix.matvec(gradients, transposed=True))

    def _evaluate_target(self, points: Array) -> tuple[Array, Array]:
        target = self.target
        if not target.is_bounded:
            return target.evaluate_with_gradients(points)
        # The model is never called at a point that is out of bounds.
        energies, gradients = target.evaluate_with_gradients(np.clip(points, target.lower, target.upper))
        energies[~target.contains(points)] = np.inf
        return energies, gradients

    def estimate_gradient_cost(self, chain_count: int) -> float:
        """Return the cost of one integration step of `chain_count` chains, in nanoseconds."""
        program = self.target.gradient_program
        metric_ns = self.scale_matrix.basis.size / 2 if isinstance(self.scale_matrix, LowRankScale) else 0
        overhead_ns = NUMPY_CALL_NS * (30 + 1.5 * program.call_count)
        return overhead_ns + chain_count * (program.cost_ns + estimate_point_cost(self.target) + metric_ns)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        if self.transition_cost_ns:
            return self.transition_cost_ns
        return ASSUMED_GRADIENT_COUNT * self.estimate_gradient_cost(chain_count)
