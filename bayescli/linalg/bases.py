"""Bases in which a precision matrix may be diagonal. They act on flattened arrays along the last axis."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape, multiply_last_axis
from bayescli.core.thresholds import DENSE_ENTRIES_PER_NS
from bayescli.parallel.threads import get_core_count

# Up to this length of an axis, a matrix product is faster than a fast cosine transform.
_MAX_MATRIX_LENGTH = 64
# The same bound for a length that has a prime factor above 13, for which the fast transform is slower.
_MAX_MATRIX_LENGTH_WITH_LARGE_PRIME = 220
# A length up to that bound divides this number exactly if it has no prime factor above 13.
_SMALL_PRIME_PRODUCT = (2 * 3 * 5 * 7 * 11 * 13) ** 8
# An array with more elements than this is transformed in several threads.
_MAX_SERIAL_FFT_SIZE = 200_000
# The cost of a fast transform, in nanoseconds per element.
_TRANSFORM_ELEMENT_COST_NS = 12


def count_fft_workers(array: Array) -> int:
    """Return the thread count for an FFT of `array`. Batches already run in threads, so only a large array is split."""
    return get_core_count() if array.size > _MAX_SERIAL_FFT_SIZE else 1


class Basis:
    """A basis for arrays of one `shape`. This base class is the standard basis of unit vectors."""

    name = "unit"
    is_orthogonal = True
    # The logarithm of the absolute determinant of `synthesise`.
    log_determinant = 0.0

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        # The cost of one transform in nanoseconds.
        self.cost_ns: float = self.size

    def analyse(self, x: Array) -> Array:
        """Apply the adjoint of `synthesise` to `x`. For an orthogonal basis, this gives the coefficients of `x`."""
        return x

    def synthesise(self, coefficients: Array) -> Array:
        """Return the linear combination of the basis vectors with these `coefficients`."""
        return coefficients

    def compute_variances(self, coefficient_variances: Array) -> Array:
        """Return the variance of each element when the coefficients are independent with these variances."""
        return coefficient_variances


class DenseBasis(Basis):
    """The basis that consists of the rows of `vectors`."""

    name = "eigenvector"
    is_orthogonal = False

    def __init__(self, vectors: Array, log_determinant: float) -> None:
        super().__init__((len(vectors),))
        self.vectors = vectors
        self.log_determinant = log_determinant
        self.cost_ns = vectors.size / DENSE_ENTRIES_PER_NS
        self._squared_vectors = vectors**2

    @override
    def analyse(self, x: Array) -> Array:
        return multiply_last_axis(self.vectors, x)

    @override
    def synthesise(self, coefficients: Array) -> Array:
        return multiply_last_axis(self.vectors.T, coefficients)

    @override
    def compute_variances(self, coefficient_variances: Array) -> Array:
        return coefficient_variances @ self._squared_vectors


class SpectralBasis(Basis, ABC):
    """The orthonormal eigenvectors of the discrete Laplacian on a grid, for one boundary condition."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.cost_ns = _TRANSFORM_ELEMENT_COST_NS * self.size
        self._axes = tuple(range(-len(shape), 0))

    @abstractmethod
    def get_frequencies(self, length: int) -> Array:
        """Return the angular frequency of each eigenvector of an axis of this `length`, in radians per element."""

    @abstractmethod
    def _transform(self, grids: Array, is_inverse: bool) -> Array:
        """Apply the analysis, or with `is_inverse` the synthesis, to arrays shaped (..., *shape)."""

    @override
    def analyse(self, x: Array) -> Array:
        return self._transform(x.reshape(x.shape[:-1] + self.shape), is_inverse=False).reshape(x.shape)

    @override
    def synthesise(self, coefficients: Array) -> Array:
        grids = coefficients.reshape(coefficients.shape[:-1] + self.shape)
        return self._transform(grids, is_inverse=True).reshape(coefficients.shape)

    @override
    def compute_variances(self, coefficient_variances: Array) -> Array:
        grid = coefficient_variances.reshape(self.shape)
        for axis in range(grid.ndim):
            grid = np.moveaxis(self._synthesise_squared(np.moveaxis(grid, axis, -1)), -1, axis)
        return np.maximum(grid, 0).ravel()

    def _synthesise_squared(self, weights: Array) -> Array:
        """Return the sum of the squared eigenvectors of the last axis, with these `weights`.

        A squared sinusoid is a constant plus a sinusoid of twice the frequency, so this takes one fast transform.
        """
        raise NotImplementedError

    def compute_outer_sum(self, values: list[Array]) -> Array:
        """Return the flattened array whose element (i, j, ...) is values[0][i] + values[1][j] + ..."""
        return np.asarray(sum(np.ix_(*values))).ravel()


class CosineBasis(SpectralBasis):
    """The DCT-II basis, for reflecting (Neumann) boundaries."""

    name = "cosine"

    @override
    def get_frequencies(self, length: int) -> Array:
        return np.pi * np.arange(length) / length

    @override
    def _transform(self, grids: Array, is_inverse: bool) -> Array:
        for axis, matrix in self._matrices.items():
            vectors = matrix.T if is_inverse else matrix
            grids = multiply_last_axis(vectors, grids) if axis == -1 else vectors @ grids
        fft_axes = [axis for axis in self._axes if axis not in self._matrices]
        if not fft_axes:
            return grids
        from scipy import fft

        return fft.dctn(grids, 3 if is_inverse else 2, axes=fft_axes, norm="ortho", workers=count_fft_workers(grids))

    @cached_property
    def _matrices(self) -> dict[int, Array]:
        """The transform matrix for each of the last two axes on which a product is faster than the fast transform."""
        matrices = {}
        for axis in self._axes[-2:]:
            length = self.shape[axis]
            is_slow_length = length <= _MAX_MATRIX_LENGTH_WITH_LARGE_PRIME and _SMALL_PRIME_PRODUCT % length
            if length <= _MAX_MATRIX_LENGTH or is_slow_length:
                cosines = np.cos(np.outer(self.get_frequencies(length), np.arange(length) + 0.5))
                matrices[axis] = cosines / np.linalg.norm(cosines, axis=1, keepdims=True)
        return matrices

    @override
    def _synthesise_squared(self, weights: Array) -> Array:
        length = weights.shape[-1]
        for matrix in self._matrices.values():
            if len(matrix) == length:
                return weights @ matrix**2
        from scipy import fft

        # A frequency 2k beyond the last one aliases to 2 (length - k), with the opposite sign.
        unaliased_count = (length + 1) // 2
        doubled = np.zeros(weights.shape)
        doubled[..., 2::2] = (weights[..., 1:unaliased_count] - weights[..., : length - unaliased_count : -1]) / 2
        doubled[..., 0] = weights.sum(axis=-1)
        return fft.dct(doubled, 3, overwrite_x=True, workers=count_fft_workers(weights)) / length


class SineBasis(SpectralBasis):
    """The DST-I basis, for zero (Dirichlet) values one element outside each boundary."""

    name = "sine"

    @override
    def get_frequencies(self, length: int) -> Array:
        return np.pi * np.arange(1, length + 1) / (length + 1)

    @override
    def _transform(self, grids: Array, is_inverse: bool) -> Array:
        from scipy import fft

        return fft.dstn(grids, 1, axes=self._axes, norm="ortho", workers=count_fft_workers(grids))

    @override
    def _synthesise_squared(self, weights: Array) -> Array:
        from scipy import fft

        cosine_sums = fft.fft(np.insert(weights, 0, 0, axis=-1), workers=count_fft_workers(weights)).real
        return (cosine_sums[..., :1] - cosine_sums[..., 1:]) / cosine_sums.shape[-1]


class HalfCellSineBasis(SpectralBasis):
    """The DST-II basis, for zero (Dirichlet) values half a cell outside the elements. It has no `compute_variances`."""

    name = "half-cell sine"

    @override
    def get_frequencies(self, length: int) -> Array:
        return np.pi * np.arange(1, length + 1) / length

    @override
    def _transform(self, grids: Array, is_inverse: bool) -> Array:
        from scipy import fft

        return fft.dstn(grids, 3 if is_inverse else 2, axes=self._axes, norm="ortho", workers=count_fft_workers(grids))


class FourierBasis(SpectralBasis):
    """The real Hartley basis, for periodic boundaries. It diagonalises each circulant matrix with an even spectrum."""

    name = "Fourier"

    @override
    def get_frequencies(self, length: int) -> Array:
        return 2 * np.pi * np.fft.fftfreq(length)

    @override
    def _transform(self, grids: Array, is_inverse: bool) -> Array:
        from scipy import fft

        coefficients = fft.fftn(grids, axes=self._axes, norm="ortho", workers=count_fft_workers(grids))
        return coefficients.real - coefficients.imag

    @override
    def compute_variances(self, coefficient_variances: Array) -> Array:
        return np.full(self.size, coefficient_variances.mean())


BASIS_BY_BOUNDARY: dict[str, type[SpectralBasis]] = {
    "reflect": CosineBasis,
    "zero": SineBasis,
    "periodic": FourierBasis,
}
