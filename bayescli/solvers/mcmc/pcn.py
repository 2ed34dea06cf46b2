"""The sampler `pcn`: preconditioned Crank-Nicolson steps (Cotter, Roberts, Stuart and White, 2013).

The proposal leaves a reference Gaussian invariant, so the acceptance rate does not fall as a grid is refined.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.solvers.mcmc.driver import ChainDriver
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel
from bayescli.solvers.mcmc.scale_matrices import ScaleMatrix
from bayescli.solvers.mcmc.warmup import WarmupContext, WarmupState, measure_mixing, tune_step_size

# In radians, before the jitter, which is the std of the log of a random factor on each angle.
MAX_ANGLE = 1.0
ANGLE_JITTER = 0.5
TARGET_ACCEPTANCE_RATE = 0.5
# In steps. Warm-up ends after a reliable round of at least the second length.
FIRST_ROUND_STEPS = 128
MIN_FINAL_ROUND_STEPS = 256
# Above this number of elements, the noise in a refit of the reference costs more than the refit gains.
MAX_REFIT_SIZE = 20


@serialisable("pcn")
@dataclass
class PcnKernel(TargetKernel):
    """Proposes cos(angle) * z + sin(angle) * noise, where z is the point whitened by the reference Gaussian."""

    mean: Annotated[Array, Stored("mean")]
    scale_matrix: Annotated[ScaleMatrix, Stored("scale_matrix")]
    angle: Annotated[float, Stored("angle")] = MAX_ANGLE

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        chain_count = state.chain_count
        points = state.points
        energies = state.energies
        white = self.scale_matrix.solve(points - self.mean)
        accepted = np.zeros(chain_count)
        undefined_before = self.target.undefined_count
        path = []
        for _ in range(step_count):
            angles = np.minimum(self.angle * np.exp(ANGLE_JITTER * rng.standard_normal((chain_count, 1))), np.pi / 2)
            proposed_white = np.cos(angles) * white + np.sin(angles) * rng.standard_normal(white.shape)
            proposals = self.mean + self.scale_matrix.matvec(proposed_white)
            proposed_energies = self.target.evaluate(proposals)
            reference_change = (compute_squared_norms(proposed_white) - compute_squared_norms(white)) / 2
            is_accepted = proposed_energies - energies - reference_change < rng.standard_exponential(chain_count)
            points = np.where(is_accepted[:, None], proposals, points)
            white = np.where(is_accepted[:, None], proposed_white, white)
            energies = np.where(is_accepted, proposed_energies, energies)
            accepted += is_accepted
            path.append(points)
        statistics = state.statistics.add(
            accepted=accepted, undefined_count=self.target.undefined_count - undefined_before
        )
        return ChainState(points, energies, state.step_count + step_count, statistics), np.array(path)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return 20 * NUMPY_CALL_NS + self.estimate_evaluation_cost(chain_count)

    def rescale_step(self, factor: float) -> bool:
        """Multiply `angle` by `factor`, up to `MAX_ANGLE`. Return whether it has reached that."""
        self.angle = min(self.angle * factor, MAX_ANGLE)
        return self.angle == MAX_ANGLE


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Tune the angle. The reference is the Laplace approximation: for a large field, a low-rank update of the prior."""
    fit = context.mixture.select_heaviest()
    kernel = PcnKernel(context.target, fit.means[0], fit.scale_matrices[0])
    warmup = WarmupState(context.add_mode_jumps(kernel), context.create_chains(driver.rng))
    step_count = FIRST_ROUND_STEPS
    while True:
        yield warmup
        tune_step_size(driver, kernel, warmup.chains, kernel.rescale_step, TARGET_ACCEPTANCE_RATE)
        run, ess = measure_mixing(driver, warmup, step_count)
        if warmup.is_reliable and step_count >= MIN_FINAL_ROUND_STEPS:
            return
        if fit.size <= MAX_REFIT_SIZE and not context.is_multimodal:
            fit = fit.refit(run.draws.reshape(-1, fit.size), float(np.median(ess)) / 2, iteration_count=1)
            kernel.mean = fit.means[0]
            kernel.scale_matrix = fit.scale_matrices[0]
        step_count *= 2
