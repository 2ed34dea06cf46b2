"""Rank-normalised split R-hat, effective sample sizes (ESS) and Monte Carlo standard errors (MCSE).

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), which ArviZ also implements.
Arrays of draws are shaped (element, chain, draw). Each result has one value for each element, and R-hat and the ESS
are NaN for an element that is constant.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bayescli.core.arrays import Array

# The chain axis and the draw axis.
POOLED_AXES = (1, 2)
# Autocorrelations up to this lag are direct sums. Only an element that needs more pays for a Fourier transform.
DIRECT_LAG_COUNT = 20
# The probabilities of the quantiles that define the tail ESS.
TAIL_PROBABILITIES = 0.05, 0.95
# The table of the normal distribution function spans these scores, and is accurate to about 1e-6.
MAX_TABULATED_SCORE = 6.5
SCORE_TABLE_SIZE = 8193
# A Fourier transform is fast if its length is one of these times a power of 2.
FAST_ODD_FACTORS = 1, 3, 5, 9, 15


def split_chains(draws: Array) -> Array:
    """Return the first and the second half of each chain as separate chains. An odd middle draw is dropped."""
    half_length = draws.shape[2] // 2
    return np.concatenate([draws[:, :, :half_length], draws[:, :, -half_length:]], axis=1)


def compute_normal_scores(centred: Array) -> Array:
    """Replace each draw by the normal quantile of its rank among all chains. Ties get their mean rank."""
    count = centred[0].size
    table = _tabulate_scores_by_half_rank(count)
    # The low bits of each draw are replaced by its index, because a sort is three times as fast as an argsort.
    index_mask = 2 ** count.bit_length() - 1
    keys = centred.reshape(-1, count).view(np.int64) & ~index_mask | np.arange(count)
    keys.view(float).sort()
    flat_indices = (keys & index_mask) + count * np.arange(len(keys))[:, None]
    sorted_scores = np.tile(table[::2], len(keys))
    keys |= index_mask
    ties = np.flatnonzero(keys[:, 1:] == keys[:, :-1])
    if ties.size:
        # These become the flat indices in `keys` of the draws that equal their successors.
        ties += ties // (count - 1)
        run_starts = ties[np.diff(ties, prepend=-2) > 1]
        run_ends = ties[np.diff(ties, append=keys.size + 1) > 1] + 1
        run_scores = table[run_starts % count + run_ends % count]
        sorted_scores[run_ends] = run_scores
        sorted_scores[ties] = np.repeat(run_scores, run_ends - run_starts)
    scores = np.empty(keys.size)
    scores[flat_indices.ravel()] = sorted_scores
    return scores.reshape(centred.shape)


@lru_cache(1)
def _tabulate_scores_by_half_rank(count: int) -> Array:
    """Return Blom's normal scores for the ranks 1, 1.5, ..., `count`."""
    return _interpolate_normal_quantiles((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _interpolate_normal_quantiles(probabilities: Array) -> Array:
    # Importing SciPy's exact function takes longer than most runs take to sample.
    scores = np.linspace(-MAX_TABULATED_SCORE, MAX_TABULATED_SCORE, SCORE_TABLE_SIZE)
    cumulative = np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in scores.tolist()])
    return np.interp(probabilities, cumulative, scores)


def compute_rhat(halves: Array) -> Array:
    """Return R-hat of split chains. They must be centred near 0, because their squares are summed directly."""
    length = halves.shape[2]
    means = halves.mean(axis=2)
    within_variance = (np.vecdot(halves, halves) - length * means**2).mean(axis=1) / (length - 1)
    return np.sqrt((length - 1) / length + means.var(axis=1, ddof=1) / within_variance)


def compute_ess(halves: Array) -> Array:
    """Return the ESS for the mean of split chains, by the initial monotone sequence estimator of Geyer (1992)."""
    _, chain_count, length = halves.shape
    means = halves.mean(axis=2)
    correlations = _compute_autocorrelations(halves - means[..., None], means.var(axis=1, ddof=1))
    last_pair = min(max((length - 3) // 2, 0), correlations.shape[1] // 2 - 1)
    even_lags = correlations[:, : 2 * last_pair + 1 : 2]
    pair_sums = even_lags + correlations[:, 1 : 2 * last_pair + 2 : 2]
    # The sequence is truncated at the first pair whose sum is not positive.
    is_nonpositive = pair_sums <= 0
    stops = np.where(is_nonpositive.any(axis=1), is_nonpositive.argmax(axis=1), last_pair)[:, None]
    monotone_sum = np.where(np.arange(last_pair + 1) < stops, np.minimum.accumulate(pair_sums, axis=1), 0).sum(axis=1)
    final_even = np.take_along_axis(even_lags, stops, 1)[:, 0]
    final_pair = np.take_along_axis(pair_sums, stops, 1)[:, 0]
    autocorrelation_time = 2 * monotone_sum - 1 + np.where(final_pair >= 0, final_even, np.maximum(final_even, 0))
    draw_count = chain_count * length
    ess = draw_count / np.maximum(autocorrelation_time, 1 / np.log10(draw_count))
    return np.where((halves != halves[:, :1, :1]).any(axis=POOLED_AXES), ess, np.nan)


def _compute_autocorrelations(centred: Array, between_variance: Array) -> Array:
    """Return autocorrelations shaped (element, lag), at least up to the first pair whose sum is not positive."""
    size, chain_count, length = centred.shape
    if length <= 2 * DIRECT_LAG_COUNT:
        return _normalise_lag_sums(_sum_all_lags(centred), between_variance, chain_count, length)
    # With zeros after each chain, one dot product serves all the chains.
    padded = np.zeros((size, chain_count, length + DIRECT_LAG_COUNT))
    padded[..., :length] = centred
    rows = padded.reshape(size, -1)
    shifted = sliding_window_view(rows, rows.shape[1] - DIRECT_LAG_COUNT, axis=1)[:, :DIRECT_LAG_COUNT]
    short_lags = _normalise_lag_sums(np.vecdot(shifted, shifted[:, :1]), between_variance, chain_count, length)
    is_slow = (short_lags[:, ::2] + short_lags[:, 1::2] > 0).all(axis=1)
    if not is_slow.any():
        return short_lags
    correlations = np.pad(short_lags, [(0, 0), (0, length - DIRECT_LAG_COUNT)])
    lag_sums = _sum_all_lags(centred[is_slow])
    correlations[is_slow] = _normalise_lag_sums(lag_sums, between_variance[is_slow], chain_count, length)
    return correlations


def _sum_all_lags(centred: Array) -> Array:
    """Return the sums of lagged products over all chains, for every lag, by the Fourier transform."""
    length = centred.shape[2]
    padded_length = _find_fast_length(2 * length)
    spectrum = np.fft.rfft(centred, padded_length).view(float)
    power = np.einsum("ecf,ecf->ef", spectrum, spectrum)
    return np.fft.irfft(power[:, ::2] + power[:, 1::2], padded_length)[:, :length]


def _normalise_lag_sums(lag_sums: Array, between_variance: Array, chain_count: int, length: int) -> Array:
    """Convert sums of lagged products to autocorrelations that include the variance between the chains."""
    covariances = lag_sums / (length * chain_count)
    within_variance = covariances[:, :1] * length / (length - 1)
    correlations = 1 - (within_variance - covariances) / (covariances[:, :1] + between_variance[:, None])
    correlations[:, 0] = 1
    return correlations


def _find_fast_length(min_length: int) -> int:
    return min(factor << max(int(np.ceil(np.log2(min_length / factor))), 0) for factor in FAST_ODD_FACTORS)


def compute_moment_ess(draws: Array) -> tuple[Array, Array]:
    """Return the ESS for the mean and the ESS for the variance."""
    halves = split_chains(draws)
    return compute_ess(halves), compute_ess((halves - draws.mean(axis=POOLED_AXES, keepdims=True)) ** 2)


def compute_rank_diagnostics(halves: Array, median: Array) -> tuple[Array, Array]:
    """Return the greater of the rank-normalised and the folded R-hat, and the bulk ESS, of split chains."""
    # Adding 0 turns -0 into 0, which the bitwise comparison of ties would otherwise tell apart.
    centred = halves - median[:, None, None] + 0.0
    scores = compute_normal_scores(centred)
    folded_scores = compute_normal_scores(abs(centred))
    return np.fmax(compute_rhat(scores), compute_rhat(folded_scores)), compute_ess(scores)


def compute_sorted_quantile(sorted_draws: Array, probability: float) -> Array:
    """Return what `numpy.quantile` would for each row of `sorted_draws`, without sorting them again."""
    index, fraction = divmod(probability * (sorted_draws.shape[1] - 1), 1)
    return np.quantile(sorted_draws[:, int(index) : int(index) + 2], fraction, axis=1)


def compute_tail_ess(halves: Array, sorted_draws: Array) -> Array:
    """Return the smaller ESS of the two tail quantiles. `sorted_draws` has a row of pooled draws for each element."""
    quantiles = (compute_sorted_quantile(sorted_draws, probability) for probability in TAIL_PROBABILITIES)
    return np.fmin(*(compute_ess((halves <= quantile[:, None, None]).astype(float)) for quantile in quantiles))


def compute_interval(sorted_draws: Array, level: float) -> list[Array]:
    """Return the lower and the upper limit of the equal-tailed interval at `level` of each row of `sorted_draws`."""
    return [compute_sorted_quantile(sorted_draws, probability) for probability in ((1 - level) / 2, (1 + level) / 2)]


def compute_interval_ess(halves: Array, sorted_draws: Array, level: float) -> Array:
    """Return the ESS for the mass outside the interval at `level`. It is NaN if no draw is outside."""
    lower, upper = compute_interval(sorted_draws, level)
    return compute_ess(((halves < lower[:, None, None]) | (halves > upper[:, None, None])).astype(float))


def compute_mcse(draws: Array, ess_mean: Array, ess_variance: Array) -> tuple[Array, Array]:
    """Return the MCSE of the mean and that of the std. Both are 0 for a constant element."""
    count = draws[0].size
    squares = (draws - draws.mean(axis=POOLED_AXES, keepdims=True)).reshape(len(draws), -1) ** 2
    variance = squares.mean(axis=1)
    relative_squares = squares / variance[:, None] - 1
    # The squared relative error of the variance.
    squared_error = np.vecdot(relative_squares, relative_squares) / count / ess_variance
    mean_mcse = np.sqrt(variance * count / (count - 1) / ess_mean)
    std_mcse = np.sqrt(variance * squared_error) / 2
    return np.where(np.isnan(ess_mean), 0, mean_mcse), np.where(np.isnan(ess_variance), 0, std_mcse)
