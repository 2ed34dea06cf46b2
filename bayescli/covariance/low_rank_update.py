"""The sum of a covariance and a covariance of low rank."""

from typing import override

import numpy as np

from bayescli.core.arrays import Array, compute_squared_norms
from bayescli.covariance.base import Covariance

# A direction is dropped if the update adds less than this fraction to its variance.
_MIN_RELATIVE_VARIANCE = 1e-8
# The speed of the low-rank correction, in entries of its directions per nanosecond.
_CORRECTION_ENTRIES_PER_NS = 5


class LowRankUpdate(Covariance):
    """The covariance Γ = `scale`² `base` + RᵀR, where R = `factor` has the shape (rank, size).

    After whitening by the scaled base, Γ differs from the identity only along the right singular vectors of the
    whitened R.
    """

    def __init__(self, base: Covariance, scale: float, factor: Array) -> None:
        self.size = base.size
        self._base = base
        self._scale = scale
        _, singular_values, directions = np.linalg.svd(base.whiten(factor) / scale, full_matrices=False)
        is_retained = singular_values**2 > _MIN_RELATIVE_VARIANCE
        self._directions = directions[is_retained]
        self._direction_stds = np.hypot(1, singular_values[is_retained])
        self._added_variances = compute_squared_norms(factor.T)

    def _scale_directions(self, whitened: Array, exponent: int) -> Array:
        """Multiply the component of `whitened` along each direction by its std to the power `exponent`."""
        return whitened + (whitened @ self._directions.T * (self._direction_stds**exponent - 1)) @ self._directions

    @override
    def whiten(self, x: Array) -> Array:
        return self._scale_directions(self._base.whiten(x) / self._scale, -1)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self._base.whiten_adjoint(self._scale_directions(w, -1)) / self._scale

    @override
    def colour(self, z: Array) -> Array:
        return self._scale * self._base.matvec(self._base.whiten_adjoint(self._scale_directions(z, 1)))

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self._scale * self._scale_directions(self._base.whiten(self._base.matvec(x)), 1)

    @property
    @override
    def log_determinant(self) -> float:
        log_std_ratio = float(self.size * np.log(self._scale) + np.log(self._direction_stds).sum())
        return self._base.log_determinant + 2 * log_std_ratio

    @property
    @override
    def whitened_size(self) -> int:
        return self._base.whitened_size

    @property
    @override
    def latent_size(self) -> int:
        return self._base.whitened_size

    @property
    @override
    def cost_ns(self) -> float:
        return self._base.cost_ns + self._directions.size / _CORRECTION_ENTRIES_PER_NS

    @override
    def compute_variances(self) -> Array:
        return self._scale**2 * self._base.compute_variances() + self._added_variances
