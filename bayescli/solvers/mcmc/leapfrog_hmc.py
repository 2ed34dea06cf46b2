"""The sampler `leapfrog`: Hamiltonian Monte Carlo with a diagonal metric, which reflects at bounds (Neal, 2011).

It also suits nonsmooth energies.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.solvers.mcmc.driver import ChainDriver, WarmupRun
from bayescli.solvers.mcmc.hamiltonian import DIVERGENCE_THRESHOLD, MAX_DEPTH, HamiltonianKernel, Positions
from bayescli.solvers.mcmc.hamiltonian_warmup import warm_up_hamiltonian
from bayescli.solvers.mcmc.kernel import ChainStatistics
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState

# The integration time is uniform between these multiples of `duration`.
DURATION_RANGE = 0.4, 1.6
# Per element and step. A point that is still out of bounds after them is rejected.
MAX_REFLECTIONS = 8
# A larger error, or NaN, counts as this in the acceptance probability, whose exponential then does not underflow.
MAX_COUNTED_ERROR = 700
# The duration is adapted until this quantile of the elements' mean squared jumps, in variances, reaches the target.
# An independent draw would give 2, so the slowest elements move half as far as that.
SLOW_ELEMENT_QUANTILE = 0.05
TARGET_SQUARED_JUMP = 0.5
DURATION_FACTOR_BOUNDS = 0.6, 2.5
# Jumps are corrected for rejections as if the acceptance rate were at least this.
MIN_CORRECTED_RATE = 0.2


@serialisable("leapfrog_hmc")
@dataclass
class LeapfrogHMC(HamiltonianKernel):
    """Leapfrog trajectories whose mean integration time is `duration`."""

    duration: Annotated[float, Stored("duration")] = 1.0

    target_acceptance_rate = 0.7

    @override
    def apply_transition(
        self, current: Positions, step_size: float, statistics: ChainStatistics, rng: np.random.Generator
    ) -> ChainStatistics:
        chain_count = len(current.points)
        duration = self.duration * rng.uniform(*DURATION_RANGE)
        step_count = int(np.clip(np.ceil(duration / self.step_size), 1, 2**self.max_depth))
        momenta = np.asarray(rng.standard_normal(current.points.shape))
        initial_hamiltonians = current.energies + compute_squared_norms(momenta) / 2
        proposal = current
        for step in range(step_count):
            momenta -= (step_size if step else step_size / 2) * proposal.gradients
            points, reflection_cost_ns = self.advance_points(proposal.points, momenta, step_size)
            if reflection_cost_ns:
                statistics = statistics.add(cost_ns=reflection_cost_ns)
            proposal = self.evaluate_positions(points)
            if not np.isfinite(proposal.energies).any():
                break
        momenta -= step_size / 2 * proposal.gradients
        errors = proposal.energies + compute_squared_norms(momenta) / 2 - initial_hamiltonians
        is_accepted = errors < rng.standard_exponential(chain_count)
        current.copy_rows(is_accepted, proposal, is_accepted)
        is_defined = np.isfinite(errors)
        return statistics.add(
            accepted=np.exp(-np.fmin(np.maximum(errors, 0), MAX_COUNTED_ERROR)),
            divergences=is_defined & (errors >= DIVERGENCE_THRESHOLD),
            undefined_count=(~is_defined).sum(),
            cost_ns=step_count * self.estimate_gradient_cost(chain_count),
        )

    def advance_points(self, points: Array, momenta: Array, step_size: float) -> tuple[Array, float]:
        """Return the points after the drift of one step, and any cost of reflections, in nanoseconds.

        Reflections change `momenta` in place.
        """
        assert isinstance(self.scale_matrix, DiagonalScale)
        points = points + step_size * self.scale_matrix.stds * momenta
        if not self.target.is_bounded:
            return points, 0
        lower = self.target.lower
        upper = self.target.upper
        for _ in range(MAX_REFLECTIONS):
            outside = np.flatnonzero((points < lower) | (points > upper))
            if not outside.size:
                break
            elements = outside % lower.size
            values = points.take(outside)
            points.put(outside, 2 * np.clip(values, lower[elements], upper[elements]) - values)
            momenta.put(outside, -momenta.take(outside))
        return points, 0

    @override
    def adapt_trajectory(self, run: WarmupRun) -> None:
        draws = run.draws[:, run.draws.shape[1] // 4 :]
        variances = draws.reshape(-1, draws.shape[2]).var(axis=0) + 1e-300
        rate = max(run.acceptance_rate, MIN_CORRECTED_RATE)
        squared_jumps = (np.diff(draws, axis=1) ** 2).mean(axis=(0, 1)) / variances / rate
        factor = (TARGET_SQUARED_JUMP / np.quantile(squared_jumps, SLOW_ELEMENT_QUANTILE)) ** 0.5
        self.duration *= float(np.clip(factor, *DURATION_FACTOR_BOUNDS))
        self.duration = min(self.duration, self.step_size * 2**MAX_DEPTH)


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Adapt a `LeapfrogHMC` kernel with a diagonal metric."""
    return warm_up_hamiltonian(LeapfrogHMC, driver, replace(context, mixture=context.mixture.to_diagonal()))
