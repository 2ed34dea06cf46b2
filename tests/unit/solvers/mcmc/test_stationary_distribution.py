"""Each transition kernel converges to its target, with proposals so poor that a wrong ratio or Jacobian would show."""

import numpy as np
import pytest
from scipy import stats

from bayescli.distributions.terms import EnergyTerm
from bayescli.graph import make_variable, parse_formula
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.objective import Objective
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.solvers.mcmc.gibbs import SliceSweep
from bayescli.solvers.mcmc.kernel import ChainState
from bayescli.solvers.mcmc.metropolis_hastings import IndependenceKernel, RandomWalkKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.nuts import NutsKernel
from bayescli.solvers.mcmc.parallel_tempering import ParallelTempering
from bayescli.solvers.mcmc.pcn import PcnKernel
from bayescli.solvers.mcmc.sinh_arcsinh import SinhArcsinhTransform
from bayescli.solvers.mcmc.split_hmc import SplitHMC

CHAIN_COUNT = 6000
MARGINALS = (stats.gamma(2), stats.beta(2, 3))
MEAN = np.array([0.1, -0.9])
FACTOR = LowerTriangular(np.array([[1.0, 0], [0.4, 1.1]]))
OFF_CENTRE_PROPOSAL = Mixture(np.ones(1), MEAN[None], [FACTOR], student_fraction=0.2)
TRANSFORM = SinhArcsinhTransform(MEAN, np.array([1.5, 0.7]), np.array([-0.6, 0.4]), np.array([1, 0.7]))
KERNELS = {
    "random_walk": lambda target: RandomWalkKernel(target, OFF_CENTRE_PROPOSAL, 1.2, jitter=0.5),
    "independence": lambda target: IndependenceKernel(target, OFF_CENTRE_PROPOSAL),
    "slice": lambda target: SliceSweep(target, FACTOR),
    "pcn": lambda target: PcnKernel(target, MEAN, FACTOR, 0.8),
    "hmc": lambda target: SplitHMC(target, MEAN, FACTOR, 1.0),
    "nuts": lambda target: NutsKernel(target, MEAN, FACTOR, 0.8),
    "transformed_hmc": lambda target: SplitHMC(target, MEAN, FACTOR, 0.7, transform=TRANSFORM),
    "tempering": lambda target: ParallelTempering(
        target,
        OFF_CENTRE_PROPOSAL,
        np.array([1, 0.4, 0]),
        np.array([MEAN] * 3),
        np.array([FACTOR.matrix] * 3),
        np.ones(3),
        np.zeros(3),
        modes=Mixture(np.ones(2), np.array([MEAN, -MEAN]), [FACTOR] * 2),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
@np.errstate(all="ignore")
def test_chains_from_one_point_converge_to_the_target(rng, name):
    x = make_variable((2,))
    term = EnergyTerm(parse_formula("x[0] - log(x[0]) - log(x[1]) - 2 * log(1 - x[1])", {"x": x}))
    unconstrained = UnconstrainingTransform(Objective([term], x, np.zeros(2), np.array([np.inf, 1])), np.ones(2, bool))
    kernel = KERNELS[name](unconstrained.objective)
    if name == "tempering":
        state = ChainState(np.zeros((CHAIN_COUNT, 6)), kernel.compute_energies(np.zeros((CHAIN_COUNT, 3, 2))))
    else:
        points = np.zeros((CHAIN_COUNT, 2))
        state = ChainState(points, unconstrained.objective.evaluate(points))
    step_count = 15 if name in ("slice", "nuts") else 50
    final_points = kernel.advance(state, rng, step_count)[1][-1]
    draws = unconstrained.to_declared(kernel.extract_draws(final_points))
    for element_draws, marginal in zip(draws.T, MARGINALS, strict=True):
        assert stats.kstest(element_draws, marginal.cdf).pvalue > 1e-3


def test_sinh_arcsinh_inverse_and_derivatives_are_consistent(rng):
    transformed = 3 * rng.normal(size=(50, 2))
    points, derivatives, log_derivative_slopes = TRANSFORM.invert(transformed)
    upper_points, upper_derivatives, _ = TRANSFORM.invert(transformed + 1e-5)
    lower_points, lower_derivatives, _ = TRANSFORM.invert(transformed - 1e-5)
    np.testing.assert_allclose(TRANSFORM.apply(points), transformed, atol=1e-12)
    np.testing.assert_allclose(derivatives, (upper_points - lower_points) / 2e-5, rtol=1e-7)
    np.testing.assert_allclose(log_derivative_slopes, np.log(upper_derivatives / lower_derivatives) / 2e-5, atol=1e-7)
