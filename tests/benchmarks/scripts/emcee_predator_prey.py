"""The Lotka-Volterra model by emcee and odeint, with walkers that start near the mode. Argument: STEP_COUNT."""

import sys

import emcee
import numpy as np
from scipy.integrate import odeint
from scipy.optimize import minimize

TIMES = np.load("times.npy")
LOG_DATA = np.log(np.load("g.npy"))
PRIOR_MEANS = np.array([1, 0.05, 1, 0.05])
PRIOR_STDS = np.array([0.5, 0.05, 0.5, 0.05])
WALKER_COUNT = 32
WARMUP_COUNT = 200


def compute_rates(populations, time, birth_rate, predation_rate, death_rate, growth_rate):
    """Return the right-hand side of the equations."""
    hare, lynx = populations.tolist()
    return (birth_rate - predation_rate * lynx) * hare, (growth_rate * hare - death_rate) * lynx


def compute_log_density(logs):
    """Return the log posterior density of the logarithms of 4 rates, 2 initial populations and 2 noise levels."""
    values = np.exp(logs)
    trajectory = odeint(compute_rates, values[4:6], TIMES, args=tuple(values[:4].tolist()), rtol=1e-5, atol=1e-5)
    if trajectory.min() <= 0:
        return -np.inf
    squares = (((values[:4] - PRIOR_MEANS) / PRIOR_STDS) ** 2).sum()
    squares += ((logs[4:6] - np.log(10)) ** 2).sum()
    squares += ((logs[6:] + 1) ** 2).sum()
    squares += (((LOG_DATA - np.log(trajectory)) / values[6:]) ** 2).sum()
    return logs[:4].sum() - len(TIMES) * logs[6:].sum() - squares / 2


start = np.log([0.6, 0.03, 0.8, 0.03, 30, 4, 0.3, 0.3])
mode = minimize(lambda logs: -compute_log_density(logs), start, options={"eps": 1e-4}).x
# With 20% of DESnookerMove, as in emcee's tutorial, every std is about 16% too small.
sampler = emcee.EnsembleSampler(WALKER_COUNT, mode.size, compute_log_density, moves=emcee.moves.DEMove())
sampler.random_state = np.random.RandomState(0).get_state()
walkers = mode + 0.03 * np.random.default_rng(0).normal(size=(WALKER_COUNT, mode.size))
sampler.run_mcmc(walkers, WARMUP_COUNT + int(sys.argv[1]))
np.savez("peer.npz", draws=np.exp(sampler.get_chain(discard=WARMUP_COUNT)).transpose(1, 0, 2))
