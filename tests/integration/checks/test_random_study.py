"""The quadrature of the random study against closed forms, and a slice of that study."""

from dataclasses import replace

import numpy as np
import pytest
from benchmarks.random_study.oracle import build_case, compute_marginals
from benchmarks.random_study.problem import RandomProblem
from benchmarks.random_study.quadrature import Axis, build_converged_grids
from benchmarks.random_study.runs import run_case, run_estimator
from scipy import stats

REAL_LINE = Axis(-np.inf, np.inf, 0, 10)
SEED = 1


def compute_exact_marginal(rng, compute_log_density, axes, compute_quantity):
    problem = RandomProblem([], {}, axes, compute_log_density, lambda points: {"x": compute_quantity(points)}, 100)
    return compute_marginals(problem, rng)["x"]


def test_quadrature_gives_the_student_posterior_of_a_slope(rng):
    times = np.arange(8.0)
    data = rng.normal(1 + 2 * times, 0.1)

    def compute_log_density(points):
        intercepts, slopes, stds = points.T[:, :, None]
        return -np.sum(((data - intercepts - slopes * times) / stds) ** 2, axis=1) / 2 - 9 * np.log(stds[:, 0])

    axes = [REAL_LINE, REAL_LINE, Axis(0, np.inf, 1, 1, is_logarithmic=True)]
    marginal = compute_exact_marginal(rng, compute_log_density, axes, lambda points: points[:, 1:2])
    fit = stats.linregress(times, data)
    expected = stats.t(6, fit.slope, fit.stderr)
    assert marginal.compute_interval_masses(*expected.interval(0.95))[0] == pytest.approx(0.95, abs=0.004)
    assert marginal.compute_moments()[1] == pytest.approx(expected.std(), rel=0.02)


def test_quadrature_weighs_a_narrow_mode_against_a_wide_one(rng):
    """The first residual has the slopes 90 and 10 at its two roots, so the masses of the modes are 0.1 and 0.9."""

    def compute_log_density(points):
        x, y = points.T
        return -((np.where(x > 0, 9 * x, -x) - 7) ** 2 + (x - y) ** 2) / (2 * 0.1**2)

    marginal = compute_exact_marginal(rng, compute_log_density, [REAL_LINE] * 2, lambda points: points[:, :1])
    assert marginal.compute_interval_masses(0, np.inf)[0] == pytest.approx(0.1, abs=0.004)


def test_count_has_a_closed_and_an_open_mass(rng):
    """A Poisson count with an exponential rate is geometric."""
    axes = [Axis(0, np.inf, 1, 1)]
    marginal = compute_exact_marginal(rng, lambda points: -points[:, 0], axes, stats.poisson)
    np.testing.assert_allclose(np.ravel(marginal.compute_interval_masses(0, 3)), [15 / 16, 3 / 8], atol=0.002)


def test_quadrature_rejects_a_density_that_it_cannot_resolve(rng):
    assert build_converged_grids(lambda points: 20 * rng.normal(size=len(points)), [REAL_LINE], 1, rng) is None


def test_study_detects_an_uncorrected_interval():
    case = build_case(SEED, 0)
    assert run_estimator(case, "MAP", {"interval": "gaussian"}).is_wrong
    invalid = replace(case, problem=replace(case.problem, spec=case.problem.spec | {"noise": "unknown"}))
    assert not run_estimator(invalid, "MAP", {}).is_trusted


@pytest.mark.parametrize("index", [0, 1, 6, 10, 24])
def test_random_problem_has_the_exact_intervals(index):
    for run in run_case(SEED, index).runs:
        assert run.is_trusted
        assert not run.omitted_names
        assert not run.is_wrong
