"""Covariances that are defined by a stationary correlation function, on a grid or between scattered points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, override

import numpy as np

from bayescli.core.arrays import Array, Shape, iter_blocks
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.core.thresholds import DENSE_ENTRIES_PER_NS
from bayescli.covariance.base import Covariance
from bayescli.covariance.dense import compute_nugget, from_covariance
from bayescli.geometry.grid import Grid
from bayescli.linalg.bases import count_fft_workers
from bayescli.linalg.operators import SelectionOperator
from bayescli.parallel.threads import map_in_threads

# The cost of filtering by FFT, in nanoseconds for each cell of the periodic grid.
FFT_FILTER_NS_PER_CELL = 25
# On a grid with more elements than this, products use the FFT.
MAX_DENSE_MATVEC_SIZE = 1000
# Above this many elements, draws on a grid use circulant embedding, and products between points store no matrix.
MAX_STORED_SIZE = 4000
# The cost estimate of a product between points assumes that at most this many rows are needed.
_MAX_COSTED_ROW_COUNT = 1e4
# The number of entries that each thread evaluates at a time.
_BLOCK_ELEMENT_COUNT = 2**16
# The fraction of the variance by which draws from a circulant embedding may be wrong.
_MAX_EMBEDDING_ERROR = 1e-6
# The lengths of the periodic grid that are tried, as multiples of the true grid, and the cell count that ends them.
_EMBEDDING_FACTORS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 256)
_MAX_EMBEDDING_SIZE = 2e7
# The Matérn correlation underflows to 0 long before this argument. Clipping to it avoids inf * 0.
_MAX_MATERN_ARGUMENT = 1e8
# For these orders the Matérn correlation is a polynomial times exp(-z). The highest power comes first.
_MATERN_POLYNOMIALS = {0.5: [1.0], 1.5: [1.0, 1.0], 2.5: [1 / 3, 1.0, 1.0]}


def build_matern_correlation(nu: float) -> Callable[[Array], Array]:
    """Return the Matérn correlation 2^(1-nu) z^nu K_nu(z) / Γ(nu) as a function of r, where z = √(2 nu) r."""
    polynomial = _MATERN_POLYNOMIALS.get(nu)

    def compute_correlation(r: Array) -> Array:
        z = np.minimum(math.sqrt(2 * nu) * r, _MAX_MATERN_ARGUMENT)
        if polynomial:
            return np.polyval(polynomial, z) * np.exp(-z)
        from scipy.special import kve

        log_correlation = (1 - nu) * math.log(2) - math.lgamma(nu) + nu * np.log(z) + np.log(kve(nu, z)) - z
        # The Bessel function overflows at and near z = 0, where this approximation is accurate.
        near_zero = np.exp(-(z**2) / (4 * max(nu - 1, 1)))
        return np.where(np.isfinite(log_correlation), np.exp(log_correlation), near_zero)

    return compute_correlation


def compute_squared_exponential(r: Array) -> Array:
    """Return the correlation exp(-r² / 2)."""
    return np.exp(-(r**2) / 2)


@dataclass(eq=False)
class KernelCovariance(Covariance):
    """The covariance Γ[i, j] = `std`[i] `std`[j] `correlation`(r), where r is the distance in units of `length`.

    A large kernel is applied without forming its matrix. Only whitening needs the matrix and its factorisation.
    """

    correlation: Callable[[Array], Array]
    # One correlation length for each axis.
    length: Array
    # A grid, or the coordinates of the elements, shaped (size, dimension).
    geometry: Grid | Array
    std: Array
    # The grid cells that hold the elements, or None if all do.
    cell_indices: Array | None = None
    # The spec key that errors refer to.
    role: str = "prior"
    # Whether bounds rule out the non-centred parameterisation, so that the kernel must be invertible.
    must_invert: bool = False

    def __post_init__(self) -> None:
        self.size = len(self.std)
        self.uses_fft = isinstance(self.geometry, Grid) and self.size > MAX_DENSE_MATVEC_SIZE
        self._uses_circulant_embedding = self.uses_fft and self.size > MAX_STORED_SIZE
        self._factorised: Covariance | None = None

    def with_length(self, length: float) -> KernelCovariance:
        """Return the same kernel with one correlation length for all axes."""
        return replace(self, length=np.full(self.length.shape, length))

    @property
    def grid(self) -> Grid:
        """The grid of a kernel that is not defined between scattered points."""
        assert isinstance(self.geometry, Grid)
        return self.geometry

    @cached_property
    def points(self) -> Array:
        """The coordinates of the elements, shaped (size, dimension)."""
        if not isinstance(self.geometry, Grid):
            return self.geometry
        return self.geometry.select_cells(self.cell_indices).points

    def compute_block(self, rows: Array, columns: Array) -> Array:
        """Return the entries of Γ at the indices `rows` and `columns`, shaped (row, column)."""
        check_shape((len(rows), len(columns)))
        entries = np.empty((len(rows), len(columns)))
        column_coordinates = (self.points[columns] / self.length).T.copy()

        def fill_rows(span: slice) -> None:
            row_coordinates = (self.points[rows[span]] / self.length).T
            axes = zip(row_coordinates, column_coordinates, strict=True)
            distances = np.sqrt(sum((row_axis[:, None] - column_axis) ** 2 for row_axis, column_axis in axes))
            entries[span] = self.correlation(distances) * self.std[rows[span], None] * self.std[columns]

        map_in_threads(fill_rows, iter_blocks(len(rows), len(columns), _BLOCK_ELEMENT_COUNT))
        return entries

    def compute_cholesky_factors(self, lengths: Array) -> Array:
        """Return the Cholesky factor of Γ for each of `lengths`, shaped (length, size, size).

        A nugget just above rounding error makes the factor exist for the smoothest kernel.
        """
        distances, distance_indices = self._unique_distances
        correlations = self.correlation(distances / lengths[:, None])
        matrices = correlations[:, distance_indices.reshape(self.size, self.size)]
        return self.std[:, None] * np.linalg.cholesky(matrices + compute_nugget(self.size) * np.eye(self.size))

    def compute_circulant_spectrum(self) -> Array:
        """Return the eigenvalues of the optimal circulant approximation (Chan, 1988) on the kernel's grid.

        They are the diagonal of Γ in the Fourier basis. All elements must have the same `std`.
        """
        shape = self.grid.shape
        lags = [np.arange(1 - length, length) for length in shape]
        entries = self.compute_lag_correlations(lags)
        for axis, (length, lag) in enumerate(zip(shape, lags, strict=True)):
            tapered = np.moveaxis(entries, axis, -1) * (1 - abs(lag) / length)
            tapered[..., length:] += tapered[..., : length - 1]
            entries = np.moveaxis(tapered[..., length - 1 :], -1, axis)
        return self.std[0] ** 2 * np.maximum(np.fft.fftn(entries).real.ravel(), 0)

    @override
    def whiten(self, x: Array) -> Array:
        return self._get_invertible().whiten(x)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self._get_invertible().whiten_adjoint(w)

    @override
    def colour(self, z: Array) -> Array:
        if not self._uses_circulant_embedding:
            return self.factorised.colour(z)
        padded_shape, root_spectrum = self._root_embedding
        return self._crop(apply_fft_filter(z.reshape(z.shape[:-1] + padded_shape), root_spectrum, padded_shape))

    @override
    def colour_adjoint(self, x: Array) -> Array:
        if not self._uses_circulant_embedding:
            return self.factorised.colour_adjoint(x)
        padded_shape, root_spectrum = self._root_embedding
        return apply_fft_filter(self._pad(x, padded_shape), root_spectrum, padded_shape).reshape(*x.shape[:-1], -1)

    @property
    @override
    def log_determinant(self) -> float:
        return self._get_invertible().log_determinant

    @property
    @override
    def latent_size(self) -> int:
        return math.prod(self._root_embedding[0]) if self._uses_circulant_embedding else self.factorised.latent_size

    @property
    @override
    def factorised(self) -> Covariance:
        if self._factorised is None:
            self._factorised = from_covariance(self._matrix, self.must_invert)
        return self._factorised

    @property
    @override
    def can_whiten(self) -> bool:  # type: ignore[override]
        return self.factorised.can_whiten

    @property
    @override
    def is_ill_conditioned(self) -> bool:  # type: ignore[override]
        return self.factorised.is_ill_conditioned

    @property
    @override
    def nugget(self) -> float:  # type: ignore[override]
        return self._factorised.nugget if self._factorised else 0

    @property
    @override
    def whitening_element_count(self) -> float:
        # The matrix and its Cholesky factor, or about twice as much for the eigenvectors of a singular one.
        return 3 * self.size**2

    @property
    @override
    def cost_ns(self) -> float:
        if self.uses_fft:
            return FFT_FILTER_NS_PER_CELL * self.size * 2 ** len(self.grid.shape)
        return self.size * min(self.size, _MAX_COSTED_ROW_COUNT) / DENSE_ENTRIES_PER_NS

    @override
    def restrict_to_grid(self, shape: Shape) -> KernelCovariance | None:
        grid = self.geometry
        if (
            not isinstance(grid, Grid)
            or len(shape) != len(grid.shape)
            or self.cell_indices is not None
            or np.ptp(self.std)
        ):
            return None
        return replace(self, geometry=grid.crop(shape), std=self.std[: math.prod(shape)])

    @override
    def matvec(self, x: Array) -> Array:
        if self.uses_fft:
            return self._multiply_by_fft(x)
        if self.size <= MAX_STORED_SIZE:
            return x @ self._matrix
        # Typically few of the points are observed, and only their rows of Γ are needed.
        nonzero_indices = np.flatnonzero(x.reshape(-1, self.size).any(axis=0))
        products = np.zeros(x.shape)
        for span in iter_blocks(nonzero_indices.size, self.size):
            rows = nonzero_indices[span]
            products += x[..., rows] @ self.compute_block(rows, np.arange(self.size))
        return products

    @override
    def draw_approximately(self, rng: np.random.Generator, count: int) -> Array:
        if not self.uses_fft:
            return super().draw_approximately(rng, count)
        padded_shape, spectrum = self._minimal_embedding
        white_noise = rng.standard_normal((count, *padded_shape))
        return self._crop(apply_fft_filter(white_noise, np.sqrt(np.maximum(spectrum, 0)), padded_shape))

    @override
    def build_precision(self) -> Array:
        return self._get_invertible().build_precision()

    @override
    def compute_variances(self) -> Array:
        return self.std**2

    @cached_property
    def _matrix(self) -> Array:
        return self.compute_block(np.arange(self.size), np.arange(self.size))

    @cached_property
    def _unique_distances(self) -> tuple[Array, Array]:
        """The distinct distances, of which a grid has few, and the index among them for each pair of elements."""
        check_shape((self.size, self.size))
        return np.unique(np.linalg.norm(self.points[:, None] - self.points, axis=-1), return_inverse=True)

    def _get_invertible(self) -> Covariance:
        if not self.can_whiten:
            raise SpecError(
                "the kernel is numerically singular, but this method must invert it. "
                "Use a less smooth kernel or a shorter length.",
                self.role,
            )
        return self.factorised

    def compute_lag_correlations(self, lags: Sequence[Array]) -> Array:
        """Return the correlation on the outer product of `lags`, which hold offsets in cells for each axis."""
        offsets = [lag * step for lag, step in zip(lags, self.grid.cell_sizes / self.length, strict=True)]
        return self.correlation(np.sqrt(sum(offset**2 for offset in np.ix_(*offsets))))

    def _compute_embedding(self, factor: float) -> tuple[Shape, Array]:
        """Return the shape of a periodic grid `factor` times as long, and the kernel's real FFT on it.

        For a factor of at least 2, the circulant matrix contains Γ exactly.
        """
        from scipy import fft

        padded_shape = tuple(fft.next_fast_len(int(factor * (length - 1)) + 1, real=True) for length in self.grid.shape)
        check_shape(padded_shape)
        lags = [np.minimum(np.arange(length), length - np.arange(length)) for length in padded_shape]
        return padded_shape, fft.rfftn(self.compute_lag_correlations(lags)).real

    @cached_property
    def _minimal_embedding(self) -> tuple[Shape, Array]:
        return self._compute_embedding(2)

    @cached_property
    def _root_embedding(self) -> tuple[Shape, Array]:
        """The shape of a periodic grid long enough for a nonnegative spectrum, and the root of that spectrum."""
        for factor in _EMBEDDING_FACTORS:
            padded_shape, spectrum = self._compute_embedding(factor)
            if np.maximum(-spectrum, 0).mean() < _MAX_EMBEDDING_ERROR:
                return padded_shape, np.sqrt(np.maximum(spectrum, 0))
            if math.prod(padded_shape) > _MAX_EMBEDDING_SIZE:
                break
        raise SpecError("the kernel is too long relative to its grid for exact draws. Use a coarser grid.", "prior")

    def _multiply_by_fft(self, x: Array) -> Array:
        padded_shape, spectrum = self._minimal_embedding
        vectors = x.reshape(-1, self.size)
        products = np.empty(vectors.shape)
        # The padded grids are several times as large as `x`, so only a block of them exists at a time.
        for span in iter_blocks(len(vectors), math.prod(padded_shape)):
            products[span] = self._crop(
                apply_fft_filter(self._pad(vectors[span], padded_shape), spectrum, padded_shape)
            )
        return products.reshape(x.shape)

    def _pad(self, x: Array, padded_shape: Shape) -> Array:
        """Multiply `x` by `std` and write it to the corner of periodic grids of zeros."""
        shape = self.grid.shape
        cell_values = SelectionOperator(math.prod(shape), self.cell_indices, self.std).rmatvec(x)
        grids = np.zeros(x.shape[:-1] + padded_shape)
        grids[_get_corner_index(shape)] = cell_values.reshape(x.shape[:-1] + shape)
        return grids

    def _crop(self, grids: Array) -> Array:
        """Apply the adjoint of `_pad`."""
        shape = self.grid.shape
        cell_values = grids[_get_corner_index(shape)].reshape(*grids.shape[: -len(shape)], -1)
        return SelectionOperator(cell_values.shape[-1], self.cell_indices, self.std).matvec(cell_values)


def _get_corner_index(shape: Shape) -> tuple[Any, ...]:
    return (..., *map(slice, shape))


def apply_fft_filter(grids: Array, spectrum: Array, shape: Shape) -> Array:
    """Multiply the real FFT of `grids`, shaped (..., *`shape`), by `spectrum`, and return the inverse transform."""
    from scipy import fft

    axes = range(-len(shape), 0)
    workers = count_fft_workers(grids)
    return fft.irfftn(fft.rfftn(grids, axes=axes, workers=workers) * spectrum, shape, axes, workers=workers)
