"""The state of a batch of chains, and the interface of the transition kernels that advance it.

Costs are estimates in nanoseconds from operation counts. They are never measured, so that a spec gives the same draws
on every machine.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.diagnostics.precision import MissedMass
from bayescli.posterior.objective import Objective

# The overhead of one NumPy call.
NUMPY_CALL_NS = 1000
# A black-box model that costs more for one point may take much longer than estimated.
SLOW_MODEL_NS = 5e4
# A call overhead is dominant if it exceeds both this cost and this number of points, as it does for an ODE integrator.
MIN_DOMINANT_OVERHEAD_NS = 1e6
MIN_DOMINANT_OVERHEAD_POINTS = 30
# Restored energies must agree within these tolerances, plus this multiple of the target's own numerical error.
ENERGY_RTOL = 1e-9
ENERGY_ATOL = 1e-6
ENERGY_ERROR_FACTOR = 100


@serialisable("chain_statistics")
@dataclass(frozen=True)
class ChainStatistics:
    """Running totals over the steps of a batch of chains."""

    # Accepted proposals, or the sum of their acceptance probabilities, shaped (chain,).
    accepted: Annotated[Array, Stored("accepted")] = field(default_factory=lambda: np.zeros(()))
    # Proposals of all chains at which the model was undefined.
    undefined_count: Annotated[float, Stored("undefined_count")] = 0.0
    # Divergent trajectories, shaped (chain,). It is None for a kernel that has no trajectories.
    divergences: Annotated[Array | None, Stored("divergences")] = None
    # The cost of all chains. Only a kernel whose cost varies from step to step counts it.
    cost_ns: Annotated[float, Stored("cost_ns")] = 0.0
    # Totals that belong to one kernel. Their keys are stored in checkpoints.
    kernel_totals: Annotated[dict[str, Array], Stored("kernel_totals")] = field(default_factory=dict)

    def add(
        self,
        *,
        accepted: Array | None = None,
        undefined_count: float = 0,
        divergences: Array | None = None,
        cost_ns: float = 0,
        kernel_totals: dict[str, Array] | None = None,
    ) -> ChainStatistics:
        """Return these totals plus the arguments."""
        total_divergences = self.divergences
        if divergences is not None:
            total_divergences = np.add(0.0 if total_divergences is None else total_divergences, divergences)
        totals = self.kernel_totals
        if kernel_totals:
            totals = totals | {key: np.add(totals.get(key, 0.0), value) for key, value in kernel_totals.items()}
        return ChainStatistics(
            self.accepted if accepted is None else self.accepted + accepted,
            self.undefined_count + undefined_count,
            total_divergences,
            self.cost_ns + cost_ns,
            totals,
        )

    def subtract(self, earlier: ChainStatistics) -> ChainStatistics:
        """Return the totals over the steps since `earlier`."""
        return self.add(
            accepted=-earlier.accepted,
            undefined_count=-earlier.undefined_count,
            divergences=None if earlier.divergences is None else -earlier.divergences,
            cost_ns=-earlier.cost_ns,
            kernel_totals={key: -total for key, total in earlier.kernel_totals.items()},
        )


@serialisable("chain_state")
@dataclass(frozen=True)
class ChainState:
    """The state of a batch of chains after `step_count` steps. Its arrays are never modified."""

    # Shaped (chain, element).
    points: Annotated[Array, Stored("points")]
    # The negative log-density of each point, with chains on the first axis.
    energies: Annotated[Array, Stored("energies")]
    step_count: Annotated[int, Stored("step_count")] = 0
    statistics: Annotated[ChainStatistics, Stored("statistics")] = field(default_factory=ChainStatistics)

    @property
    def chain_count(self) -> int:
        """The number of chains."""
        return len(self.points)


class TransitionKernel(ABC):
    """A Markov transition that leaves its target distribution invariant, applied to all chains at once.

    An implementation is a `serialisable` dataclass. Its fields are its tuning parameters, which only warm-up changes.
    """

    @abstractmethod
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        """Return the state after `step_count` steps, and the points after each, shaped (step, chain, element).

        The new state holds the updated statistics. Neither `state` nor the kernel is modified, and all randomness
        comes from `rng`, so the loop over steps is a function of arrays that can be compiled on its own.
        """

    @abstractmethod
    def estimate_step_cost(self, chain_count: int) -> float:
        """Return the typical cost of one step of `chain_count` chains, in nanoseconds."""

    @property
    def is_slow(self) -> bool:
        """Whether a step may be too slow to take many between two checks of the clock."""
        return False

    def matches_energies(self, state: ChainState) -> bool:
        """Return whether the target still gives the energies with which `state` was saved."""
        return True

    def extract_draws(self, points: Array) -> Array:
        """Return the part of the last axis of `points` that is a draw from the target."""
        return points

    def measure_missed_mass(self, state: ChainState) -> MissedMass:
        """Return what the draws up to `state` lack of the distant mass, if the kernel estimates that."""
        return MissedMass()

    def estimate_log_mass_ratio(self, state: ChainState) -> tuple[float, float] | None:
        """Return the log of the target's mass over the prior's, and its standard error, if the kernel measures it."""
        return None


@dataclass
class TargetKernel(TransitionKernel):
    """A kernel for the density exp(-`target`)."""

    target: Annotated[Objective, Stored("target")]

    @property
    @override
    def is_slow(self) -> bool:
        return self.target.uses_black_box and self.target.program.cost_ns > SLOW_MODEL_NS

    @override
    def matches_energies(self, state: ChainState) -> bool:
        tolerance = (
            ENERGY_ATOL
            + ENERGY_ERROR_FACTOR * self.target.estimate_black_box_error(self.extract_draws(state.points)).max()
        )
        energies = self.compute_energies(state.points)
        return np.allclose(energies.ravel(), state.energies.ravel(), rtol=ENERGY_RTOL, atol=tolerance)

    def compute_energies(self, points: Array) -> Array:
        """Return the `ChainState.energies` of `points`, which are shaped (chain, element)."""
        return self.target.evaluate(points)

    def estimate_evaluation_cost(self, point_count: int) -> float:
        """Return the cost of evaluating the target at `point_count` points in one batch, in nanoseconds."""
        return estimate_call_overhead(self.target) + point_count * estimate_point_cost(self.target)


@serialisable("kernel_cycle")
@dataclass
class KernelCycle(TransitionKernel):
    """A cycle that applies each of `kernels` in turn, for the corresponding number of `step_counts`."""

    kernels: Annotated[list[TransitionKernel], Stored("kernels")]
    step_counts: Annotated[list[int], Stored("step_counts")]

    @property
    @override
    def is_slow(self) -> bool:
        return self.kernels[0].is_slow

    @override
    def matches_energies(self, state: ChainState) -> bool:
        return self.kernels[0].matches_energies(state)

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        phase_ends = np.cumsum(self.step_counts)
        final_step = state.step_count + step_count
        paths = []
        while state.step_count < final_step:
            phase = state.step_count % phase_ends[-1]
            index = int(np.searchsorted(phase_ends, phase, side="right"))
            segment_length = min(int(phase_ends[index] - phase), final_step - state.step_count)
            state, path = self.kernels[index].advance(state, rng, segment_length)
            paths.append(path)
        return state, np.concatenate(paths)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        costs = [kernel.estimate_step_cost(chain_count) for kernel in self.kernels]
        return float(np.average(costs, weights=self.step_counts))


def estimate_call_overhead(target: Objective) -> float:
    """Return the cost of a call of `target` that does not depend on the batch size, in nanoseconds."""
    return NUMPY_CALL_NS * (target.program.call_count + 10)


def estimate_point_cost(target: Objective) -> float:
    """Return the cost of proposing and evaluating one more point of a batch, in nanoseconds."""
    return target.program.cost_ns + 15 * target.size + min(target.size, 1000) ** 2 / 16 + 20


def has_dominant_overhead(target: Objective) -> bool:
    """Return whether a call of `target` is expensive, and costs much the same for any batch size."""
    threshold_ns = max(MIN_DOMINANT_OVERHEAD_NS, MIN_DOMINANT_OVERHEAD_POINTS * estimate_point_cost(target))
    return estimate_call_overhead(target) > threshold_ns
