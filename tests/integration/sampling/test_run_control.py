"""The length, the seed, the budget and the memory of a run, and the checks that fail when its draws are unreliable."""

import numpy as np
import pytest
from support import make_energy, make_gaussian
from support.sampling import BANANA, DECAY, LINEAR_DATA, make_density, make_estimator


def make_random_walk(std):
    return {"type": "random_walk", "std": std}


@pytest.mark.parametrize("proposal", [{}, {"proposal": make_random_walk(0.7)}], ids=["adapted", "specified"])
def test_fixed_length_thinning_and_acceptance_rate(workspace, proposal):
    options = {"chains": 3, "warmup": 700} | proposal
    result = workspace.solve(BANANA | make_estimator(draws=3000, **options), exit_code=None)
    draws = result.samples["f"]
    assert draws.shape == (3, 3000, 2)
    assert result.diagnostics["warmup"] == 700
    assert result.diagnostics["acceptance_rate"] == pytest.approx(np.diff(draws, axis=1).any(axis=2).mean(), abs=1e-3)
    thinned = workspace.solve(BANANA | make_estimator(draws=1000, thin=3, **options), exit_code=None)
    np.testing.assert_array_equal(thinned.samples["f"], draws[:, 2::3])


def test_only_the_seed_determines_the_draws(workspace):
    spec = BANANA | {"estimator": "MCMC"}
    result = workspace.solve(spec)
    with_map = workspace.solve(spec | {"estimator": ["MAP", "MCMC"]})
    assert result.summary["outputs"]["samples.npz"] == with_map.summary["outputs"]["samples.npz"]
    assert workspace.solve(spec | {"seed": 1})["f_CM"][0] != result["f_CM"][0]


def test_budget_ends_a_run_reproducibly(workspace, monkeypatch):
    monkeypatch.setattr("bayescli.solvers.mcmc.driver.DEFAULT_BUDGET_NS", 1e8)
    spec = BANANA | make_estimator(proposal=make_random_walk(1e-3))
    first = workspace.solve(spec, exit_code=3)
    second = workspace.solve(spec, exit_code=3)
    np.testing.assert_array_equal(first.samples["f"], second.samples["f"])
    assert "too small" in first.notes


def make_failing_case(spec, check, case_id, **options):
    estimator = {"estimator": {"type": "CM"} | options} if options else {}
    return pytest.param(spec | estimator, check, id=case_id)


@pytest.mark.parametrize(
    ("spec", "check"),
    [
        make_failing_case(make_density("log(1 + x**2)"), "tails", "cauchy"),
        make_failing_case(
            {"unknowns": ["x"], "prior": {"type": "student_t", "dof": 0.5, "scale": 1}}, "tails", "student", ess=1000
        ),
        make_failing_case(make_density("tanh(x)**2 * 5"), "proper", "improper"),
        make_failing_case(make_density("x**4") | {"derived": {"y": "log(x)"}}, "finite", "undefined quantity"),
        make_failing_case(BANANA, "ess", "timeout before ess", ess=10**10, max_time=0.3),
        make_failing_case(BANANA, "length", "timeout before draws", draws=10**7, max_time=0.3),
        make_failing_case(BANANA, "ess", "all rejected", draws=50, proposal=make_random_walk(1e9)),
        make_failing_case(make_density("x**2 / 2"), "stuck", "stuck", draws=300, proposal=make_random_walk(1e9)),
        make_failing_case(
            make_density("(x**2 - 25)**2"), "rhat", "separate modes", draws=3000, proposal=make_random_walk(0.15)
        ),
        make_failing_case(
            {"unknowns": ["x"], "prior": "flat"}, "drift", "drift", draws=3000, warmup=0, proposal=make_random_walk(100)
        ),
        make_failing_case(
            {"unknowns": ["x"], "prior": make_energy("x**2 / 2 + 1e4 * (x > 0.5)")},
            "divergences",
            "discontinuity",
            method="nuts",
            draws=20,
            warmup=10,
        ),
    ],
)
def test_unreliable_chains_fail_a_check(workspace, monkeypatch, spec, check):
    # A busy machine must not interrupt the mode search that precedes the chains.
    monkeypatch.setattr("bayescli.core.deadline.MIN_GRACE_SECONDS", 600)
    # Chains that cannot converge run until their budget is spent.
    monkeypatch.setattr("bayescli.solvers.mcmc.driver.DEFAULT_BUDGET_NS", 5e9)
    assert check in workspace.solve(spec, exit_code=3).failed_checks


@pytest.mark.parametrize(
    "spec", [DECAY, {"unknowns": {"a": {}, "k": {}}, "prior": make_gaussian(mean=3, std=2)}], ids=["chains", "exact"]
)
def test_bounded_memory_changes_no_moment_and_loses_no_draw(workspace, monkeypatch, spec):
    spec = spec | make_estimator(draws=9001)
    expected = workspace.solve(spec)
    monkeypatch.setattr("bayescli.core.limits.MAX_RETAINED_ELEMENTS", 8000)
    result = workspace.solve(spec)
    np.testing.assert_array_equal(result.samples["k"], expected.samples["k"])
    for key in ("a_CM", "k_CM_std", "CM_covariance"):
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-10)
    assert result["k_CM_mcse"] == pytest.approx(expected["k_CM_mcse"], rel=0.25)
    assert result["k_CM_upper"] == pytest.approx(expected["k_CM_upper"], rel=0.1)


def test_single_precision_draws_keep_the_interval_of_a_large_offset(workspace, monkeypatch):
    spec = {
        "data": 1e9 + LINEAR_DATA,
        "forward": "identity",
        "noise": make_gaussian(std=0.01),
        "prior": {"type": "total_variation", "scale": 0.6},
    } | make_estimator(draws=300)
    expected = workspace.solve(spec)
    monkeypatch.setattr("bayescli.core.limits.MAX_DOUBLE_PRECISION_ELEMENTS", 0)
    result = workspace.solve(spec)
    np.testing.assert_array_equal(result.samples["f"], expected.samples["f"])
    for key in ("f_CM", "f_CM_std", "f_CM_lower", "f_CM_mcse"):
        np.testing.assert_allclose(result[key], expected[key], rtol=0, atol=3e-6)
