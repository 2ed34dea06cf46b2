"""Signals, point spread functions and priors for tests of edge-preserving reconstruction."""

import numpy as np

from support.oracles import build_dense_matrix, convolve
from support.specs import make_matrix_model

SYMMETRIC_PSF = np.outer([0.2, 0.6, 0.2], [0.25, 0.5, 0.25])


def make_total_variation(scale, **settings):
    """Return the block of a total variation prior."""
    return {"type": "total_variation", "scale": scale} | settings


def make_piecewise_constant(*shape):
    """Return an array of the shape `shape` that holds a box and a half-space of different heights."""
    coordinates = np.indices(shape) / np.reshape(shape, (-1, *[1] * len(shape)))
    is_in_box = abs(coordinates - 0.4).max(axis=0) < 0.25
    is_in_half_space = coordinates.sum(axis=0) > 0.7 * len(shape)
    return np.where(is_in_box, 1.0, 0) + np.where(is_in_half_space, 0.6, 0)


def make_deconvolution(noise, size=80):
    """Return the matrix of a one-dimensional blur, and a MAP spec for it that lacks data and a prior."""
    psf = np.array([0.1, 0.2, 0.4, 0.2, 0.1])
    matrix = build_dense_matrix(lambda signal: convolve(signal, psf, "reflect"), (size,))
    spec = {"unknowns": {"f": {"shape": size}}, "forward": make_matrix_model(matrix), "noise": noise}
    return matrix, spec | {"estimator": "MAP"}
