"""The least `auto` noise level at which double precision can compute a posterior under a smooth kernel.

The marginal likelihood of noise-free data rises toward a noise level of 0 until the rounding errors of the kernel end
that, and those errors then dominate each posterior variance.
"""

from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.kernels import KernelCovariance
from bayescli.posterior.residual_block import ResidualBlock
from bayescli.posterior.system import LinearGaussianSystem

# The nugget as a fraction of the std that the kernel priors give the data. A variance is accurate above about 2e-6.
NUGGET_FRACTION = 1e-5
# The number of prior draws from which that std is estimated.
_DRAW_COUNT = 16


@dataclass(frozen=True)
class NoiseNugget:
    """A std for each noise term that is proportional to those of the kernel priors, and is added in quadrature."""

    # The squared nugget of each noise scale for each squared scale, shaped (term, term).
    gains: Array

    def apply(self, term_scales: Array) -> Array:
        """Return `term_scales`, whose last axis has the scale of each term, with the nuggets added."""
        return np.sqrt(term_scales**2 + term_scales**2 @ self.gains.T)


def build_noise_nugget(system: LinearGaussianSystem, noise_indices: list[int], rng: np.random.Generator) -> NoiseNugget:
    """Return the nugget for the terms `noise_indices` of `system`. It is 0 if no prior is a kernel."""
    gains = np.zeros((len(system.terms), len(system.terms)))
    for prior_index, prior in enumerate(system.priors, len(system.likelihood)):
        if isinstance(prior.covariance, KernelCovariance):
            draws = prior.matrix.rmatvec(prior.covariance.draw_approximately(rng, _DRAW_COUNT))
            for index in noise_indices:
                gains[index, prior_index] = NUGGET_FRACTION**2 * _compute_variance_ratio(system.terms[index], draws)
    return NoiseNugget(gains)


def _compute_variance_ratio(likelihood: ResidualBlock, draws: Array) -> float:
    """Return the mean square of the predictions at `draws`, relative to the noise variance at a scale of 1."""
    return float(np.mean(likelihood.matrix.matvec(draws) ** 2 / likelihood.covariance.compute_variances()))
