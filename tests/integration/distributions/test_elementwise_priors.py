"""Priors with independent elements, against their SciPy distributions."""

import numpy as np
import pytest
from scipy import stats
from support.small_multistart import use_small_multistart


@pytest.mark.parametrize(
    ("prior", "distribution"),
    [
        ({"type": "lognormal", "log_mean": 1, "log_std": 0.3}, stats.lognorm(0.3, scale=np.e)),
        ({"type": "gamma", "shape": 3, "rate": 2}, stats.gamma(3, scale=0.5)),
        ({"type": "inverse_gamma", "shape": 12, "scale": 2}, stats.invgamma(12, scale=2)),
        ({"type": "beta", "a": 0.7, "b": 3}, stats.beta(0.7, 3)),
        ({"type": "student_t", "dof": 12, "location": -2, "scale": 3}, stats.t(12, -2, 3)),
    ],
)
def test_mean_and_std_without_data_are_those_of_the_prior(workspace, monkeypatch, prior, distribution):
    use_small_multistart(monkeypatch)
    result = workspace.solve({"unknowns": ["x"], "prior": prior, "estimator": {"type": "CM", "ess": 1000}})
    assert abs(result["x_CM"] - distribution.mean()) < 4 * result["x_CM_mcse"]
    assert abs(result["x_CM_std"] - distribution.std()) < 4 * result["x_CM_std_mcse"]
