"""The exact marginal posteriors of a random problem, and the case that a seed and an index select."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from benchmarks.random_study.curves import draw_curve_problem
from benchmarks.random_study.fields import draw_field_problem
from benchmarks.random_study.problem import RandomProblem
from benchmarks.random_study.quadrature import build_converged_grids

# One problem in this many is a linear-Gaussian field with hyperparameters, and the others are curve fits.
FIELD_PERIOD = 5
# The moments of an element are compared only if both grids give its std within this fraction. Heavy tails prevent that.
STD_TOLERANCE = 0.03
# A bound this close to an integer, as after rounding in an interpolated quantile, counts as that integer.
INTEGER_TOLERANCE = 1e-9


@dataclass
class ExactMarginal:
    """The posterior of one quantity, as a mixture over the nodes of two grids of equal mass."""

    # An array or a frozen distribution of SciPy, of shape (node, element).
    conditional: object
    # The weights of shape (grid, node), which are 0 at the nodes of the other grid.
    weights: np.ndarray

    def compute_moments(self):
        """Return the mean and the std of each element. They are NaN where the grids disagree, or the std is 0."""
        is_array = isinstance(self.conditional, np.ndarray)
        means = self.conditional if is_array else self.conditional.mean()
        variances = 0 if is_array else self.conditional.var()
        mean = self.weights.mean(axis=0) @ means
        grid_stds = np.sqrt(self.weights @ ((means - mean) ** 2 + variances))
        std = np.sqrt(np.mean(grid_stds**2, axis=0))
        is_converged = np.ptp(grid_stds, axis=0) < STD_TOLERANCE * std
        if is_array:
            is_converged &= np.ptp(means, axis=0) > 0
        return np.where(is_converged, mean, np.nan), np.where(is_converged, std, np.nan)

    def compute_interval_masses(self, lower, upper):
        """Return the mass of each closed interval and of each open one, which differ for a discrete quantity."""
        conditional = self.conditional
        if isinstance(conditional, np.ndarray):
            closed = (lower <= conditional) & (conditional <= upper)
            opened = (lower < conditional) & (conditional < upper)
        elif isinstance(getattr(conditional, "dist", None), stats.rv_discrete):
            closed = conditional.cdf(upper + INTEGER_TOLERANCE) - conditional.cdf(lower - INTEGER_TOLERANCE)
            opened = conditional.cdf(upper - INTEGER_TOLERANCE) - conditional.cdf(lower + INTEGER_TOLERANCE)
        else:
            closed = conditional.cdf(upper) - conditional.cdf(lower)
            opened = closed
        weights = self.weights.mean(axis=0)
        return weights @ closed, weights @ opened


@dataclass
class Case:
    """A problem with its exact marginals by name, and the number of earlier draws whose quadrature did not converge."""

    problem: RandomProblem
    marginals: dict[str, ExactMarginal]
    redraw_count: int


def compute_marginals(problem, rng):
    """Return the `ExactMarginal` of each quantity of `problem`, or None if the quadrature does not converge."""
    grids = build_converged_grids(problem.compute_log_density, problem.axes, problem.resolution, rng)
    if grids is None:
        return None
    first, second = grids
    weights = np.block([[first.weights, 0 * second.weights], [0 * first.weights, second.weights]])
    quantities = problem.compute_quantities(np.vstack([first.nodes, second.nodes]))
    return {name: ExactMarginal(conditional, weights) for name, conditional in quantities.items()}


def draw_problem(seed, index, redraw_count=0):
    """Return the `RandomProblem` that `seed` and `index` select, after `redraw_count` discarded ones."""
    rng = np.random.default_rng([seed, index, redraw_count])
    problem = draw_field_problem(rng) if index % FIELD_PERIOD == FIELD_PERIOD - 1 else draw_curve_problem(rng)
    problem.spec["seed"] = int(rng.integers(1_000_000))
    return problem


def build_case(seed, index):
    """Return the first problem of `seed` and `index` whose quadrature converges, as a `Case`."""
    redraw_count = 0
    while True:
        problem = draw_problem(seed, index, redraw_count)
        with np.errstate(over="ignore"):
            marginals = compute_marginals(problem, np.random.default_rng(problem.spec["seed"]))
        if marginals is not None:
            return Case(problem, marginals, redraw_count)
        redraw_count += 1
