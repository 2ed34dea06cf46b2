"""Jumps between modes in independent blocks of elements, which connect all combinations of the blocks' values.

With n unknown signs there are 2**n modes, too many for a mixture to list. Each sign is then a block with two options.
"""

from dataclasses import dataclass, field
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.scale_matrices import to_diagonal_scale
from bayescli.solvers.optimize.axis_scan import count_affordable_axes, find_axis_minima

# In stds. An element belongs to the difference of two modes beyond the first distance, and two options of a block are
# distinct beyond the second.
MIN_DIFFERENCE = 1
MIN_OPTION_SEPARATION = 3
# In energy. An option raises the energy of the heaviest mode by less than the first, behind a barrier of the second.
MAX_OPTION_ENERGY = 12
MIN_BARRIER_HEIGHT = 0.1
# The budget of the scan for options along the axes of the heaviest mode, and that of the tests of other options.
PROBE_BUDGET_NS = 1e9
# A block with more options than this may have others that the list of modes lacks, as a periodic element has.
MAX_EXHAUSTIVE_OPTION_COUNT = 4
# The number of jumps in a cycle is that of the blocks, within these limits.
JUMP_COUNT_RANGE = 2, 32


@serialisable("block_jumps")
@dataclass
class BlockJumps(TargetKernel):
    """Maps a random subset of the blocks from their nearest options to other ones, by translation or reflection.

    The elements `indices` are sorted by block, and block k begins at `block_starts[k]`. A map that does not end nearest
    to its destination is rejected, so each accepted one is the inverse of an equally probable one.
    """

    indices: Annotated[Array, Stored("indices")]
    block_starts: Annotated[Array, Stored("block_starts")]
    option_counts: Annotated[Array, Stored("option_counts")]
    # Both are shaped (option, index). A block with fewer options than others has centres of inf.
    centres: Annotated[Array, Stored("centres")]
    widths: Annotated[Array, Stored("widths")]

    @property
    def steps_per_cycle(self) -> int:
        """The number of jumps that suits one cycle with another kernel."""
        return int(np.clip(self.block_starts.size, *JUMP_COUNT_RANGE))

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        points = state.points
        energies = state.energies
        accepted = np.zeros(state.chain_count)
        undefined_before = self.target.undefined_count
        path = []
        for _ in range(step_count):
            proposals = points.copy()
            proposals[:, self.indices], log_jacobians = self._propose(points[:, self.indices], rng)
            max_energies = energies + log_jacobians + rng.standard_exponential(state.chain_count)
            proposed_energies = self.target.evaluate(proposals, max_energies)
            is_accepted = proposed_energies < max_energies
            points = np.where(is_accepted[:, None], proposals, points)
            energies = np.where(is_accepted, proposed_energies, energies)
            accepted += is_accepted
            path.append(points)
        undefined_count = self.target.undefined_count - undefined_before
        statistics = state.statistics.add(accepted=accepted, undefined_count=undefined_count)
        return ChainState(points, energies, state.step_count + step_count, statistics), np.array(path)

    def _propose(self, values: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return new `values`, shaped (chain, index), and the log Jacobians, which are -inf for an irreversible map."""
        chain_count = len(values)
        block_count = self.block_starts.size
        block_sizes = np.diff(self.block_starts, append=self.indices.size)
        # The expected number of blocks that move is log-uniform, since coupled blocks can move only a few at a time.
        is_moved = rng.random((chain_count, block_count)) < block_count ** -rng.random((chain_count, 1)) / 2
        is_moved[np.arange(chain_count), rng.integers(block_count, size=chain_count)] = True
        sources = self._find_nearest_options(values)
        shifts = rng.integers(1, self.option_counts, sources.shape)
        destinations = (sources + is_moved * shifts) % self.option_counts
        columns = np.arange(self.indices.size)
        old = np.repeat(sources, block_sizes, axis=1), columns
        new = np.repeat(destinations, block_sizes, axis=1), columns
        ratios = self.widths[new] / self.widths[old]
        orientations = np.where(rng.random((chain_count, 1)) < 0.5, -1, 1)
        mapped = self.centres[new] + orientations * ratios * (values - self.centres[old])
        mapped = np.where(np.repeat(is_moved, block_sizes, axis=1), mapped, values)
        is_reversible = (self._find_nearest_options(mapped) == destinations).all(axis=1)
        return mapped, np.where(is_reversible, np.log(ratios).sum(axis=1), -np.inf)

    def _find_nearest_options(self, values: Array) -> Array:
        """Return the index of the nearest option, shaped (chain, block)."""
        squared_distances = ((values[:, None] - self.centres) / self.widths) ** 2
        return np.add.reduceat(squared_distances, self.block_starts, axis=2).argmin(axis=1)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return 60 * NUMPY_CALL_NS + 20 * chain_count * self.centres.size + self.estimate_evaluation_cost(chain_count)


@dataclass
class _Block:
    """The elements `indices`, with their centres and widths in each option. The first is the heaviest mode's."""

    indices: Array
    centres: list[Array] = field(default_factory=list)
    widths: list[Array] = field(default_factory=list)

    def has_option(self, point: Array) -> bool:
        """Return whether the block's elements of `point` are near one of its options."""
        distances = abs(point[self.indices] - self.centres) / self.widths
        return bool((distances < MIN_OPTION_SEPARATION).all(axis=1).any())


class ModeBlocks:
    """The disjoint sets of elements that can each take other values in the heaviest mode of `mixture`."""

    def __init__(self, target: Objective, mixture: Mixture) -> None:
        self._target = target
        means = mixture.means
        stds = np.array([to_diagonal_scale(scale_matrix).stds for scale_matrix in mixture.scale_matrices])
        heaviest = mixture.weights.argmax()
        self._origin = means[heaviest]
        self._origin_stds = stds[heaviest]
        self._origin_value = target.evaluate(self._origin[None])[0]
        self._remaining_test_count = PROBE_BUDGET_NS / (2 * target.program.cost_ns + 50 * NUMPY_CALL_NS)
        self._blocks: list[_Block] = []
        # The block of each element that has one.
        self._owners: dict[int, _Block] = {}
        distances = abs(means - self._origin) / np.minimum(stds, self._origin_stds)
        order = np.argsort((distances > MIN_DIFFERENCE).sum(axis=1), kind="stable")
        self._add_single_elements(means[order], stds[order], distances[order])
        are_combinations = [
            self._add_mode(means[index], stds[index], np.flatnonzero(distances[index] > MIN_DIFFERENCE))
            for index in order
        ]
        option_counts = [len(block.centres) for block in self._blocks]
        self.count = len(self._blocks)
        # Whether the modes are evidently the combinations of the options, so that the jumps reach unlisted ones too.
        self.spans_modes = (
            self.count > 1 and all(are_combinations) and max(option_counts) <= MAX_EXHAUSTIVE_OPTION_COUNT
        )

    def _add_single_elements(self, means: Array, stds: Array, distances: Array) -> None:
        """Try each element at its value in each mode, and at the local minima along its axis."""
        origin = self._origin
        rows, columns = np.nonzero(distances > MIN_OPTION_SEPARATION)
        cells = np.round((means[rows, columns] - origin[columns]) / self._origin_stds[columns])
        for first in np.sort(np.unique(np.column_stack([columns, cells]), axis=0, return_index=True)[1]):
            self._try_option(columns[[first]], means[rows[first]], stds[rows[first]])
        if self._target.numerical_error.black_boxes:
            return
        indices = np.arange(min(origin.size, count_affordable_axes(self._target, PROBE_BUDGET_NS)))
        minima = find_axis_minima(self._target, origin, self._origin_stds, indices)
        for index, position, value in zip(minima.indices, minima.positions, minima.values, strict=True):
            if value < self._origin_value + MAX_OPTION_ENERGY:
                self._try_option(np.array([index]), np.full(origin.size, position), self._origin_stds)

    def _add_mode(self, mean: Array, stds: Array, differing_indices: Array) -> bool:
        """Add the options that the mode `mean` needs, and return whether it is then a combination of options."""
        indices = differing_indices.tolist()
        blocks = {
            int(self._owners[index].indices[0]): self._owners[index] for index in indices if index in self._owners
        }
        index_sets = [block.indices for block in blocks.values()]
        unowned_indices = np.array([index for index in indices if index not in self._owners], int)
        if unowned_indices.size:
            index_sets.append(unowned_indices)
        outcomes = [self._try_option(index_set, mean, stds) for index_set in index_sets]
        return all(outcomes)

    def _try_option(self, indices: Array, point: Array, stds: Array) -> bool:
        """Add the elements `indices` of `point` as an option if it is a new one. Return whether it is now covered."""
        new_block = _Block(indices, [self._origin[indices]], [self._origin_stds[indices]])
        block = self._owners.get(int(indices[0]), new_block)
        if block.has_option(point):
            return True
        self._remaining_test_count -= 1
        if self._remaining_test_count < 0:
            return False
        trials = np.tile(self._origin, (2, 1))
        trials[:, indices] += np.outer([1, 0.5], point[indices] - self._origin[indices])
        value, midpoint_value = self._target.evaluate(trials) - self._origin_value
        # A midpoint between the options of a periodic element can be another option.
        has_barrier = block is not new_block or midpoint_value > max(value, 0) + MIN_BARRIER_HEIGHT
        if not (value < MAX_OPTION_ENERGY and has_barrier):
            return False
        block.centres.append(point[indices])
        block.widths.append(stds[indices])
        if block is new_block:
            self._blocks.append(block)
            self._owners |= dict.fromkeys(indices.tolist(), block)
        return True

    def build_kernel(self) -> BlockJumps:
        """Return the kernel that jumps between the options. There must be at least one block."""
        blocks = self._blocks
        option_counts = np.array([len(block.centres) for block in blocks])
        paddings = [np.array([(0, option_counts.max() - count), (0, 0)]) for count in option_counts]
        pairs = list(zip(blocks, paddings, strict=True))
        return BlockJumps(
            self._target,
            indices=np.concatenate([block.indices for block in blocks]),
            block_starts=np.cumsum([0, *(block.indices.size for block in blocks[:-1])]),
            option_counts=option_counts,
            centres=np.hstack(
                [np.pad(np.array(block.centres), padding, constant_values=np.inf) for block, padding in pairs]
            ),
            widths=np.hstack([np.pad(np.array(block.widths), padding, constant_values=1) for block, padding in pairs]),
        )
