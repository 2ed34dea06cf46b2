"""Chains match densities whose moments are known, within their Monte Carlo errors."""

import arviz
import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_moments
from support.sampling import BANANA, BANANA_MEAN, BANANA_STD, make_density, make_estimator


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="adapted"),
        pytest.param({"proposal": {"type": "random_walk", "std": 0.7}}, id="random walk"),
        pytest.param({"proposal": {"type": "random_walk", "covariance": [[0.6, 0.1], [0.1, 0.3]]}}, id="correlated"),
        # It is off centre, so that a Hastings ratio with swapped or missing proposal densities is far off.
        pytest.param({"proposal": {"type": "independent", "mean": [0.5, 0.9], "std": [1, 0.8]}}, id="independent"),
    ],
)
def test_banana_density(workspace, options):
    ess = 1000
    result = workspace.solve(BANANA | {"derived": {"square": "f[0]**2"}} | make_estimator(ess=ess, **options))
    assert_moments(result, "f", BANANA_MEAN, BANANA_STD)
    assert abs(result["square_CM"] - BANANA_STD[0] ** 2) < 4 * result["square_CM_mcse"]
    posterior = arviz.from_dict({"posterior": result.samples})
    max_rhat = arviz.rhat(posterior).dataset.to_dataarray().max()
    assert max_rhat == pytest.approx(result.diagnostics["rhat_max"])
    assert max_rhat < 1.01
    assert arviz.ess(posterior).dataset.to_dataarray().min() >= ess


@pytest.mark.parametrize(
    ("formula", "bounds", "expected"),
    [
        pytest.param("x", {"lower": 2}, stats.expon(2), id="lower bound"),
        pytest.param("x**2 / 2", {"upper": -1}, stats.truncnorm(-np.inf, -1), id="upper bound"),
        pytest.param("x**2 / 2", {"lower": -3.8}, stats.truncnorm(-3.8, np.inf), id="distant bound"),
        pytest.param("x + log(x) / 2", {"lower": 0}, stats.gamma(0.5), id="pole"),
        pytest.param("x - 2 * log(x)", {}, stats.gamma(3), id="undefined region"),
        pytest.param("-log(x - 1) - 4 * log(4 - x)", {"lower": 1, "upper": 4}, stats.beta(2, 5, 1, 3), id="interval"),
        pytest.param("3 * abs(x - 2)", {}, stats.laplace(2, 1 / 3), id="nonsmooth"),
        pytest.param("x**4", {}, stats.gennorm(4), id="no curvature"),
        pytest.param("4 * log(1 + x**2 / 7)", {}, stats.t(7), id="heavy tails"),
        pytest.param("(x - 1e9)**4 * 1e8", {"lower": -1e20, "upper": 1e20}, stats.gennorm(4, 1e9, 0.01), id="offset"),
    ],
)
def test_univariate_density(workspace, formula, bounds, expected):
    ess = 8000
    result = workspace.solve(make_density(formula, ess, **bounds))
    assert_moments(result, "x", expected.mean(), expected.std())
    assert stats.kstest(result.samples["x"].ravel(), expected.cdf).statistic < 2 / ess**0.5
    assert_close(expected.cdf([result["x_CM_lower"], result["x_CM_upper"]]), [0.025, 0.975], 0.008)


def test_specified_random_walk_is_rejected_at_a_bound(workspace):
    spec = {
        "unknowns": ["x"],
        "prior": {"type": "uniform", "lower": 1, "upper": 3},
        "estimator": {"type": "CM", "ess": 8000, "proposal": {"type": "random_walk", "std": 2}},
    }
    assert_moments(workspace.solve(spec), "x", 2, 3**-0.5)


@pytest.mark.parametrize(("weight", "centre", "width"), [(0.4, -20, 0.1), (0.005, 25, 1), (0.5, 300, 5)])
def test_distant_mode_gets_its_weight(workspace, weight, centre, width):
    formula = f"-logaddexp(log({1 - weight}) - x**2 / 2, log({weight / width}) - ((x - {centre}) / {width})**2 / 2)"
    mean = weight * centre
    mean_square = 1 - weight + weight * (centre**2 + width**2)
    assert_moments(workspace.solve(make_density(formula, 4000, start=0.3)), "x", mean, np.sqrt(mean_square - mean**2))


def test_quantity_without_a_variance_has_an_infinite_std(workspace):
    """Student's t with 1.8 degrees of freedom has a mean but no variance. Its arctangent is bounded."""
    spec = {"unknowns": ["x"], "prior": {"type": "student_t", "dof": 1.8, "scale": 1}, "derived": {"y": "arctan(x)"}}
    result = workspace.solve(spec | {"estimator": "CM"})
    expected_std = stats.t(1.8).expect(lambda x: np.arctan(x) ** 2) ** 0.5
    assert result["x_CM_std"] == np.inf
    assert result["y_CM_std"] == pytest.approx(expected_std, abs=5 * result["y_CM_std_mcse"])
    assert "heavy_tails" in result.note_codes
