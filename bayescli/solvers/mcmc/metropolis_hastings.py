"""Metropolis-Hastings kernels (Hastings, 1970).

A proposal is accepted if minus the log of its Hastings ratio is less than a standard exponential variate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.solvers.mcmc.kernel import (
    NUMPY_CALL_NS,
    ChainState,
    TargetKernel,
    TransitionKernel,
    estimate_call_overhead,
    estimate_point_cost,
    has_dominant_overhead,
)
from bayescli.solvers.mcmc.mixture import Mixture

# No chain accepts a point whose log weight is this far below that of every chain, so its energy may be approximate.
NEGLIGIBLE_LOG_WEIGHT = 25.0
# The degrees of freedom of the proposals for a single element.
COMPONENTWISE_DOF = 3
# The numbers of independence steps that are assumed to share one call of the target.
STEPS_PER_CALL = 8
STEPS_PER_EXPENSIVE_CALL = 100


@serialisable("random_walk")
@dataclass
class RandomWalkKernel(TargetKernel):
    """Random-walk Metropolis. A step out of bounds is rejected, since redrawing it would bias the chain."""

    # The covariances of its components shape the steps.
    mixture: Annotated[Mixture, Stored("mixture")]
    scale: Annotated[float, Stored("scale")] = 1.0
    # The std of the log of a random factor on each step, for densities whose width varies with position.
    jitter: Annotated[float, Stored("jitter")] = 0.0

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        chain_count, size = state.points.shape
        # Each entry holds a step, then a proposal, and finally the point after that step.
        path = self.mixture.draw_steps(rng, step_count * chain_count).reshape(step_count, chain_count, size)
        if self.jitter:
            path *= self.scale * np.exp(self.jitter * rng.standard_normal((step_count, chain_count, 1)))
        else:
            path *= self.scale
        thresholds = rng.standard_exponential((step_count, chain_count))
        accepted = np.empty((step_count, chain_count), bool)
        points = state.points
        energies = state.energies.copy()
        undefined_before = self.target.undefined_count
        for proposals, threshold, is_accepted in zip(path, thresholds, accepted, strict=True):
            proposals += points
            proposed_energies = self.target.evaluate(proposals, energies + threshold)
            np.less(proposed_energies - energies, threshold, out=is_accepted)
            np.copyto(energies, proposed_energies, where=is_accepted)
            np.copyto(proposals, points, where=~is_accepted[:, None])
            points = proposals
        statistics = state.statistics.add(
            accepted=accepted.sum(axis=0), undefined_count=self.target.undefined_count - undefined_before
        )
        return ChainState(points.copy(), energies, state.step_count + step_count, statistics), path

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return self.estimate_evaluation_cost(chain_count)

    def rescale_step(self, factor: float) -> bool:
        """Multiply `scale` by `factor`. Return False, since it has no maximum."""
        self.scale *= factor
        return False


@serialisable("independence")
@dataclass
class IndependenceKernel(TargetKernel):
    """The independence sampler. No proposal depends on an earlier one, so all are evaluated in one batch."""

    proposal: Annotated[Mixture, Stored("proposal")]

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        chain_count = state.chain_count
        undefined_before = self.target.undefined_count
        points = np.concatenate([state.points, self.proposal.draw(rng, step_count * chain_count)])
        proposal_energies = -self.proposal.compute_log_density(points)
        min_log_weight = -(state.energies - proposal_energies[:chain_count]).max()
        max_energies = proposal_energies[chain_count:] - min_log_weight + NEGLIGIBLE_LOG_WEIGHT
        energies = np.concatenate([state.energies, self.target.evaluate(points[chain_count:], max_energies)])
        undefined_count = self.target.undefined_count - undefined_before
        return _accept_by_weight(state, points, energies, proposal_energies - energies, rng, undefined_count)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        size = self.target.size
        density_ns = self.proposal.component_count * (20 + 3 * size + size**2 / 16)
        steps_per_call = STEPS_PER_EXPENSIVE_CALL if has_dominant_overhead(self.target) else STEPS_PER_CALL
        overhead_ns = 2 * NUMPY_CALL_NS + estimate_call_overhead(self.target) / steps_per_call
        return overhead_ns + chain_count * (estimate_point_cost(self.target) + density_ns)


@serialisable("componentwise_independence")
@dataclass
class ComponentwiseIndependence(TargetKernel):
    """Independent proposals for one of the elements `indices` at a time, from a Student's t about any of the modes.

    No warm-up creates this kernel. Stored checkpoints contain it, and must still resume.
    """

    indices: Annotated[Array, Stored("indices")]
    # Both are shaped (mode, index).
    centres: Annotated[Array, Stored("centres")]
    widths: Annotated[Array, Stored("widths")]

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        chain_count = state.chain_count
        points = state.points
        energies = state.energies
        statistics = state.statistics
        undefined_before = self.target.undefined_count
        path = []
        for _ in range(step_count):
            columns = rng.integers(self.indices.size, size=chain_count)
            modes = rng.integers(len(self.centres), size=chain_count)
            changed = np.arange(chain_count), self.indices[columns]
            proposals = points.copy()
            offsets = self.widths[modes, columns] * rng.standard_t(COMPONENTWISE_DOF, chain_count)
            proposals[changed] = self.centres[modes, columns] + offsets
            old_log_density = self._compute_log_density(points[changed], columns)
            new_log_density = self._compute_log_density(proposals[changed], columns)
            proposed_energies = self.target.evaluate(proposals)
            energy_change = proposed_energies - energies + new_log_density - old_log_density
            is_accepted = energy_change < rng.standard_exponential(chain_count)
            points = np.where(is_accepted[:, None], proposals, points)
            energies = np.where(is_accepted, proposed_energies, energies)
            statistics = statistics.add(accepted=is_accepted)
            path.append(points)
        statistics = statistics.add(undefined_count=self.target.undefined_count - undefined_before)
        return ChainState(points, energies, state.step_count + step_count, statistics), np.array(path)

    def _compute_log_density(self, values: Array, columns: Array) -> Array:
        """Return the log-density of the proposal at each of `values`, up to a constant."""
        widths = self.widths[:, columns]
        distances = (values - self.centres[:, columns]) / widths
        return np.log(((1 + distances**2 / COMPONENTWISE_DOF) ** (-(COMPONENTWISE_DOF + 1) / 2) / widths).sum(axis=0))

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return 30 * NUMPY_CALL_NS + self.estimate_evaluation_cost(chain_count)


@dataclass
class WeightedProposalKernel(TransitionKernel):
    """An independence sampler whose proposals come with their log importance weights, which are equal for exact draws.

    The `energies` of its states are the negative log weights. It is rebuilt on resuming, and so is not serialisable.
    """

    # Takes a generator and a count, and returns the points and their log weights.
    propose: Callable[[np.random.Generator, int], tuple[Array, Array]]
    point_cost_ns: float

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        proposals, proposed_log_weights = self.propose(rng, step_count * state.chain_count)
        log_weights = np.concatenate([-state.energies, proposed_log_weights])
        return _accept_by_weight(state, np.concatenate([state.points, proposals]), -log_weights, log_weights, rng)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return chain_count * self.point_cost_ns


def _accept_by_weight(
    state: ChainState,
    points: Array,
    energies: Array,
    log_weights: Array,
    rng: np.random.Generator,
    undefined_count: float = 0,
) -> tuple[ChainState, Array]:
    """Run independence steps, whose Hastings ratio is w(new) / w(old) for the weight w = target / proposal.

    The rows of the arrays are the current points of the chains, followed by the proposals of each step.
    """
    chain_count = state.chain_count
    log_weights = log_weights.reshape(-1, chain_count)
    current_log_weights = log_weights[0].copy()
    thresholds = log_weights[1:] + rng.standard_exponential(log_weights[1:].shape)
    accepted = np.empty(thresholds.shape, bool)
    for threshold, log_weight, is_accepted in zip(thresholds, log_weights[1:], accepted, strict=True):
        np.greater(threshold, current_log_weights, out=is_accepted)
        np.copyto(current_log_weights, log_weight, where=is_accepted)
    step_count = len(accepted)
    last_accepted_steps = np.maximum.accumulate(np.where(accepted, np.arange(1, step_count + 1)[:, None], 0))
    rows = last_accepted_steps * chain_count + np.arange(chain_count)
    statistics = state.statistics.add(accepted=accepted.sum(axis=0), undefined_count=undefined_count)
    new_state = ChainState(points[rows[-1]], energies[rows[-1]], state.step_count + step_count, statistics)
    return new_state, points.take(rows, axis=0)
