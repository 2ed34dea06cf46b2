"""The periodic embedding of a kernel on a grid, whose covariance the FFT inverts."""

import itertools
import math
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.covariance.base import Covariance
from bayescli.covariance.kernels import FFT_FILTER_NS_PER_CELL, KernelCovariance, apply_fft_filter
from bayescli.linalg.bases import Basis, FourierBasis

# The largest difference between a correlation of the embedding and that of the kernel.
_MAX_CORRELATION_ERROR = 1e-8
# The distances, in correlation lengths, among which the width of the margin is selected.
_MARGIN_CANDIDATES = np.geomspace(1, 1e3, 300)


def compute_periodic_shape(kernel: KernelCovariance) -> Shape:
    """Return the shape of the kernel's grid plus a margin across which the correlation becomes negligible."""
    from scipy.fft import next_fast_len

    is_negligible = kernel.correlation(_MARGIN_CANDIDATES) < _MAX_CORRELATION_ERROR / 4
    margins = _MARGIN_CANDIDATES[np.argmax(is_negligible)] * kernel.length / kernel.grid.cell_sizes
    return tuple(
        next_fast_len(length + math.ceil(margin), real=True) if length > 1 else 1
        for length, margin in zip(kernel.grid.shape, margins, strict=True)
    )


class PeriodicCovariance(Covariance):
    """A periodic random field of the shape `shape`, whose leading corner has the covariance `kernel`."""

    def __init__(self, kernel: KernelCovariance) -> None:
        self.shape = compute_periodic_shape(kernel)
        self.size = math.prod(self.shape)
        self._std = kernel.std[0]
        # Summing the kernel over both directions around each axis keeps its spectrum positive.
        lag_choices = [_list_wrapped_lags(length) for length in self.shape]
        entries = sum(kernel.compute_lag_correlations(lags) for lags in itertools.product(*lag_choices))
        spectrum = np.fft.fftn(np.asarray(entries)).real
        self._eigenvalues = self._std**2 * np.maximum(spectrum, _MAX_CORRELATION_ERROR / 2)
        self._rfft_eigenvalues = self._eigenvalues[..., : self.shape[-1] // 2 + 1]

    @cached_property
    def _root_eigenvalues(self) -> Array:
        return np.sqrt(self._rfft_eigenvalues)

    def _apply_filter(self, x: Array, gains: Array) -> Array:
        return apply_fft_filter(x.reshape(x.shape[:-1] + self.shape), gains, self.shape).reshape(x.shape)

    @override
    def whiten(self, x: Array) -> Array:
        return self._apply_filter(x, 1 / self._root_eigenvalues)

    @override
    def whiten_adjoint(self, w: Array) -> Array:
        return self.whiten(w)

    @override
    def colour(self, z: Array) -> Array:
        return self._apply_filter(z, self._root_eigenvalues)

    @override
    def colour_adjoint(self, x: Array) -> Array:
        return self.colour(x)

    @property
    @override
    def log_determinant(self) -> float:
        return float(np.log(self._eigenvalues).sum())

    @property
    @override
    def cost_ns(self) -> float:
        return FFT_FILTER_NS_PER_CELL * self.size

    @override
    def get_spectrum(self, basis: Basis) -> Array | None:
        return 1 / self._eigenvalues.ravel() if isinstance(basis, FourierBasis) and basis.shape == self.shape else None

    @override
    def matvec(self, x: Array) -> Array:
        return self._apply_filter(x, self._rfft_eigenvalues)

    @override
    def solve(self, x: Array) -> Array:
        return self._apply_filter(x, 1 / self._rfft_eigenvalues)

    @override
    def compute_variances(self) -> Array:
        return np.full(self.size, self._std**2)


def _list_wrapped_lags(length: int) -> list[Array]:
    """Return the offset of each cell from the first one, in each direction around a periodic axis."""
    if length == 1:
        return [np.arange(length)]
    return [np.arange(length), np.arange(length, 0, -1)]
