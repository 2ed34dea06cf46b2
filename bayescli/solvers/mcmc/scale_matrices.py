"""Scale matrices: factors L of a covariance L @ L.T, which shape proposals and define the metric of HMC.

A dense one is a lower triangular matrix. The classes here have the same methods, which act on the last axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np

from bayescli.checkpoint.serialisation import Stored, register_type, serialisable
from bayescli.core.arrays import Array, compute_squared_norms, multiply_last_axis
from bayescli.linalg.triangular import LowerTriangular, compute_qr_triangle

# Cancellation must not make a marginal variance zero or negative. This is relative to the diagonal part.
MIN_RELATIVE_VARIANCE = 1e-12


@serialisable("diagonal_scale")
@dataclass(eq=False)
class DiagonalScale:
    """The scale matrix diag(`stds`)."""

    stds: Annotated[Array, Stored("stds")]

    def __post_init__(self) -> None:
        self.log_determinant = float(np.log(self.stds).sum())

    def matvec(self, vectors: Array, transposed: bool = False) -> Array:
        """Multiply `vectors` by L, which equals its transpose."""
        return vectors * self.stds

    def solve(self, vectors: Array) -> Array:
        """Multiply `vectors` by the inverse of L."""
        return vectors / self.stds


@serialisable("low_rank_scale")
@dataclass(eq=False)
class LowRankScale:
    """The scale matrix diag(`stds`) @ (I + V.T @ (`inner` - I) @ V), where V = `basis` has orthonormal rows."""

    stds: Annotated[Array, Stored("stds")]
    basis: Annotated[Array, Stored("basis")]
    inner: Annotated[LowerTriangular, Stored("inner")]

    def __post_init__(self) -> None:
        self.log_determinant = float(np.log(self.stds).sum()) + self.inner.log_determinant

    def to_diagonal(self) -> DiagonalScale:
        """Return the diagonal scale matrix with the same marginal variances."""
        change = compute_squared_norms(self.inner.matvec(self.basis.T, transposed=True)) - compute_squared_norms(
            self.basis.T
        )
        return DiagonalScale(self.stds * np.sqrt(np.maximum(1 + change, MIN_RELATIVE_VARIANCE)))

    def matvec(self, vectors: Array, transposed: bool = False) -> Array:
        """Multiply `vectors` by L, or by its transpose."""
        if transposed:
            return self._apply_in_subspace(vectors * self.stds, partial(self.inner.matvec, transposed=True))
        return self._apply_in_subspace(vectors, self.inner.matvec) * self.stds

    def solve(self, vectors: Array) -> Array:
        """Multiply `vectors` by the inverse of L."""
        return self._apply_in_subspace(vectors / self.stds, self.inner.solve)

    def _apply_in_subspace(self, vectors: Array, transform: Callable[[Array], Array]) -> Array:
        coefficients = multiply_last_axis(self.basis, vectors)
        return vectors + multiply_last_axis(self.basis.T, transform(coefficients) - coefficients)


type ScaleMatrix = LowerTriangular | DiagonalScale | LowRankScale


def to_diagonal_scale(scale_matrix: ScaleMatrix) -> DiagonalScale:
    """Return the diagonal scale matrix with the marginal variances of `scale_matrix`."""
    if isinstance(scale_matrix, LowRankScale):
        return scale_matrix.to_diagonal()
    if isinstance(scale_matrix, LowerTriangular):
        return DiagonalScale(np.sqrt(compute_squared_norms(scale_matrix.matrix)))
    return scale_matrix


def factorise_gram(rows: Array) -> LowerTriangular:
    """Return the lower triangular L with L @ L.T = `rows`.T @ `rows`."""
    return LowerTriangular(compute_qr_triangle(rows, compute_squared_norms(rows / abs(rows).max(axis=0))).T)


def _to_fields(factor: LowerTriangular) -> dict[str, Any]:
    return {"matrix": factor.matrix}


register_type("triangular_scale", LowerTriangular, _to_fields, lambda fields: LowerTriangular(fields["matrix"]))
