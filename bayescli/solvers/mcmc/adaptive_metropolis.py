"""The sampler `metropolis`: a cycle of random-walk and independence steps, shaped by a mixture fitted in warm-up."""

from collections.abc import Iterator

import numpy as np

from bayescli.core.arrays import Array
from bayescli.solvers.mcmc.driver import ChainDriver, Chains
from bayescli.solvers.mcmc.kernel import KernelCycle, has_dominant_overhead
from bayescli.solvers.mcmc.metropolis_hastings import IndependenceKernel, RandomWalkKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.warmup import ESS_PER_CHAIN, WarmupContext, WarmupState, measure_mixing, tune_step_size

# The optimal step for a Gaussian of many elements, in stds over the square root of their number, and its acceptance
# rate (Roberts, Gelman and Gilks, 1997). The target rate is higher by the last constant over the number of elements.
OPTIMAL_SCALE = 2.38
OPTIMAL_ACCEPTANCE_RATE = 0.234
LOW_DIMENSION_RATE_INCREASE = 0.2
STEP_JITTER = 0.5
# In steps. The long cycle is for a target whose call overhead dominates, where each random-walk step is expensive.
CYCLE_LENGTH = 32
LONG_CYCLE_LENGTH = 256
FIRST_ROUND_STEPS = 128
# A random-walk step is worth its accepted squared length over this number of independent draws, up to this maximum.
WALK_GAIN_DIVISOR = 5
MAX_WALK_GAIN = 0.2

# Independence proposals are effective above this acceptance rate. The first round is judged more leniently.
EFFECTIVE_JUMP_RATE = 0.3
FIRST_ROUND_JUMP_RATE = 0.1
# Above this number of elements, a random walk without effective jumps cannot compete with gradients.
MAX_RANDOM_WALK_SIZE = 20
# Without effective jumps, a round must reach this ESS for each element, up to this maximum.
REQUIRED_ESS_PER_ELEMENT = 30
MAX_REQUIRED_ESS = 1000
# A round that improved the fit is repeated at the same length until warm-up is this many times as long.
MAX_ROUND_REPEATS = 8

# The draws are thinned to about this many, or this many for each element, of which half are fitted.
FIT_DRAW_COUNT = 12_000
FIT_DRAWS_PER_ELEMENT = 40
EM_ITERATIONS = 4
EM_ITERATIONS_AFTER_SPLIT = 12
# Components are split only below this acceptance rate of the jumps, and up to this number.
MAX_JUMP_RATE_FOR_SPLIT = 0.6
MAX_COMPONENT_COUNT = 16
# A mixture of more modes than this is not refitted, since each has too few draws.
MAX_REFITTED_COMPONENT_COUNT = 32
# In nats per held-out draw. A smaller gain does not replace the fit.
MIN_SCORE_GAIN = 0.04


def warm_up(driver: ChainDriver, context: WarmupContext) -> Iterator[WarmupState]:
    """Alternate sampling and refitting, in rounds of doubling length, until the fit no longer improves."""
    target = context.target
    mixture = context.mixture
    chains = context.create_chains(driver.rng)
    walk = RandomWalkKernel(target, mixture, OPTIMAL_SCALE / np.sqrt(target.size), STEP_JITTER)
    warmup = WarmupState(KernelCycle([walk, IndependenceKernel(target, mixture)], [CYCLE_LENGTH // 2] * 2), chains)
    step_count = FIRST_ROUND_STEPS
    while True:
        yield warmup
        cycle, jump_rate = _balance_cycle(driver, chains, walk, IndependenceKernel(target, mixture))
        warmup.kernel = context.add_block_jumps(cycle)
        run, ess = measure_mixing(driver, warmup, step_count)
        min_jump_rate = EFFECTIVE_JUMP_RATE if step_count > FIRST_ROUND_STEPS else FIRST_ROUND_JUMP_RATE
        warmup.is_futile = target.size > MAX_RANDOM_WALK_SIZE and jump_rate < min_jump_rate and not warmup.is_reliable
        better_fit = find_better_fit(mixture, run.draws, float(np.median(ess)), jump_rate, driver.rng)
        required_ess = min(REQUIRED_ESS_PER_ELEMENT * target.size, MAX_REQUIRED_ESS)
        has_mixed = warmup.is_reliable and (jump_rate > EFFECTIVE_JUMP_RATE or ess.min() > required_ess)
        # Once warm-up has taken as long as sampling will, a better fit cannot repay its cost.
        ess_per_chain = max(context.requested_ess / chains.state.chain_count, ESS_PER_CHAIN / 2)
        is_long = chains.state.step_count > warmup.autocorrelation_time * ess_per_chain
        if has_mixed and (better_fit is None or is_long):
            return
        if better_fit:
            mixture = better_fit
            walk.mixture = better_fit
        if not (better_fit and has_mixed and chains.state.step_count < MAX_ROUND_REPEATS * step_count):
            step_count *= 2


def _balance_cycle(
    driver: ChainDriver, chains: Chains, walk: RandomWalkKernel, jump: IndependenceKernel
) -> tuple[KernelCycle, float]:
    """Tune `walk`, and divide a cycle between the kernels by efficiency. Return it and the jumps' acceptance rate."""
    chain_count, size = chains.state.points.shape
    target_rate = OPTIMAL_ACCEPTANCE_RATE + LOW_DIMENSION_RATE_INCREASE / size
    if has_dominant_overhead(walk.target):
        cycle_length = LONG_CYCLE_LENGTH
        tune_step_size(driver, walk, chains, walk.rescale_step, target_rate, max_rounds=1)
    else:
        cycle_length = CYCLE_LENGTH
        tune_step_size(driver, walk, chains, walk.rescale_step, target_rate)
    jump_rate = driver.run_warmup(jump, chains, 1, CYCLE_LENGTH).acceptance_rate
    # Efficiencies are in independent draws per nanosecond. An accepted jump is one such draw.
    walk_gain = min(target_rate * walk.scale**2 / WALK_GAIN_DIVISOR, MAX_WALK_GAIN)
    walk_efficiency = walk_gain / walk.estimate_step_cost(chain_count) + 1e-300
    jump_efficiency = jump_rate / jump.estimate_step_cost(chain_count)
    walk_steps = int(np.clip(round(cycle_length / (1 + jump_efficiency / walk_efficiency)), 2, cycle_length - 2))
    return KernelCycle([walk, jump], [walk_steps, cycle_length - walk_steps]), jump_rate


def find_better_fit(
    mixture: Mixture, draws: Array, ess: float, jump_rate: float, rng: np.random.Generator
) -> Mixture | None:
    """Return a refit to half of the chains, if it predicts the other half clearly better than `mixture` does."""
    if mixture.component_count > MAX_REFITTED_COMPONENT_COUNT:
        return None
    chain_count, draw_count, size = draws.shape
    stride = max(chain_count * draw_count // max(FIT_DRAW_COUNT, FIT_DRAWS_PER_ELEMENT * size), 1)
    halves = np.array_split(draws[:, ::stride], 2, axis=1 if chain_count == 1 else 0)
    training, held_out = (half.reshape(-1, size) for half in halves)
    training_ess = min(ess / 2, len(training))
    fits = [mixture.refit(training, training_ess, EM_ITERATIONS)]
    split_count = 2 * mixture.component_count
    can_split = split_count <= MAX_COMPONENT_COUNT and training_ess > split_count * size**2
    if jump_rate < MAX_JUMP_RATE_FOR_SPLIT and can_split:
        fits.append(fits[0].split_components(rng).refit(training, training_ess, EM_ITERATIONS_AFTER_SPLIT))
    best_fit = None
    best_score = mixture.compute_log_density(held_out).mean()
    for fit in fits:
        score = fit.compute_log_density(held_out).mean()
        if score > best_score + MIN_SCORE_GAIN:
            best_fit = fit
            best_score = score
    return best_fit
