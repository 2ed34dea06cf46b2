"""Reference implementations in dense textbook algebra, which use no code of the product."""

import numpy as np
from scipy import ndimage, signal, special

# Distances are at least this large, because the Bessel function in the Matérn kernel is infinite at 0.
MIN_MATERN_DISTANCE = 1e-12


def build_dense_matrix(operator, shape):
    """Return the matrix of a linear `operator` on arrays of the shape `shape`, flattened in row-major order."""
    return np.array([operator(unit.reshape(shape)).ravel() for unit in np.eye(np.prod(shape))]).T


def convolve(array, psf, boundary):
    """Convolve `array` with `psf` under the `boundary` condition of a spec."""
    if boundary == "valid":
        return signal.convolve(array, psf, "valid")
    return ndimage.convolve(array, psf, mode={"reflect": "reflect", "zero": "constant", "periodic": "wrap"}[boundary])


def build_difference_matrix(shape, boundary="reflect"):
    """Return the first differences along each axis of an array of the shape `shape`, stacked by axis."""

    def build_axis_matrix(axis):
        pad_widths = [(0, 0)] * len(shape)
        pad_widths[axis] = {"reflect": (0, 0), "zero": (1, 1), "periodic": (0, 1)}[boundary]
        mode = "wrap" if boundary == "periodic" else "constant"
        return build_dense_matrix(lambda array: np.diff(np.pad(array, pad_widths, mode), axis=axis), shape)

    return np.vstack([build_axis_matrix(axis) for axis in range(len(shape))])


def build_kernel_matrix(points, kind, length, nu=None):
    """Return the correlation matrix of the kernel type `kind` between the rows of `points`."""
    distances = np.linalg.norm((points[:, None] - points) / length, axis=-1)
    if kind != "matern":
        return np.exp(-distances if kind == "exponential" else -(distances**2) / 2)
    arguments = np.sqrt(2 * nu) * np.maximum(distances, MIN_MATERN_DISTANCE)
    return 2 ** (1 - nu) / special.gamma(nu) * arguments**nu * special.kv(nu, arguments)


def build_grid_points(shape, steps=1.0):
    """Return the coordinates of the cells of a grid in row-major order, shaped (cell, axis)."""
    return np.indices(shape).reshape(len(shape), -1).T * np.asarray(steps)


def compute_posterior(matrix, data, noise, precision, mean=0.0):
    """Return the posterior mean and covariance for a prior `precision`. `noise` is a covariance or one variance."""
    weighted_transpose = np.linalg.solve(noise, matrix).T if np.ndim(noise) else matrix.T / noise
    covariance = np.linalg.inv(weighted_transpose @ matrix + precision)
    return covariance @ (weighted_transpose @ data + precision @ np.broadcast_to(mean, len(precision))), covariance


def compute_kriging_posterior(matrix, data, noise, prior, mean=0.0):
    """Return the posterior mean and covariance for the covariances `noise` and `prior`. The prior may be singular."""
    prior_mean = np.broadcast_to(mean, len(prior))
    gain = np.linalg.solve(matrix @ prior @ matrix.T + noise, matrix @ prior).T
    return prior_mean + gain @ (data - matrix @ prior_mean), prior - gain @ matrix @ prior
