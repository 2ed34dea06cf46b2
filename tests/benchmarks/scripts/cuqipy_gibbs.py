"""CUQIpy's Gibbs sampler for a signal and two precisions. Arguments: ITERATION_COUNT DRAW_COUNT."""

import sys

import cuqi
import numpy as np

WARMUP_COUNT = 100

iteration_count, draw_count = map(int, sys.argv[1:])
matrix = np.load("K.npy")
data = np.load("g.npy")
# CUQIpy names each random variable after its Python variable.
prior_precision = cuqi.distribution.Gamma(1, 1e-4)
noise_precision = cuqi.distribution.Gamma(1, 1e-4)
f = cuqi.distribution.GMRF(np.zeros(len(data)), lambda prior_precision: prior_precision)
y = cuqi.distribution.Gaussian(cuqi.model.LinearModel(matrix) @ f, lambda noise_precision: 1 / noise_precision)
np.random.seed(0)  # noqa: NPY002
samplers = {
    "f": cuqi.sampler.LinearRTO(maxit=iteration_count),
    "prior_precision": cuqi.sampler.Conjugate(),
    "noise_precision": cuqi.sampler.Conjugate(),
}
posterior = cuqi.distribution.JointDistribution(prior_precision, noise_precision, f, y)(y=data)
sampler = cuqi.sampler.HybridGibbs(posterior, samplers)
sampler.sample(WARMUP_COUNT + draw_count)
samples = sampler.get_samples()
np.savez("peer.npz", draws=np.vstack([samples[name].samples for name in samplers]).T[None, WARMUP_COUNT:])
