"""All convergence diagnostics of a set of chains, computed in blocks of elements.

The public functions take draws shaped (chain, draw, element), unless they state otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.diagnostics.convergence import (
    compute_interval_ess,
    compute_mcse,
    compute_moment_ess,
    compute_rank_diagnostics,
    compute_rhat,
    compute_sorted_quantile,
    compute_tail_ess,
    split_chains,
)
from bayescli.diagnostics.pareto import estimate_pareto_k
from bayescli.parallel.threads import map_in_threads

# The recommendations of Vehtari and others (2021). Below this ESS, R-hat and the ESS itself are unreliable.
RHAT_THRESHOLD = 1.01
MIN_RELIABLE_ESS = 400
# Above this number of elements, the threshold of R-hat allows for the multiple comparisons.
MAX_UNCORRECTED_SIZE = 10
# A block of this many numbers stays in the processor's cache.
BLOCK_ELEMENT_COUNT = 2**17


@dataclass
class ChainDiagnostics:
    """The convergence diagnostics, each with one value for each element."""

    rhat: Array
    ess_bulk: Array
    ess_tail: Array
    ess_mean: Array
    ess_variance: Array
    mcse: Array
    std_mcse: Array
    pareto_k: Array
    # The ESS for the mass outside the credible interval.
    ess_interval: Array
    # The MCSE of the std over the std. It is NaN for a constant element.
    relative_std_error: Array

    @property
    def ess(self) -> Array:
        """The smallest of the bulk ESS and of those for the mean and the variance, which `estimator.ess` refers to."""
        return np.fmin(self.ess_bulk, np.fmin(self.ess_mean, self.ess_variance))


def compute_rhat_threshold(element_count: int, chain_count: int) -> float:
    """Return the threshold for the largest R-hat of `element_count` elements, which is greater by chance."""
    log_count = np.log(max(element_count / MAX_UNCORRECTED_SIZE, 1))
    return 1 + (RHAT_THRESHOLD - 1) * (1 + np.sqrt(log_count / (2 * chain_count - 1)).item())


def map_element_blocks(function: Callable[[Array], Sequence[Array]], draws: Array) -> list[Array]:
    """Apply `function` to blocks of `draws`, each shaped (element, chain, draw), and concatenate its outputs."""
    spans = iter_blocks(draws.shape[2], draws.shape[0] * draws.shape[1], BLOCK_ELEMENT_COUNT)

    def process_block(span: slice) -> Sequence[Array]:
        # The first copy is contiguous, so that the transposing second copy stays in the cache.
        return function(draws[:, :, span].copy().transpose(2, 0, 1).astype(float, "C"))

    return [np.concatenate(outputs) for outputs in zip(*map_in_threads(process_block, spans), strict=True)]


def compute_min_moment_ess(draws: Array) -> Array:
    """Return the smaller of the ESS for the mean and for the variance, which need no sorting."""
    return np.fmin(*map_element_blocks(lambda block: compute_moment_ess(_clear_nonfinite_elements(block)), draws))


def diagnose_chains(draws: Array, is_independent: bool = False, level: float = 0.95) -> ChainDiagnostics:
    """Compute all diagnostics, for intervals at `level`. With `is_independent`, each ESS is the number of draws."""
    diagnose_block = _diagnose_independent_block if is_independent else partial(_diagnose_block, level=level)
    return ChainDiagnostics(*map_element_blocks(lambda block: diagnose_block(_clear_nonfinite_elements(block)), draws))


def find_minimum(values: Array, default: float = np.nan) -> float:
    """Return the smallest of `values` that is not NaN, or `default` if there is none."""
    return default if np.isnan(values).all() else float(np.nanmin(values))


def sort_pooled_draws(draws: Array) -> Array:
    """Return a sorted row of the draws of all chains for each element of `draws`, shaped (element, chain, draw)."""
    return np.sort(draws.reshape(len(draws), -1), axis=1)


def _clear_nonfinite_elements(block: Array) -> Array:
    """Treat an element that has a non-finite draw as constant, since no longer run would repair it."""
    if np.isfinite(block.sum()):
        return block
    return np.where(np.isfinite(block).all((1, 2), keepdims=True), block, 0)


def _diagnose_block(block: Array, level: float) -> list[Array]:
    ess_mean, ess_variance = compute_moment_ess(block)
    halves = split_chains(block)
    sorted_draws = sort_pooled_draws(block)
    sorted_halves = sorted_draws if halves.size == block.size else sort_pooled_draws(halves)
    rhat, ess_bulk = compute_rank_diagnostics(halves, compute_sorted_quantile(sorted_halves, 0.5))
    ess_tail = compute_tail_ess(halves, sorted_draws)
    mcse, std_mcse = compute_mcse(block, ess_mean, ess_variance)
    pareto_k = estimate_pareto_k(sorted_draws)
    ess_interval = compute_interval_ess(halves, sorted_draws, level)
    relative_error = std_mcse / (mcse * np.sqrt(ess_mean))
    return [rhat, ess_bulk, ess_tail, ess_mean, ess_variance, mcse, std_mcse, pareto_k, ess_interval, relative_error]


def _diagnose_independent_block(block: Array) -> list[Array]:
    """Diagnose independent draws, which cannot mix poorly and so need no rank normalisation."""
    sorted_draws = sort_pooled_draws(block)
    ess = np.where(sorted_draws[:, 0] < sorted_draws[:, -1], block[0].size, np.nan)
    rhat = compute_rhat(split_chains(block) - block[:, :1, :1])
    mcse, std_mcse = compute_mcse(block, ess, ess)
    relative_error = std_mcse / (mcse * np.sqrt(ess))
    return [rhat, ess, ess, ess, ess, mcse, std_mcse, estimate_pareto_k(sorted_draws), ess, relative_error]
