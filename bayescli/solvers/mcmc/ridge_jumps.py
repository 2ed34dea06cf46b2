"""Jumps along ridges that lead from a mode to distant mass, such as a low plateau, which local steps rarely reach.

A jump changes one element and shifts the others as the ridge does, which is a shear with a unit Jacobian. It selects
among the current point and several independent proposals by their importance weights (Tjelmeland, 2004). The selection
probabilities also estimate the distant mass, however rarely the chains visit it.
"""

from dataclasses import dataclass, replace
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.diagnostics.precision import MissedMass
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel, TransitionKernel

# The proposals of each chain in one jump, and the NumPy calls that a jump takes.
PROPOSAL_COUNT = 6
JUMP_CALL_COUNT = 70
# The draws miss a region only if they hold less than this fraction of its estimate. From there on, they have enough
# visits for their own Monte Carlo errors to show it.
MIN_OBSERVED_FRACTION = 0.6


@serialisable("ridge")
@dataclass
class Ridge:
    """A piecewise linear curve through `points`, shaped (knot, element), whose element `index` is increasing.

    The other arrays have one entry for each segment between two knots.
    """

    index: Annotated[int, Stored("index")]
    points: Annotated[Array, Stored("points")]
    # The probability of a proposal in each segment, where it is uniform.
    probabilities: Annotated[Array, Stored("probabilities")]
    # The squared distance from the mode, in stds of the most distant unknown. It is 0 for a segment near the mode.
    squared_scores: Annotated[Array, Stored("squared_scores")]
    # The approximate fraction of the posterior's mass, which is also 0 near the mode.
    masses: Annotated[Array, Stored("masses")]

    def find_segments(self, values: Array) -> tuple[Array, Array]:
        """Return the nearest segment to each of `values` of the element `index`, and whether it contains the value."""
        segments = np.searchsorted(self.points[:, self.index], values) - 1
        nearest = segments.clip(0, self.probabilities.size - 1)
        return nearest, nearest == segments

    def propose(self, points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return `points` followed by proposals, shaped (candidate, chain, element), and their proposal log-densities.

        That of a point beyond the ends is -inf, so that its importance weight is infinite and it does not move.
        """
        knots = self.points[:, self.index]
        quantiles = np.append(0, np.cumsum(self.probabilities))
        proposed_values = np.interp(rng.random((PROPOSAL_COUNT, len(points))), quantiles, knots)
        values = np.vstack([points[:, self.index], proposed_values])
        segments, is_inside = self.find_segments(values)
        lengths = np.diff(knots)[segments]
        fractions = (values - knots[segments]) / lengths
        centres = self.points[segments] + fractions[..., None] * np.diff(self.points, axis=0)[segments]
        log_densities = np.where(is_inside, np.log(self.probabilities[segments] / lengths), -np.inf)
        return points + (centres - centres[0]), log_densities

    def sum_distant_moments(self, values: Array, weights: Array | float = 1) -> Array:
        """Return the sums of `weights` over all `values`, over the distant ones, and times their squared scores."""
        segments, is_inside = self.find_segments(values)
        scores = self.squared_scores[segments] * is_inside
        return np.array([(weights * term).sum() for term in (np.ones(values.shape), scores > 0, scores)])


@serialisable("ridge_jumps")
@dataclass
class RidgeJumps(TargetKernel):
    """The steps of `kernel`, with a jump along each of `ridges` before every `period`-th step.

    The totals `estimated_moments` and `observed_moments` are shaped (ridge, moment). They sum the distant moments over
    the candidates of the jumps, and over every `thin`-th step, which is a draw.
    """

    kernel: Annotated[TransitionKernel, Stored("kernel")]
    ridges: Annotated[list[Ridge], Stored("ridges")]
    period: Annotated[int, Stored("period")]
    thin: Annotated[int, Stored("thin")]

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        initial = state
        final_step = state.step_count + step_count
        sweep_count = 0
        paths = []
        while state.step_count < final_step:
            phase = state.step_count % self.period
            if not phase:
                state = self._sweep_ridges(state, rng)
                sweep_count += 1
            state, path = self.kernel.advance(state, rng, min(self.period - phase, final_step - state.step_count))
            paths.append(path)
        path = np.concatenate(paths)
        draws = path[(-1 - initial.step_count) % self.thin :: self.thin]
        moments = np.array([ridge.sum_distant_moments(draws[..., ridge.index]) for ridge in self.ridges])
        is_cost_counted = state.statistics.cost_ns > initial.statistics.cost_ns
        cost_ns = is_cost_counted * sweep_count * self.estimate_sweep_cost(state.chain_count)
        statistics = state.statistics.add(cost_ns=cost_ns, kernel_totals={"observed_moments": moments})
        return replace(state, statistics=statistics), path

    def _sweep_ridges(self, state: ChainState, rng: np.random.Generator) -> ChainState:
        """Return `state` after one jump along each ridge."""
        points = state.points
        energies = state.energies
        chains = np.arange(state.chain_count)
        moments = []
        for ridge in self.ridges:
            candidates, log_densities = ridge.propose(points, rng)
            proposed_energies = self.target.evaluate(candidates[1:].reshape(-1, self.target.size))
            candidate_energies = np.vstack([energies, proposed_energies.reshape(PROPOSAL_COUNT, -1)])
            is_movable = np.isfinite(log_densities).all(axis=0)
            log_weights = np.where(is_movable, -candidate_energies - np.nan_to_num(log_densities), -np.inf)
            log_weights[0, ~is_movable] = 0
            weights = np.exp(log_weights - log_weights.max(axis=0))
            weights /= weights.sum(axis=0)
            moments.append(ridge.sum_distant_moments(candidates[..., ridge.index], weights))
            selected = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(axis=0)
            points = candidates[selected, chains]
            energies = candidate_energies[selected, chains]
        statistics = state.statistics.add(kernel_totals={"estimated_moments": np.array(moments)})
        return ChainState(points, energies, state.step_count, statistics)

    @override
    def measure_missed_mass(self, state: ChainState) -> MissedMass:
        totals = state.statistics.kernel_totals
        estimated, observed = (
            totals[key][:, 1:] / totals[key][:, :1] for key in ("estimated_moments", "observed_moments")
        )
        masses, variances = np.where(observed < MIN_OBSERVED_FRACTION * estimated, estimated - observed, 0).T
        return MissedMass(float(masses.max()), float((variances / (1 + estimated[:, 1])).max()))

    def estimate_sweep_cost(self, chain_count: int) -> float:
        """Return the cost of one jump of `chain_count` chains along each ridge, in nanoseconds."""
        jump_cost_ns = JUMP_CALL_COUNT * NUMPY_CALL_NS + self.estimate_evaluation_cost(PROPOSAL_COUNT * chain_count)
        return len(self.ridges) * jump_cost_ns

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return self.kernel.estimate_step_cost(chain_count) + self.estimate_sweep_cost(chain_count) / self.period
