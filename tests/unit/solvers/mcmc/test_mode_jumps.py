"""Jumps of blocks leave their target invariant, and the blocks are those of the target's factors."""

import numpy as np
from scipy import stats

from bayescli.distributions.terms import EnergyTerm
from bayescli.graph import make_variable, parse_formula
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.kernel import ChainState
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.mode_jumps import BlockJumps, ModeBlocks
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale, factorise_gram


def build_objective(energy, size):
    x = make_variable((size,))
    return Objective([EnergyTerm(parse_formula(energy, {"x": x}))], x, np.full(size, -np.inf), np.full(size, np.inf))


def test_jumps_between_arbitrary_options_preserve_a_gaussian(rng):
    target = build_objective("sum(x**2) / 2", 3)
    centres = np.array([[-1, 0.3, -1], [0.5, -0.5, 0.2], [np.inf, np.inf, 1.5]])
    widths = np.array([[1, 0.5, 0.3], [0.4, 1.5, 1], [1, 1, 0.6]])
    kernel = BlockJumps(target, np.array([2, 0, 1]), np.array([0, 2]), np.array([2, 3]), centres, widths)
    points = rng.normal(size=(10_000, 3))
    state, _ = kernel.advance(ChainState(points, target.evaluate(points)), rng, 10)
    assert state.statistics.accepted.mean() > 1
    assert all(stats.kstest(draws, stats.norm.cdf).pvalue > 1e-3 for draws in state.points.T)


def test_blocks_are_the_factors_of_the_target():
    """x[0] and x[1] change sign jointly. x[2] has a second mode at 5 that the mixture lacks."""
    target = build_objective("50 * ((x[0] - x[1])**2 + (x[0]**2 - 4)**2 + ((x[2] - 3)**2 - 4)**2 + x[3]**2)", 4)
    means = np.array([[2.0, 2, 1, 0], [-2, -2, 1, 0]])
    blocks = ModeBlocks(target, Mixture(np.ones(2), means, [DiagonalScale(np.full(4, 0.05))] * 2))
    kernel = blocks.build_kernel()
    assert blocks.spans_modes
    assert [indices.tolist() for indices in np.split(kernel.indices, kernel.block_starts[1:])] == [[2], [0, 1]]
    np.testing.assert_allclose(kernel.centres, [[1, 2, 2], [5, -2, -2]], atol=1e-3)


def test_mixture_of_many_components_has_the_sum_of_their_densities(rng):
    weights = rng.random(20)
    means = rng.normal(size=(20, 2))
    rows = rng.normal(size=(20, 4, 2))
    mixture = Mixture(weights, means, [factorise_gram(matrix) for matrix in rows])
    points = mixture.draw(rng, 4000, np.full(4000, 7))
    densities = [stats.multivariate_normal(mean, m.T @ m).pdf(points) for mean, m in zip(means, rows, strict=True)]
    np.testing.assert_allclose(np.exp(mixture.compute_log_density(points)), 2 * np.pi * mixture.weights @ densities)
    np.testing.assert_allclose(np.cov(points.T), rows[7].T @ rows[7], atol=0.1 * np.trace(rows[7].T @ rows[7]))
