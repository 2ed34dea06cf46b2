"""CUQIpy's closed-form MAP estimate. Argument: NOISE_STD. NumPy gives the exact std, faster than CUQIpy's sampling."""

import sys

import cuqi
import numpy as np

noise_std = float(sys.argv[1])
matrix = np.load("K.npy")
prior_covariance = np.load("prior.npy")
f = cuqi.distribution.Gaussian(np.full(len(prior_covariance), 0.2), cov=prior_covariance)
y = cuqi.distribution.Gaussian(cuqi.model.LinearModel(matrix) @ f, cov=noise_std**2)
mean = cuqi.problem.BayesianProblem(y, f).set_data(y=np.load("g.npy")).MAP(disp=False)
covariance = np.linalg.inv(matrix.T @ matrix / noise_std**2 + np.linalg.inv(prior_covariance))
np.savez("peer.npz", mean=np.asarray(mean), std=np.sqrt(np.diag(covariance)))
