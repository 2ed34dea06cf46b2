"""Specs and quadrature references for the tests of sampling."""

import numpy as np
from scipy import stats

from support.assertions import assert_moments
from support.specs import make_energy, make_formula_model, make_gaussian, make_matrix_model

# A banana-shaped density without data, and its moments by quadrature.
BANANA = {"unknowns": {"f": {"shape": 2}}, "prior": make_energy("10 * (f[0]**2 - f[1])**2 + (f[1] - 1/4)**4")}
BANANA_MEAN = np.array([0, 0.38582])
BANANA_STD = np.array([0.63700, 0.40738])

DECAY_TIMES = np.array([0.5, 1, 2, 3])
DECAY_DATA = np.array([1.5, 1.3, 0.4, 0.5])
# It is skewed, and has a nonzero prior mean and an active bound, so that a wrong ratio or a missing Jacobian shows.
DECAY = {
    "inputs": {"t": DECAY_TIMES},
    "unknowns": {"a": {}, "k": {"upper": 2}},
    "data": DECAY_DATA,
    "forward": make_formula_model("a * exp(-k * t)"),
    "noise": make_gaussian(std=0.5),
    "prior": {"a": make_gaussian(mean=2, std=1.5), "k": {"type": "gamma", "shape": 1.5, "rate": 1}},
}

# A linear model of three elements, which is small enough for quadrature under any noise and prior.
LINEAR_MATRIX = np.array([[1.0, 0.6, 0.1], [0.5, 1.0, 0.4], [0.2, 0.3, 1.0], [1.0, 0.1, 0.7]])
LINEAR_DATA = np.array([1.0, 0, 3, 2])
LINEAR = {"data": LINEAR_DATA, "forward": make_matrix_model(LINEAR_MATRIX), "noise": make_gaussian(std=0.8)}


def compute_linear_log_likelihood(points):
    """Return the log-likelihood of `LINEAR` at the columns of `points`."""
    return stats.norm.logpdf(LINEAR_DATA[:, None], LINEAR_MATRIX @ points, 0.8).sum(axis=0)


def make_estimator(method="auto", **options):
    """Return the `estimator` key of a spec for MCMC, by default with the default ESS."""
    return {"estimator": {"type": "MCMC", "method": method} | options}


def make_density(formula, ess=1000, **unknown):
    """Return a spec that samples exp(-`formula`) for one unknown `x` with the settings `unknown`."""
    return {"unknowns": {"x": unknown}, "prior": make_energy(formula)} | make_estimator(ess=ess)


def make_midpoint_grid(*ranges, count=400):
    """Return the coordinate arrays of the midpoint rule with `count` cells in each of `ranges`."""
    axes = (lower + (upper - lower) * (np.arange(count) + 0.5) / count for lower, upper in ranges)
    return np.meshgrid(*axes, indexing="ij")


def make_staggered_grid(lower, upper, count, size):
    """Return midpoints shaped (element, node). Each axis has a different cell count, to avoid equal elements."""
    axes = [lower + (np.arange(count + axis) + 0.5) * (upper - lower) / (count + axis) for axis in range(size)]
    return np.reshape(np.meshgrid(*axes, indexing="ij"), (size, -1))


def compute_grid_moments(values, log_density):
    """Return the mean and the std of each row of `values`, whose columns are the nodes of a uniform grid."""
    weights = np.exp(log_density - log_density.max())
    mean = values @ weights / weights.sum()
    return mean, np.sqrt((values - mean[:, None]) ** 2 @ weights / weights.sum())


def assert_matches_quadrature(result, log_density, **grids):
    """Assert that the moments of each scalar unknown in `grids` match those under `log_density` on that grid."""
    for name, grid in grids.items():
        (mean,), (std,) = compute_grid_moments(grid.reshape(1, -1), log_density.ravel())
        assert_moments(result, name, mean, std)
