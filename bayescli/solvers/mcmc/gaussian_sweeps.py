"""Gibbs kernels that draw the latent weights, and then update the conditionally Gaussian unknowns."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, override

import numpy as np

from bayescli.checkpoint.serialisation import Stored, serialisable
from bayescli.core.arrays import Array, iter_blocks
from bayescli.parallel.threads import use_single_scipy_thread
from bayescli.solvers.mcmc.conditional_gaussian import (
    MAX_DENSE_SIZE,
    ConditionalGaussian,
    KroneckerPrecision,
    WeightedDiagonals,
)
from bayescli.solvers.mcmc.kernel import NUMPY_CALL_NS, ChainState, TargetKernel

# In a block update, the new offset from the conditional mean has minus this correlation with the old one.
BLOCK_OVERRELAXATION = 0.8
# The relaxation parameter of the sweeps over pixels. 1 would be plain Gibbs sampling, and 2 a reflection.
SOR_OMEGA = 1.85
# The banded systems of several chains are joined end to end up to this many operations, to save calls. Wide bands
# would spend too much on the zeros between the chains.
MAX_JOINED_OPERATIONS = 10**6


@dataclass(frozen=True)
class ChainScaling:
    """How the conditional density of each chain differs from that of the target, because of unknown scales."""

    # The conditional energy is divided by these, which are shaped (chain, 1).
    temperatures: Array
    # These are added to the linear coefficients `rhs`, shaped (chain, element). Only a bounded target has them.
    rhs_changes: Array | None = None


@dataclass
class ConditionalSweep(TargetKernel):
    """A Gibbs kernel for a target that is a scale mixture of Gaussians."""

    @cached_property
    def conditional(self) -> ConditionalGaussian:
        """The target conditional on the weights."""
        return ConditionalGaussian(self.target)

    @abstractmethod
    def update_points(
        self,
        points: Array,
        arguments: Array,
        weights: Array,
        step: int,
        rng: np.random.Generator,
        scaling: ChainScaling,
    ) -> Array:
        """Return new points, by a transition that leaves the distribution conditional on `weights` invariant.

        `arguments` are those of the weighted terms at `points`, and `step` is the index of the step.
        """

    def limit_threads(self) -> AbstractContextManager[object]:
        """Return the context in which `update_points` is to be called."""
        return nullcontext()

    @override
    def advance(self, state: ChainState, rng: np.random.Generator, step_count: int) -> tuple[ChainState, Array]:
        points = state.points
        path = np.empty((step_count, *points.shape))
        scaling = ChainScaling(np.ones((len(points), 1)))
        with self.limit_threads():
            for index in range(step_count):
                arguments = self.conditional.compute_arguments(points)
                weights = self.conditional.draw_weights(arguments, rng)
                points = self.update_points(points, arguments, weights, state.step_count + index, rng, scaling)
                path[index] = points
        points = path[-1].copy()
        statistics = state.statistics.add(accepted=np.full(state.chain_count, step_count))
        return ChainState(points, self.target.evaluate(path[-1]), state.step_count + step_count, statistics), path


def measure_bandwidth(matrix: Array) -> int:
    """Return the greatest distance of a nonzero entry of `matrix` from the main diagonal."""
    return int(abs(np.subtract(*np.nonzero(matrix))).max(initial=0))


def _extract_lower_band(matrix: Array, width: int) -> Array:
    """Return `width` diagonals of `matrix` in the transpose of LAPACK's lower band storage."""
    columns = np.arange(len(matrix))[:, None]
    return np.pad(matrix, [(0, width), (0, 0)])[columns + np.arange(width), columns]


@serialisable("block_sweep")
@dataclass
class BlockSweep(ConditionalSweep):
    """Updates all elements at once by a banded Cholesky factorisation, with over-relaxation (Adler, 1981)."""

    @cached_property
    def _gaussian_band(self) -> Array:
        """The precision of the Gaussian terms, in a band that is wide enough for the weighted terms too."""
        conditional = self.conditional
        weighted_bandwidth = conditional.diagonal_offsets.max()
        if conditional.size <= MAX_DENSE_SIZE:
            bandwidth = max(measure_bandwidth(conditional.precision), weighted_bandwidth)
            return _extract_lower_band(conditional.precision, 1 + bandwidth)
        pattern, contributions = conditional.system.sparse_contributions
        rows, columns = pattern.tocoo().coords
        values = np.power(conditional.system.scales, -2.0) @ contributions
        band = np.zeros((conditional.size, 1 + max((rows - columns).max(), weighted_bandwidth)))
        is_lower = rows >= columns
        band[columns[is_lower], (rows - columns)[is_lower]] = values[is_lower]
        return band

    @cached_property
    def _weighted_diagonals(self) -> WeightedDiagonals:
        return WeightedDiagonals(self.conditional.matrix, self.conditional.diagonal_offsets)

    @override
    def limit_threads(self) -> AbstractContextManager[object]:
        return use_single_scipy_thread()

    @override
    def update_points(
        self,
        points: Array,
        arguments: Array,
        weights: Array,
        step: int,
        rng: np.random.Generator,
        scaling: ChainScaling,
    ) -> Array:
        from scipy.linalg.lapack import dpbtrf, dtbtrs

        size, width = self._gaussian_band.shape
        updated = points.copy()
        diagonals = self._weighted_diagonals(weights).mT
        rhs = (1 + BLOCK_OVERRELAXATION) * self.conditional.compute_conditional_rhs(weights)
        noise = np.sqrt((1 - BLOCK_OVERRELAXATION**2) * scaling.temperatures) * rng.standard_normal(points.shape)
        for span in iter_blocks(len(points), size * width**2, MAX_JOINED_OPERATIONS):
            bands = self._gaussian_band[None].repeat(len(points[span]), axis=0)
            bands[:, :, self.conditional.diagonal_offsets] += diagonals[span]
            factor, error_code = dpbtrf(bands.reshape(-1, width).T, lower=1, overwrite_ab=1)
            # Skipping the update keeps the invariance, because failure depends on the weights and not on the point.
            if error_code:
                continue
            white = dtbtrs(factor, rhs[span].ravel(), "L")[0] + noise[span].ravel()
            updated[span] = dtbtrs(factor, white, "L", "T")[0].reshape(-1, size) - BLOCK_OVERRELAXATION * points[span]
        return updated

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        size, width = self._gaussian_band.shape
        factorisation_ns = size * (150 + 6 * width + width**2 / 10)
        chain_ns = factorisation_ns + 50 * self.conditional.weight_count + self.conditional.product_count / 2
        return 80 * NUMPY_CALL_NS + chain_count * chain_ns


@serialisable("image_sweep")
@dataclass
class ImageSweep(ConditionalSweep):
    """Stochastic successive over-relaxation (Adler, 1981). Each row of pixels is one banded triangular solve."""

    row_count: Annotated[int, Stored("row_count")]

    @property
    def _column_count(self) -> int:
        return self.conditional.size // self.row_count

    @cached_property
    def kronecker_precision(self) -> KroneckerPrecision | None:
        """The precision of the Gaussian terms, or None if the target lacks the structure that this kernel needs."""
        if not set(self.conditional.diagonal_offsets) <= {0, 1, self._column_count}:
            return None
        return self.conditional.find_kronecker_precision((self.row_count, self._column_count))

    @cached_property
    def _weighted_diagonals(self) -> WeightedDiagonals:
        return WeightedDiagonals(self.conditional.matrix, np.array([0, 1, self._column_count]))

    @cached_property
    def _band_structure(self) -> tuple[int, Array]:
        """The bandwidth of the row factor, and the lower band of the column factor."""
        precision = self.kronecker_precision
        assert precision
        width = 1 + max(measure_bandwidth(precision.column_factor), 1)
        return measure_bandwidth(precision.row_factor), _extract_lower_band(precision.column_factor, width)

    @override
    def update_points(
        self,
        points: Array,
        arguments: Array,
        weights: Array,
        step: int,
        rng: np.random.Generator,
        scaling: ChainScaling,
    ) -> Array:
        from scipy.linalg.lapack import dtbtrs

        precision = self.kronecker_precision
        assert precision
        row_bandwidth, column_band = self._band_structure
        chain_count = len(points)
        shape = precision.diagonal.shape
        images = points.reshape(chain_count, *shape)
        row_scales = precision.row_factor.diagonal()[:, None]
        # The entries of the weighted precision for each pixel itself, and for its neighbours to the right and below.
        diagonal, right, below = self._weighted_diagonals(weights).reshape(chain_count, 3, *shape).swapaxes(0, 1)
        diagonal = diagonal + (precision.diagonal + row_scales * precision.column_factor.diagonal())
        residuals = (
            self.conditional.compute_rhs(weights * arguments).reshape(images.shape)
            - precision.row_factor @ images @ precision.column_factor
            - precision.diagonal * images
        )
        residuals += np.sqrt((2 / SOR_OMEGA - 1) * scaling.temperatures[..., None] * diagonal) * rng.standard_normal(
            images.shape
        )
        # Dividing the equations of each row by its scale leaves most of the band the same for all rows.
        residuals = _join_chains(residuals / row_scales)
        diagonal = _join_chains(diagonal / (SOR_OMEGA * row_scales))
        right = _join_chains(right / row_scales + column_band[:, 1])
        below = _join_chains(below / np.roll(row_scales, -1, 0))
        band = np.tile(column_band, (chain_count, 1)).T
        row_couplings = precision.row_factor / row_scales
        updates = np.empty(residuals.shape)
        for row, residual in enumerate(residuals):
            if row:
                residual -= below[row - 1] * updates[row - 1]
            first_coupled = max(row - row_bandwidth, 0)
            if first_coupled < row:
                coupled = row_couplings[row, first_coupled:row] @ updates[first_coupled:row]
                residual -= (coupled.reshape(chain_count, -1) @ precision.column_factor).ravel()
            band[0] = diagonal[row]
            band[1] = right[row]
            updates[row] = dtbtrs(band, residual, "L", overwrite_b=1)[0]
        return points + updates.reshape(self.row_count, chain_count, -1).swapaxes(0, 1).reshape(points.shape)

    @override
    def estimate_step_cost(self, chain_count: int) -> float:
        return self.row_count * 15 * NUMPY_CALL_NS + chain_count * self.target.size * (130 + self.row_count / 4)


def _join_chains(images: Array) -> Array:
    """Rearrange `images` from (chain, row, column) to (row, chain * column)."""
    return np.ascontiguousarray(images.swapaxes(0, 1)).reshape(images.shape[1], -1)
