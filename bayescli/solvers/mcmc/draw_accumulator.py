"""The draws of a run in bounded memory: all of them while they fit, and then a thinned set with the moments of all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.limits import count_retained_draws, uses_single_precision
from bayescli.diagnostics.convergence import compute_ess, split_chains
from bayescli.diagnostics.summary import ChainDiagnostics, compute_min_moment_ess, diagnose_chains, map_element_blocks

# The number of blocks per chain whose means give the MCSE. It is halved for an array kept in single precision.
BLOCK_COUNT = 64
# At the first thinning, the retained draws are summed in about this many chunks, to bound the temporary arrays.
CATCH_UP_CHUNK_COUNT = 16


@serialisable("block_sums")
@dataclass
class BlockSums:
    """The running moments of all draws about `centre`, which is shaped (element,)."""

    centre: Annotated[Array, Stored("centre")]
    # The number of consecutive draws in a block. It doubles whenever the blocks are full.
    block_length: Annotated[int, Stored("block_length")]
    # The sums and the sums of squares, shaped (2, block, chain, element).
    sums: Annotated[Array, Stored("sums")]
    # The sum of outer products, for each covariance slice.
    gram_matrices: Annotated[list[Array | float], Stored("gram_matrices")]


@serialisable("accumulator_snapshot")
@dataclass(frozen=True)
class AccumulatorSnapshot:
    """The contents of a `DrawAccumulator`. It shares the accumulator's arrays."""

    draw_count: Annotated[int, Stored("draw_count")]
    stride: Annotated[int, Stored("stride")]
    # Shaped (draw, chain, element).
    retained_draws: Annotated[Array, Stored("retained_draws")]
    block_sums: Annotated[BlockSums | None, Stored("block_sums")]


class DrawAccumulator:
    """Collects draws of `size` elements from `chain_count` chains, and retains every `stride`-th in memory.

    `covariance_slices` select the elements whose covariance matrices are required. Once the draws no longer fit in
    memory, `spill` receives all of them in order. `snapshot` holds the draws of a run that is resumed. The retained
    draws must give the intervals an ESS of `interval_ess`.
    """

    def __init__(
        self,
        chain_count: int,
        size: int,
        covariance_slices: Sequence[slice],
        spill: Callable[[Array], None] | None,
        snapshot: AccumulatorSnapshot | None = None,
        interval_ess: float = 0,
    ) -> None:
        self.chain_count = chain_count
        self.size = size
        self._covariance_slices = covariance_slices
        self._spill = spill
        # The maximum number of retained draws of each chain.
        self.capacity = count_retained_draws(chain_count, size, interval_ess)
        if snapshot is None:
            dtype = np.float32 if uses_single_precision(chain_count, size, interval_ess) else float
            snapshot = AccumulatorSnapshot(0, 1, np.zeros((0, chain_count, size), dtype), None)
        self.draw_count = snapshot.draw_count
        self.stride = snapshot.stride
        self._block_sums = snapshot.block_sums
        self._retained = snapshot.retained_draws
        self._buffer = self._retained

    @property
    def snapshot(self) -> AccumulatorSnapshot:
        """The current contents, for a checkpoint."""
        return AccumulatorSnapshot(self.draw_count, self.stride, self._retained, self._block_sums)

    @property
    def retained_draws(self) -> Array:
        """The draws in memory minus `origin`, shaped (chain, draw, element)."""
        return self._retained.transpose(1, 0, 2)

    @property
    def origin(self) -> Array | float:
        """The offset that is subtracted from draws before they are rounded to single precision."""
        if self._block_sums and self._retained.dtype == np.float32:
            return self._block_sums.centre
        return 0.0

    @property
    def has_spilled(self) -> bool:
        """Whether `retained_draws` is thinned or rounded, so that the full draws went to `spill`."""
        return self._block_sums is not None

    def add(self, draws: Array) -> None:
        """Append `draws`, which are shaped (draw, chain, element)."""
        if self._retained.dtype == np.float32 and self._block_sums is None:
            self._block_sums = self._create_block_sums(draws, BLOCK_COUNT // 2)
        if self._block_sums:
            self._add_to_sums(self._block_sums, draws, self.draw_count)
        new_draws = draws[(-1 - self.draw_count) % self.stride :: self.stride]
        old_count = len(self._retained)
        if old_count + len(new_draws) > len(self._buffer):
            buffer_length = self.capacity + 2 * len(new_draws) + 8
            self._buffer = np.empty((buffer_length, self.chain_count, self.size), self._retained.dtype)
            self._buffer[:old_count] = self._retained
        self._retained = self._buffer[: old_count + len(new_draws)]
        self._retained[old_count:] = new_draws - self.origin
        self.draw_count += len(draws)
        while self.draw_count // self.stride > self.capacity:
            self._thin_retained_draws()

    def _thin_retained_draws(self) -> None:
        """Drop every other retained draw, having first summed them all if that has not been done."""
        if self._block_sums is None:
            self._block_sums = self._create_block_sums(self._retained, BLOCK_COUNT)
            chunk_length = max(self.draw_count // CATCH_UP_CHUNK_COUNT, 1)
            for start in range(0, self.draw_count, chunk_length):
                self._add_to_sums(self._block_sums, self._retained[start : start + chunk_length], start)
        for span in iter_blocks(len(self._retained) // 2, self.chain_count * self.size):
            self._retained[span] = self._retained[1::2][span]
        self._retained = self._retained[: len(self._retained) // 2]
        self.stride *= 2

    def _create_block_sums(self, draws: Array, block_count: int) -> BlockSums:
        sums = np.zeros((2, block_count, self.chain_count, self.size))
        return BlockSums(draws.mean(axis=(0, 1)), 1, sums, [0.0] * len(self._covariance_slices))

    def _add_to_sums(self, block_sums: BlockSums, draws: Array, start: int) -> None:
        """Spill `draws`, the first of which has the index `start`, and add them to `block_sums`."""
        if not len(draws):
            return
        if self._spill:
            self._spill(draws)
        sums = block_sums.sums
        block_count = sums.shape[1]
        while start + len(draws) > block_count * block_sums.block_length:
            for block in range(block_count // 2):
                sums[:, block] = sums[:, 2 * block : 2 * block + 2].sum(axis=1)
            sums[:, block_count // 2 :] = 0
            block_sums.block_length *= 2
        offsets = draws - block_sums.centre
        block_indices = np.arange(start, start + len(draws)) // block_sums.block_length
        for block in range(block_indices[0], block_indices[-1] + 1):
            members = offsets[slice(*np.searchsorted(block_indices, [block, block + 1]))]
            sums[:, block] += members.sum(axis=0), np.einsum("dce,dce->ce", members, members)
        rows = offsets.reshape(-1, self.size)
        block_sums.gram_matrices = [
            gram + rows[:, span].T @ rows[:, span]
            for gram, span in zip(block_sums.gram_matrices, self._covariance_slices, strict=True)
        ]

    def compute_moments(self) -> tuple[Array, Array, list[Array]]:
        """Return the mean and the std of all draws, and the covariance matrix of each covariance slice."""
        count = self.draw_count * self.chain_count
        if self._block_sums is None:
            pooled = self._retained.reshape(count, -1)
            covariances = [np.atleast_2d(np.cov(pooled[:, span], rowvar=False)) for span in self._covariance_slices]
            mean, std = map_element_blocks(_compute_mean_and_std, self.retained_draws)
            return mean, std, covariances
        mean_offset, mean_square = self._block_sums.sums.sum(axis=(1, 2)) / count
        bessel_factor = count / (count - 1)
        covariances = [
            bessel_factor * (gram / count - np.outer(mean_offset[span], mean_offset[span]))
            for gram, span in zip(self._block_sums.gram_matrices, self._covariance_slices, strict=True)
        ]
        std = np.sqrt(bessel_factor * np.maximum(mean_square - mean_offset**2, 0))
        return self._block_sums.centre + mean_offset, std, covariances

    def compute_moment_ess(self) -> Array:
        """Return a cheap upper bound on the ESS of each element. It is infinite once the draws are thinned."""
        return compute_min_moment_ess(self.retained_draws) if self.stride == 1 else np.full(1, np.inf)

    def compute_diagnostics(self, is_independent: bool, level: float) -> ChainDiagnostics:
        """Return the diagnostics of all draws, for intervals at `level`.

        After thinning, the MCSEs come from the block means, and the bulk and tail ESS are scaled by the smaller of the
        gains in the ESS of the mean and of the variance. The intervals come from the retained draws, as does their ESS.
        """
        diagnostics = diagnose_chains(self.retained_draws, is_independent, level)
        if self._block_sums is None or self.stride == 1:
            return diagnostics
        mean, std, _ = self.compute_moments()
        thinned_errors = np.array([diagnostics.mcse, diagnostics.std_mcse])
        block_errors = self._estimate_block_errors(self._block_sums, mean, std)
        gains = np.full((2, self.size), float(self.stride))
        if not is_independent:
            # Except for antithetic steps, thinning cannot raise the ESS, or lower it by more than the stride.
            gains = np.clip(np.nan_to_num((thinned_errors / block_errors) ** 2, nan=1), 1, self.stride)
        # An extreme draw that thinning has dropped is still in the moments, and only the block means show its effect.
        mcse, std_mcse = np.fmax(thinned_errors / np.sqrt(gains), block_errors)
        min_gain = gains.min(axis=0)
        return replace(
            diagnostics,
            ess_bulk=diagnostics.ess_bulk * min_gain,
            ess_tail=diagnostics.ess_tail * min_gain,
            ess_mean=diagnostics.ess_mean * gains[0],
            ess_variance=diagnostics.ess_variance * gains[1],
            mcse=mcse,
            std_mcse=std_mcse,
            relative_std_error=np.where(np.isnan(diagnostics.ess_mean), np.nan, std_mcse / std),
        )

    def _estimate_block_errors(self, block_sums: BlockSums, mean: Array, std: Array) -> Array:
        """Return the MCSE of the `mean` and of the `std` of all draws by batch means, shaped (2, element)."""
        block_length = block_sums.block_length
        sums, squares = block_sums.sums[:, : self.draw_count // block_length].transpose(0, 2, 1, 3)
        # Up to a constant, these are the sums of squares about the mean.
        centred_squares = 2 * (block_sums.centre - mean) * sums
        centred_squares += squares
        mean_mcse = map_element_blocks(_compute_mean_mcse, sums)[0] / block_length
        std_mcse = map_element_blocks(_compute_mean_mcse, centred_squares)[0] / (block_length * (2 * std))
        return np.where(std > 0, [mean_mcse, std_mcse], 0)


def _compute_mean_and_std(draws: Array) -> list[Array]:
    return [draws.mean(axis=(1, 2)), draws.std(axis=(1, 2), ddof=1)]


def _compute_mean_mcse(series: Array) -> list[Array]:
    return [series.std(axis=(1, 2), ddof=1) / np.sqrt(compute_ess(split_chains(series)))]
