"""Matrix-free preconditioners: an operator's diagonal in a basis, estimated from probes that have it as covariance."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from bayescli.core.arrays import Array, iter_slices
from bayescli.geometry.domain import Domain
from bayescli.linalg.bases import Basis, CosineBasis, FourierBasis
from bayescli.linalg.operators import LinearOperator, SelectionOperator

PRECONDITIONER_BASES: tuple[type[Basis], ...] = (CosineBasis, FourierBasis, Basis)
# In elements. A smaller domain is not transformed.
MIN_TRANSFORMED_SIZE = 64
# The numbers of random probes that estimate a diagonal, and the column norms of an operator.
_DIAGONAL_PROBE_COUNT = 24
_COLUMN_NORM_PROBE_COUNT = 4
# When a spectrum is smoothed, the mean of a coefficient's neighbours counts as at most this multiple of its value.
_MAX_NEIGHBOUR_RATIO = 3
# A fast transform leaves rounding errors of up to this fraction of the largest diagonal entry in a null direction.
_TRANSFORM_LEAKAGE = 1e-30


@dataclass
class _BasisBlock:
    """The basis of one domain, and the positions of its elements and coefficients in the concatenated vectors."""

    basis: Basis
    # It selects the domain's elements from the grid that the basis is defined on.
    selection: SelectionOperator
    elements: slice
    coefficients: slice


class BlockBasis(Basis):
    """A basis of the class `basis_class` on each of several concatenated domains.

    A domain that is small or has no grid gets the identity. A subset of a grid is padded with zeros, so the basis then
    has more coefficients than elements and `is_orthogonal` is false.
    """

    def __init__(self, basis_class: type[Basis], domains: Sequence[Domain]) -> None:
        self.name = basis_class.name
        self.size = 0
        self._blocks: list[_BasisBlock] = []
        sizes = [domain.size for domain in domains]
        for domain, elements in zip(domains, iter_slices(sizes), strict=True):
            embedding = domain.grid_embedding
            if embedding is None or basis_class is Basis or domain.size < MIN_TRANSFORMED_SIZE:
                basis = Basis((domain.size,))
                indices = None
            else:
                shape, indices = embedding
                basis = basis_class(shape)
            coefficients = slice(self.size, self.size + basis.size)
            self._blocks.append(_BasisBlock(basis, SelectionOperator(basis.size, indices), elements, coefficients))
            self.size += basis.size
        self.is_orthogonal = self.size == sum(sizes)

    @override
    def analyse(self, x: Array) -> Array:
        return _concatenate(
            [block.basis.analyse(block.selection.scatter_add(x[..., block.elements])) for block in self._blocks]
        )

    @override
    def synthesise(self, coefficients: Array) -> Array:
        return _concatenate(
            [
                block.basis.synthesise(coefficients[..., block.coefficients])[..., block.selection.column_index]
                for block in self._blocks
            ]
        )

    def compute_block_maxima(self, values: Array) -> Array:
        """Return for each coefficient the largest of `values` in its own domain, or 1 where that is 0.

        Each domain has its own unit, so a value is negligible only in comparison with others of the same domain.
        """
        return _concatenate(
            [np.full(block.basis.size, values[block.coefficients].max() or 1) for block in self._blocks]
        )

    def estimate_diagonal(self, draw_probe: Callable[[], Array]) -> Array:
        """Return the variance of each coefficient of the vectors `draw_probe()`, smoothed over nearby frequencies."""
        squares = (self.analyse(draw_probe()) ** 2 for _ in range(_DIAGONAL_PROBE_COUNT))
        variances = np.asarray(sum(squares) / _DIAGONAL_PROBE_COUNT)
        parts = []
        for block in self._blocks:
            basis = block.basis
            spectrum = variances[block.coefficients].reshape(basis.shape) * basis.size / block.selection.shape[0]
            if type(basis) is not Basis:
                spectrum = _smooth_spectrum(spectrum, is_periodic=isinstance(basis, FourierBasis))
            parts.append(spectrum.ravel())
        return _concatenate(parts)


def _smooth_spectrum(spectrum: Array, is_periodic: bool) -> Array:
    """Average each entry with the geometric mean of its neighbours, which preserves steep slopes and zeros."""
    if is_periodic:
        # A frequency and its negative have the same variance.
        spectrum = (spectrum + np.roll(np.flip(spectrum), 1, range(spectrum.ndim))) / 2
    for axis in range(spectrum.ndim):
        indices = np.arange(spectrum.shape[axis])
        previous, following = (
            spectrum.take(indices + shift, axis, mode="wrap" if is_periodic else "clip") for shift in (-1, 1)
        )
        neighbour_means = np.minimum(np.sqrt(previous) * np.sqrt(following), _MAX_NEIGHBOUR_RATIO * spectrum)
        spectrum = (spectrum + 2 * neighbour_means) / 3
    return spectrum


def _concatenate(parts: list[Array]) -> Array:
    """Concatenate along the last axis, without copying a single part."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def estimate_unit_weights(matrix: LinearOperator, domains: Sequence[Domain]) -> Array:
    """Return for each column the inverse of the mean squared column norm of its unknown, or 0 where that is 0.

    `domains` are those of the unknowns. A gradient times these weights is a step that does not depend on their units.
    """
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (_COLUMN_NORM_PROBE_COUNT, matrix.shape[0]))
    squares = np.nan_to_num(matrix.rmatvec(probes)) ** 2
    sizes = [domain.size for domain in domains]
    means = np.add.reduceat(squares.mean(axis=0), np.cumsum([0, *sizes[:-1]])) / sizes
    return np.repeat(np.divide(1, means, out=np.zeros(len(sizes)), where=means > 0), sizes)


class Preconditioner(ABC):
    """A positive definite matrix M that approximates an operator and is cheap to invert."""

    name: str
    size: int
    log_determinant: float

    @abstractmethod
    def __call__(self, x: Array) -> Array:
        """Return inv(M) times each row of `x`."""

    @abstractmethod
    def draw_probes(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` random rows with mean 0 and covariance M."""


class DiagonalPreconditioner(Preconditioner):
    """A matrix with the entries `diagonal` in `basis`. Zeros are replaced by the largest entry of their domain."""

    def __init__(self, basis: BlockBasis, diagonal: Array) -> None:
        self._basis = basis
        self.name = basis.name
        self.size = diagonal.size
        maxima = basis.compute_block_maxima(diagonal)
        threshold = 0 if basis.name == Basis.name else _TRANSFORM_LEAKAGE * maxima
        self._diagonal = np.where(diagonal > threshold, diagonal, maxima)
        self._inverse_diagonal = 1 / self._diagonal
        self.log_determinant = float(np.log(self._diagonal).sum())

    @override
    def __call__(self, x: Array) -> Array:
        return self._basis.synthesise(self._basis.analyse(x) * self._inverse_diagonal)

    @override
    def draw_probes(self, rng: np.random.Generator, count: int) -> Array:
        return self._basis.synthesise(np.sqrt(self._diagonal) * rng.choice([-1.0, 1.0], (count, self.size)))
