"""Helpers for tests of forward models and of their linear operators."""

from functools import cache

import numpy as np
from hypothesis import strategies as st

import bayescli
from bayescli.graph import Program
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun
from support.specs import make_formula_model, make_gaussian

# Hypothesis strategies for the shape of a small array and for a seeded generator.
SMALL_SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)
GENERATORS = st.integers(0, 2**30).map(np.random.default_rng)

DECAY_FORMULA = "a * exp(-k * t)"
DECAY_NOISE_STD = 0.1
DECAY_PRIOR_STD = 3
# The amplitude with which the decay data are generated.
DECAY_AMPLITUDE = 3


def assert_adjoint_identity(operator, rng):
    """Assert that <A x, y> = <x, Aᵀ y> for batches of random vectors."""
    x = rng.normal(size=(3, operator.shape[1]))
    y = rng.normal(size=(2, operator.shape[0]))
    np.testing.assert_allclose(operator.matvec(x) @ y.T, x @ operator.rmatvec(y).T, atol=1e-10)


def predict_data(workspace, forward, values, data_shape):
    """Return the prediction of the model `forward`, for data of `data_shape`, where the unknown f has `values`."""
    values = np.asarray(values, float)
    spec = {
        "unknowns": {"f": {"shape": list(values.shape)}},
        "data": np.zeros(data_shape),
        "forward": forward,
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    problem = ProblemRun(Document.read(workspace.directory / workspace.write_file(spec))).problem
    return Program([problem.unknowns["f"].node], [problem.observations[0].prediction.node])(values)[0]


def write_script(workspace, text, name="model.sh"):
    """Write the executable file `name` with exactly the characters of `text`, and return its path."""
    path = workspace.directory / name
    path.write_bytes(text.encode())
    path.chmod(0o755)
    return path


def make_decay_spec(time_count):
    """Return a spec, without a forward model, that fits a exp(-k t) to `time_count` data at times from 0 to 4."""
    times = np.linspace(0, 4, time_count)
    return {
        "inputs": {"t": times},
        "unknowns": {"a": {"start": 1}, "k": {"start": 1}},
        "data": DECAY_AMPLITUDE * np.exp(-0.7 * times) + 0.1 * np.sin(7 * times),
        "noise": make_gaussian(std=DECAY_NOISE_STD),
        "prior": make_gaussian(std=DECAY_PRIOR_STD),
        "estimator": "MAP",
    }


@cache
def solve_decay_by_formula(time_count):
    """Return the ML and MAP results of the decay spec with exact derivatives, as a reference for black boxes."""
    changes = {"forward": make_formula_model(DECAY_FORMULA), "estimator": ["ML", "MAP"]}
    return bayescli.solve(make_decay_spec(time_count) | changes)


def integrate_decay_rate_moments(time_count, amplitude=None):
    """Return the posterior mean and std of k by quadrature. The amplitude a is fixed unless `amplitude` is None."""
    spec = make_decay_spec(time_count)
    rates = np.linspace(0.3, 1.2, 301)
    amplitudes = np.linspace(2, 4, 201)[:, None] if amplitude is None else np.array([[amplitude]])
    residuals = amplitudes[..., None] * np.exp(-np.outer(rates, spec["inputs"]["t"])) - spec["data"]
    energies = (residuals**2).sum(axis=-1) / DECAY_NOISE_STD**2 / 2 + (
        amplitudes**2 + rates**2
    ) / DECAY_PRIOR_STD**2 / 2
    weights = np.exp(-energies).sum(axis=0)
    mean = np.average(rates, weights=weights)
    return mean, np.average((rates - mean) ** 2, weights=weights) ** 0.5
