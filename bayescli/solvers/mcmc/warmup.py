"""The input and the output of a sampler's warm-up, and the steps that all samplers share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.diagnostics.summary import compute_min_moment_ess
from bayescli.geometry.domain import Domain
from bayescli.posterior.latent_gaussian import LatentGaussianModel
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.driver import ChainDriver, Chains, WarmupRun
from bayescli.solvers.mcmc.kernel import (
    ChainState,
    KernelCycle,
    TransitionKernel,
    estimate_call_overhead,
    estimate_point_cost,
)
from bayescli.solvers.mcmc.metropolis_hastings import IndependenceKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.mode_jumps import BlockJumps, ModeBlocks
from bayescli.solvers.mcmc.scale_sweep import ScaledMixture

# A generator that yields its `WarmupState` before each round of adaptation, and returns when the kernel is adapted.
# It must advance the chains only by `ChainDriver.run_warmup`, so that a resumed run can replay its decisions.
type WarmupFunction = Callable[[ChainDriver, WarmupContext], Iterator[WarmupState]]

# R-hat falls below its threshold once each chain has an ESS of about half this.
ESS_PER_CHAIN = 400
# Bounds on the default number of chains. Only a large requested ESS takes it above the second.
MIN_CHAIN_COUNT = 4
MAX_FREE_CHAIN_COUNT = 16
MAX_CHAIN_COUNT = 512
# No chain starts in a mode whose mass is less than this fraction of that of the heaviest mode.
MIN_RELATIVE_MODE_MASS = 1e-2
# An initial point is redrawn, closer to its mode by this factor each time, while its energy exceeds the mode's by
# more than this margin plus twice the number of elements.
INITIAL_SHRINK_FACTOR = 0.8
MAX_INITIAL_ATTEMPTS = 60
INITIAL_ENERGY_MARGIN = 10
# A longer round is thinned to at least this many draws per chain.
MIN_MEASURED_DRAWS = 512
# The estimate of an autocorrelation time is reliable if the round was this many times as long.
RELIABLE_LENGTH_RATIO = 12
# A step size is tuned in runs of this many steps, until the acceptance rate is within this tolerance of its target.
TUNING_STEP_COUNT = 8
ACCEPTANCE_TOLERANCE = 0.05
# A step size at which no proposal was accepted is multiplied by this.
REJECTION_SHRINK_FACTOR = 0.2


@dataclass
class WarmupState:
    """A sampler's current kernel and chains, and what the last round showed of their efficiency."""

    kernel: TransitionKernel
    chains: Chains
    # In steps, for the element that mixes most slowly.
    autocorrelation_time: float = 1.0
    # Whether the last round was long enough to show that time, and revealed no fault.
    is_reliable: bool = False
    is_measured: bool = False
    # Whether a gradient-based sampler is certain to be more efficient.
    is_futile: bool = False

    def estimate_sampling_cost(self, ess: float) -> float:
        """Return the cost of reaching `ess` with this kernel, in nanoseconds."""
        chain_count = self.chains.state.chain_count
        ess_per_chain = max(ess / chain_count, ESS_PER_CHAIN / 2)
        return self.kernel.estimate_step_cost(chain_count) * self.autocorrelation_time * ess_per_chain


@dataclass
class WarmupContext:
    """The target of a warm-up, and what is known about it before any chain has run."""

    target: Objective
    # An approximation with one component for each mode. Its weights are the square roots of the modes' masses.
    mixture: Mixture
    requested_ess: float
    # The value of `estimator.chains`, if the spec determines it.
    chain_count: int | None = None
    # The prior, if the sampler's registry entry has `uses_prior`, the prior is proper and there are data.
    prior: Objective | None = None
    # The domains of the consecutive blocks of coordinates.
    domains: Sequence[Domain] = ()
    # The structure of `target`, if its last coordinates are the log scales of a scale mixture of Gaussians.
    scaled_mixture: ScaledMixture | None = None
    # The structure of the target, if the sampler is `gibbs` and the target is a whitened latent Gaussian model.
    latent_model: LatentGaussianModel | None = None

    @property
    def is_multimodal(self) -> bool:
        """Whether the search found more than one mode."""
        return self.mixture.component_count > 1

    def create_chains(
        self,
        rng: np.random.Generator,
        kernel_overhead_ns: float = 0,
        min_chain_count: int = MIN_CHAIN_COUNT,
        ess_per_chain: float = ESS_PER_CHAIN,
    ) -> Chains:
        """Start chains in all modes in turn, so that R-hat shows if they cannot move between the modes."""
        chain_count = self.chain_count or self._choose_chain_count(kernel_overhead_ns, min_chain_count, ess_per_chain)
        weights = self.mixture.weights
        by_weight = np.argsort(-weights, kind="stable")
        significant = by_weight[weights[by_weight] ** 2 >= MIN_RELATIVE_MODE_MASS * weights.max() ** 2]
        state = self._draw_initial_state(rng, np.resize(significant, chain_count))
        if not np.isfinite(state.energies).all():
            raise SpecError(
                "the density is zero at the start. Give each unknown a `start` at which it is positive.", "unknowns"
            )
        return Chains(state)

    def _choose_chain_count(self, kernel_overhead_ns: float, min_chain_count: int, ess_per_chain: float) -> int:
        # More chains are nearly free while call overhead dominates a step, but each must be long enough to diagnose.
        free_count = (estimate_call_overhead(self.target) + kernel_overhead_ns) / estimate_point_cost(self.target)
        useful_count = min(self.requested_ess / ess_per_chain, 4 * free_count, MAX_CHAIN_COUNT)
        return int(max(np.clip(free_count, min_chain_count, MAX_FREE_CHAIN_COUNT), useful_count))

    def _draw_initial_state(self, rng: np.random.Generator, components: Array) -> ChainState:
        """Draw a point from each of `components`, and redraw those at which the density is negligible."""
        target = self.target
        centres = self.mixture.means[components]
        centre_energies = target.evaluate(centres)
        points = centres.copy()
        energies = centre_energies.copy()
        is_pending = np.ones(len(components), bool)
        for shrinkage in INITIAL_SHRINK_FACTOR ** np.arange(MAX_INITIAL_ATTEMPTS):
            offsets = shrinkage * (self.mixture.draw(rng, len(components), components) - centres)
            is_outside = (centres + offsets < target.lower) | (centres + offsets > target.upper)
            proposals = centres + np.where(is_outside, -1, 1) * offsets
            proposed_energies = target.evaluate(proposals)
            is_accepted = is_pending & (proposed_energies < centre_energies + INITIAL_ENERGY_MARGIN + 2 * target.size)
            points[is_accepted] = proposals[is_accepted]
            energies[is_accepted] = proposed_energies[is_accepted]
            is_pending[is_accepted] = False
            if not is_pending.any():
                break
        return ChainState(points, energies)

    def add_mode_jumps(self, kernel: TransitionKernel) -> TransitionKernel:
        """Return `kernel`, in a cycle with proposals that jump between the modes if there are several."""
        if not self.is_multimodal:
            return kernel
        return self.add_block_jumps(KernelCycle([kernel, IndependenceKernel(self.target, self.mixture)], [2, 2]))

    def add_block_jumps(self, cycle: KernelCycle) -> KernelCycle:
        """Return `cycle`, with jumps of single blocks of elements unless proposals for all elements suffice."""
        jumps = self._block_jumps
        return KernelCycle([*cycle.kernels, jumps], [*cycle.step_counts, jumps.steps_per_cycle]) if jumps else cycle

    @cached_property
    def _block_jumps(self) -> BlockJumps | None:
        if not self.is_multimodal:
            return None
        blocks = ModeBlocks(self.target, self.mixture)
        min_block_count = 1 if self.target.size > MAX_LOW_DIMENSIONAL_SIZE else 2
        return blocks.build_kernel() if blocks.count >= min_block_count else None


def measure_mixing(
    driver: ChainDriver, warmup: WarmupState, step_count: int, element_stride: int = 1
) -> tuple[WarmupRun, Array]:
    """Run a round and record its efficiency in `warmup`. Return it and the ESS of every `element_stride`-th element."""
    thin = max(step_count // MIN_MEASURED_DRAWS, 1)
    run = driver.run_warmup(warmup.kernel, warmup.chains, step_count // thin, thin, element_stride)
    ess = np.nan_to_num(compute_min_moment_ess(warmup.kernel.extract_draws(run.draws)), nan=1)
    warmup.autocorrelation_time = len(run.draws) * run.step_count / ess.min()
    warmup.is_measured = True
    warmup.is_reliable = step_count > RELIABLE_LENGTH_RATIO * warmup.autocorrelation_time
    return run, ess


def tune_step_size(
    driver: ChainDriver,
    kernel: TransitionKernel,
    chains: Chains,
    rescale_step: Callable[[float], bool],
    target_rate: float,
    max_rounds: int = 8,
) -> None:
    """Adapt the step size of `kernel` until its acceptance rate is about `target_rate`.

    `rescale_step(factor)` multiplies the step size, and returns whether that has reached its maximum.
    """
    for _ in range(max_rounds):
        rate = driver.run_warmup(kernel, chains, 1, TUNING_STEP_COUNT).acceptance_rate
        is_at_maximum = rescale_step(float(np.exp(2 * (rate - target_rate))) if rate else REJECTION_SHRINK_FACTOR)
        if is_at_maximum or abs(rate - target_rate) < ACCEPTANCE_TOLERANCE:
            break
