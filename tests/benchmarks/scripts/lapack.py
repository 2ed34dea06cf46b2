"""The minimal LAPACK calls for a posterior mean and std, in place and without checks. Argument: NOISE_STD."""

import sys

import numpy as np
from scipy.linalg import blas, lapack

noise_std = float(sys.argv[1])
matrix = np.load("K.npy")
data = np.load("g.npy")
factor, _ = lapack.dpotrf(np.load("prior.npy").T, overwrite_a=True)
precision, _ = lapack.dpotri(factor, overwrite_c=True)
precision = blas.dsyrk(noise_std**-2, matrix.T, beta=1, c=precision, overwrite_c=True)
factor, _ = lapack.dpotrf(precision, overwrite_a=True)
root, _ = lapack.dtrtri(factor, overwrite_c=True)
mean = 0.2 + root @ (root.T @ (matrix.T @ (data - matrix @ np.full(len(root), 0.2)))) / noise_std**2
np.savez("peer.npz", mean=mean, std=np.sqrt(np.einsum("ij,ij->i", root, root)))
