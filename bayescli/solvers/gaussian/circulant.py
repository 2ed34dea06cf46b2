"""A preconditioner for Fourier data of a field with a kernel prior: the data covariance if the field were periodic.

The periodic prior covariance G and the likelihood precision D = A' inv(N) A are both diagonal in the Fourier basis,
so the Woodbury identity gives inv(A G A' + N) = inv(N) - inv(N) A inv(inv(G) + D) A' inv(N).
"""

from collections.abc import Callable
from functools import partial
from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.kernels import KernelCovariance
from bayescli.geometry.domain import get_single_grid_shape
from bayescli.linalg.bases import FourierBasis
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.data_model import DataSpaceOperators
from bayescli.solvers.preconditioners import Preconditioner


def find_circulant_factory(system: LinearGaussianSystem) -> Callable[[LinearGaussianSystem], Preconditioner] | None:
    """Return a function that builds the preconditioner at any scales, or None if it does not apply.

    It needs one data set with a uniform noise std, and one stationary kernel on a regular grid.
    """
    shape = get_single_grid_shape(system.domains)
    if len(system.likelihood) != 1 or len(system.priors) != 1 or shape is None:
        return None
    kernel = system.priors[0].covariance
    if not isinstance(kernel, KernelCovariance) or not kernel.restrict_to_grid(shape) or kernel.size != system.size:
        return None
    basis = FourierBasis(shape)
    likelihood_spectrum = system.likelihood[0].get_spectrum(basis)
    if likelihood_spectrum is None or not np.ndim(likelihood_spectrum):
        return None
    return partial(_CirculantPreconditioner, basis, kernel.compute_circulant_spectrum(), np.ravel(likelihood_spectrum))


class _CirculantPreconditioner(Preconditioner):
    """A G A' + N for a periodic G. The spectra of G and D are passed at a scale of 1."""

    name = "periodic prior"

    def __init__(
        self, basis: FourierBasis, prior_spectrum: Array, likelihood_spectrum: Array, system: LinearGaussianSystem
    ) -> None:
        self._basis = basis
        self._operators = DataSpaceOperators(system)
        self._prior_variances = prior_spectrum * system.priors[0].scale ** 2
        signal_to_noise = self._prior_variances * (likelihood_spectrum / system.likelihood[0].scale ** 2)
        self._posterior_variances = self._prior_variances / (1 + signal_to_noise)
        self._noise_variances = self._operators.compute_noise_variances()
        self.size = self._noise_variances.size
        self.log_determinant = float(np.log(self._noise_variances).sum() + np.log1p(signal_to_noise).sum())

    @override
    def __call__(self, x: Array) -> Array:
        coefficients = self._basis.analyse(self._operators.rmatvec(x / self._noise_variances))
        field = self._basis.synthesise(self._posterior_variances * coefficients)
        return (x - self._operators.matvec(field)) / self._noise_variances

    @override
    def draw_probes(self, rng: np.random.Generator, count: int) -> Array:
        stds = np.sqrt(self._prior_variances)
        field = self._basis.synthesise(stds * rng.standard_normal((count, stds.size)))
        return self._operators.matvec(field) + self._operators.draw_noise(rng, count)
