"""Jumps along a ridge preserve the target, and their candidates estimate its distant mass."""

import numpy as np
import pytest
from scipy import stats

from bayescli.checkpoint.serialisation import decode, encode
from bayescli.distributions.terms import EnergyTerm
from bayescli.graph import make_variable, parse_formula
from bayescli.posterior.objective import Objective
from bayescli.solvers.mcmc.kernel import ChainState
from bayescli.solvers.mcmc.metropolis_hastings import RandomWalkKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.ridge_jumps import Ridge, RidgeJumps
from bayescli.solvers.mcmc.scale_matrices import DiagonalScale

CHAIN_COUNT = 4000


def test_restored_kernel_preserves_a_curved_target_and_estimates_its_distant_mass(rng):
    variable = make_variable((2,))
    energy = EnergyTerm(parse_formula("x[0]**2 / 2 + (x[1] - x[0]**2)**2 / 2", {"x": variable}))
    target = Objective([energy], variable, np.full(2, -np.inf), np.full(2, np.inf))
    # The knots are off the true ridge and end within the bulk, and the proposal is far from the marginal density.
    knots = np.array([[-1.0, 0.5], [0, 0], [1, 2], [3, 8]])
    ridge = Ridge(0, knots, np.array([0.1, 0.3, 0.6]), np.array([0, 0, 4.0]), np.array([0, 0, 0.1]))
    walk = RandomWalkKernel(target, Mixture.from_gaussian(np.zeros(2), DiagonalScale(np.full(2, 0.01))))
    references = {"target": target}
    kernel = decode(encode(RidgeJumps(target, walk, [ridge], period=2, thin=1), references), references)
    values, residuals = rng.standard_normal((2, CHAIN_COUNT))
    points = np.column_stack([values, values**2 + residuals])
    state, _ = kernel.advance(ChainState(points, target.evaluate(points)), rng, 20)
    final_values = state.points[:, 0]
    assert np.corrcoef(values, final_values)[0, 1] < 0.7
    assert stats.kstest(final_values, stats.norm.cdf).pvalue > 1e-3
    assert stats.kstest(state.points[:, 1] - final_values**2, stats.norm.cdf).pvalue > 1e-3
    assert kernel.matches_energies(state)
    ((count, distant_count, _),) = state.statistics.kernel_totals["estimated_moments"]
    assert distant_count / count == pytest.approx(stats.norm.cdf(3) - stats.norm.cdf(1), rel=0.05)
    assert kernel.measure_missed_mass(state).mass == 0
