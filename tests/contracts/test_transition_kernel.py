"""The contract of `TransitionKernel` and of `warm_up`, for every registered sampler."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

from bayescli.checkpoint import Checkpoint, open_temporary_checkpoint
from bayescli.checkpoint.serialisation import decode, encode
from bayescli.distributions.terms import EnergyTerm
from bayescli.graph import make_variable, parse_formula
from bayescli.linalg.triangular import LowerTriangular
from bayescli.posterior.objective import Objective
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.solvers.mcmc import SAMPLERS
from bayescli.solvers.mcmc.driver import ChainDriver, WarmupExhausted
from bayescli.solvers.mcmc.kernel import ChainState, TransitionKernel
from bayescli.solvers.mcmc.mixture import Mixture
from bayescli.solvers.mcmc.warmup import WarmupContext

# The two elements are independent and skewed, and both have mass at their bounds.
ENERGY = "(x[0] - 0.5)**2 / 2 + 2 * x[1]**2"
MARGINALS = stats.truncnorm(-0.5, np.inf, loc=0.5), stats.truncnorm(0, 2, scale=0.5)
LOWER = np.zeros(2)
UPPER = np.array([np.inf, 1])
# The chains are independent, so their last points give Monte Carlo errors without any autocorrelation.
CHAIN_COUNT = 2000
WARMUP_STEPS = 40
SAMPLING_STEPS = 20
MAX_Z_SCORE = 4

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@dataclass
class WarmedUpSampler:
    kernel: TransitionKernel
    state: ChainState
    target: Objective
    transform: UnconstrainingTransform | None


@pytest.fixture(scope="module", params=SAMPLERS)
def sampler(request):
    """A sampler after a short warm-up from an off-centre approximation, so that a wrong Hastings ratio shows."""
    entry = SAMPLERS[request.param]
    variable = make_variable((2,))
    target = Objective([EnergyTerm(parse_formula(ENERGY, {"x": variable}))], variable, LOWER, UPPER)
    transform = None
    mean = np.array([0.6, 0.5])
    scale_matrix = np.array([[0.5, 0], [0.1, 0.3]])
    if not entry.reflects_at_bounds:
        transform = UnconstrainingTransform(target, np.ones(2, bool))
        target = transform.objective
        mean = np.array([0.1, -0.2])
        scale_matrix = np.array([[1.0, 0], [0.4, 1.5]])
    mixture = Mixture(np.ones(1), mean[None], [LowerTriangular(scale_matrix)], student_fraction=0.2)
    with open_temporary_checkpoint() as checkpoint:
        driver = ChainDriver(np.random.default_rng(1), lambda *_: None, np.inf, checkpoint)
        driver.max_warmup_steps = WARMUP_STEPS
        rounds = entry.load()(driver, WarmupContext(target, mixture, 1000, CHAIN_COUNT))
        warmup = next(rounds)
        assert warmup.chains.state.step_count == 0, "warm_up must yield before its first round"
        with suppress(WarmupExhausted):
            for _ in rounds:
                pass
    return WarmedUpSampler(warmup.kernel, warmup.chains.state, target, transform)


def test_chains_have_the_target_distribution(sampler, rng):
    state, _ = sampler.kernel.advance(sampler.state, rng, SAMPLING_STEPS)
    draws = sampler.kernel.extract_draws(state.points)
    assert (draws != sampler.kernel.extract_draws(sampler.state.points)).any(axis=1).mean() > 0.95
    if sampler.transform:
        draws = sampler.transform.to_declared(draws)
    for values, marginal in zip(draws.T, MARGINALS, strict=True):
        for order in (1, 2):
            powers = values**order
            assert abs(powers.mean() - marginal.moment(order)) < MAX_Z_SCORE * powers.std() / CHAIN_COUNT**0.5
        assert stats.kstest(values, marginal.cdf).pvalue > 1e-4


def test_advance_returns_a_consistent_state_and_modifies_nothing(sampler, rng):
    references = {"target": sampler.target}
    inputs = [sampler.kernel, sampler.state]
    expected = deepcopy(encode(inputs, references))
    state, path = sampler.kernel.advance(sampler.state, rng, 3)
    np.testing.assert_equal(encode(inputs, references), expected)
    assert path.shape == (3, *sampler.state.points.shape)
    np.testing.assert_array_equal(state.points, path[-1])
    assert state.step_count == sampler.state.step_count + 3
    assert sampler.kernel.matches_energies(state)
    assert not sampler.kernel.matches_energies(ChainState(state.points, state.energies + 1))
    accepted = state.statistics.subtract(sampler.state.statistics).accepted
    assert accepted.shape == (CHAIN_COUNT,)
    assert 0 < accepted.mean() <= 3
    assert sampler.kernel.estimate_step_cost(CHAIN_COUNT) > 0


def test_kernel_and_state_from_a_checkpoint_give_the_same_draws(sampler, tmp_path):
    references = {"target": sampler.target}
    with Checkpoint(tmp_path) as checkpoint:
        checkpoint.save(encode([sampler.kernel, sampler.state], references))
    with Checkpoint(tmp_path) as checkpoint:
        checkpoint.prepare_run(resume=True, force=False)
        kernel, state = decode(checkpoint.resumed_state, references)
    expected_state, expected_path = sampler.kernel.advance(sampler.state, np.random.default_rng(2), 2)
    state, path = kernel.advance(state, np.random.default_rng(2), 2)
    np.testing.assert_array_equal(path, expected_path)
    np.testing.assert_equal(encode(state), encode(expected_state))
