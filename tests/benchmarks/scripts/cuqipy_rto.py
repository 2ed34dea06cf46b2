"""CUQIpy's LinearRTO sampler with sparse matrices. Arguments: NOISE_STD PRIOR_STD ITERATION_COUNT DRAW_COUNT."""

import sys

import cuqi
import numpy as np
from scipy import sparse

noise_std, prior_std = map(float, sys.argv[1:3])
iteration_count, draw_count = map(int, sys.argv[3:])
matrix = sparse.csr_matrix(sparse.load_npz("K.npz"))
data = np.load("g.npy").ravel()
side = round(matrix.shape[1] ** 0.5)
geometry = cuqi.geometry.Image2D((side, side))
f = cuqi.distribution.GMRF(np.zeros(side**2), prior_std**-2, geometry=geometry)
model = cuqi.model.LinearModel(
    lambda f: matrix @ f.ravel(), lambda y: (matrix.T @ y).reshape(side, side), len(data), geometry
)
y = cuqi.distribution.Gaussian(model @ f, cov=noise_std**2)
np.random.seed(0)  # noqa: NPY002
sampler = cuqi.sampler.LinearRTO(cuqi.distribution.JointDistribution(f, y)(y=data), maxit=iteration_count, tol=1e-9)
samples = sampler.sample(draw_count).get_samples().samples
np.savez("peer.npz", draw=samples[:, -1], mean=samples.mean(axis=1))
