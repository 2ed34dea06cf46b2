"""`each`, compared with closed forms and with individual solutions of the same problems."""

import numpy as np
import pytest
from scipy.io import loadmat
from scipy.optimize import curve_fit
from support import assert_close, make_covariance, make_formula_model, make_gaussian, make_matrix_model

TIMES = np.linspace(0, 4, 12)
DECAY_SPEC = {
    "inputs": {"t": TIMES},
    "unknowns": {"a": {"start": 2}, "k": {"start": 1}},
    "forward": make_formula_model("a * exp(-k * t)"),
    "noise": make_gaussian(std=0.05),
    "estimator": "ML",
    "each": ["data"],
}


def simulate_decays(rng, problem_count=12):
    """Return noisy exponential decays, of shape (problem_count, len(TIMES))."""
    amplitudes = rng.uniform(1, 4, (problem_count, 1))
    rates = rng.uniform(0.3, 1, (problem_count, 1))
    return amplitudes * np.exp(-rates * TIMES) + rng.normal(0, 0.05, (problem_count, TIMES.size))


def make_per_problem_matrix_spec(matrices, data):
    """Return a spec that samples a linear problem for each of `matrices`, which cannot be solved as a batch."""
    return {
        "inputs": {"K": matrices},
        "data": data,
        "each": ["data", "K"],
        "forward": make_matrix_model("K"),
        "noise": make_gaussian(std=1),
        "prior": make_gaussian(std=2),
        "estimator": "MCMC",
    }


def assert_matches_individual_solves(workspace, spec, result, indices):
    """Assert that `result` has the arrays and the status of a separate solve of each of the problems `indices`."""
    for index in indices:
        inputs = {name: values[index] if name in spec["each"] else values for name, values in spec["inputs"].items()}
        reference = workspace.solve(spec | {"inputs": inputs, "data": spec["data"][index], "each": []}, exit_code=None)
        assert result["trusted"][index] == (reference.exit_code == 0)
        for key, expected in reference.arrays.items():
            tolerance = 2e-4 * np.nanmax(abs(expected))
            np.testing.assert_allclose(result[key][index], expected, rtol=1e-4, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("method", ["dense", "data_space", "cg"])
def test_linear_problems_reuse_one_factorisation(workspace, rng, method):
    matrix = rng.normal(size=(5, 60))
    prior_covariance = make_covariance(rng, 60)
    data = rng.normal(size=(300, 5))
    prior_means = rng.normal(size=(300, 60))
    result = workspace.solve(
        {
            "inputs": {"eta": prior_means},
            "data": data,
            "each": ["data", "eta"],
            "forward": make_matrix_model(matrix),
            "noise": make_gaussian(std=0.3),
            "prior": make_gaussian(mean="eta", covariance=prior_covariance),
            "derived": {"total": "2 * sum(f)"},
            "estimator": {"type": "CM", "method": method},
        }
    )
    gain = prior_covariance @ matrix.T @ np.linalg.inv(matrix @ prior_covariance @ matrix.T + 0.09 * np.eye(5))
    means = prior_means + (data - prior_means @ matrix.T) @ gain.T
    std = np.sqrt(np.diag(prior_covariance - gain @ matrix @ prior_covariance))
    assert result.diagnostics["solved_alone"] == 0
    assert_close(result["f_CM"], means, 1e-3 if method == "cg" else 1e-9)
    assert_close(result["f_CM_upper"], means + 1.959964 * std, 1e-3)
    assert_close(result["total_CM"], 2 * means.sum(axis=1), 1e-3)
    assert_close(result["CM_chi_squared"], ((data - means @ matrix.T) ** 2).sum(axis=1) / 0.09, 1e-2)
    assert result["trusted"].tolist() == [True] * 300


def test_batched_fits_match_curve_fit(workspace, rng):
    data = simulate_decays(rng, 60)
    result = workspace.solve(DECAY_SPEC | {"data": data, "noise": make_gaussian(std="auto")})
    fits = [curve_fit(lambda t, a, k: a * np.exp(-k * t), TIMES, row, [2, 1], xtol=1e-12, ftol=1e-12) for row in data]
    estimates, covariances = zip(*fits, strict=True)
    assert result.diagnostics["solved_alone"] == 0
    assert_close(np.column_stack([result["a_ML"], result["k_ML"]]), estimates, 1e-5)
    np.testing.assert_allclose(result["ML_covariance"], covariances, rtol=1e-3)


@pytest.mark.parametrize(
    "case",
    ["missing", "std", "auto", "prior", "counts", "student", "log", "bound", "complex", "predict", "start", "line"],
)
def test_batched_solution_matches_individual_solves(workspace, rng, case):
    data = simulate_decays(rng)
    per_problem_input = {"each": ["data", "s"], "inputs": {"t": TIMES, "s": rng.uniform(0.5, 1.5, len(data))}}
    incomplete_data = np.where(rng.random(data.shape) < 0.15, np.nan, data)
    changes_by_case = {
        "missing": {"data": incomplete_data},
        "std": per_problem_input | {"noise": make_gaussian(std={"formula": "s * 0.05"}), "truth": {"a": "s", "k": 1}},
        "auto": {"data": incomplete_data, "noise": make_gaussian(std="auto"), "predict": {"t": [5, 6]}},
        "prior": per_problem_input | {"prior": make_gaussian(mean="s", std=0.3), "estimator": ["MAP", "ML"]},
        "counts": {"data": rng.poisson(5 * abs(data)) * 1.0, "noise": {"type": "poisson", "background": 0.2}},
        "student": {"noise": {"type": "student_t", "dof": 4, "scale": 0.08}},
        "log": {"data": abs(data), "noise": {"type": "lognormal", "log_std": 0.2}},
        "bound": {"unknowns": {"a": {"start": 2, "upper": 2.5}, "k": {"start": 1}}},
        "complex": {"data": data + 1j * data[::-1], "forward": make_formula_model("a * exp(-k * t) * (1 + 1j)")},
        "predict": per_problem_input | {"forward": make_formula_model("a * exp(-k * s * t)"), "predict": {"t": [5, 6]}},
        "start": per_problem_input | {"unknowns": {"a": {"start": "s"}, "k": {"start": 1}}},
        "line": {
            "data": incomplete_data,
            "forward": make_formula_model("a - k * t"),
            "prior": "flat",
            "estimator": "CM",
            "derived": {},
        },
    }
    spec = DECAY_SPEC | {"data": data, "derived": {"life": "1 / k", "pair": "[a * k, k]"}} | changes_by_case[case]
    result = workspace.solve(spec)
    assert result.diagnostics["solved_alone"] == 0
    # The extreme amplitudes lie on either side of the upper bound, and at least one of them has missing data.
    indices = [data[:, 0].argmin(), data[:, 0].argmax()]
    assert data[indices[0], 0] < 2.5 < data[indices[1], 0]
    assert np.isnan(incomplete_data[indices]).any()
    assert_matches_individual_solves(workspace, spec, result, indices)


def test_start_in_the_basin_of_a_local_mode_is_corrected(workspace, rng):
    frequencies = rng.uniform(1, 5, 40)
    times = np.linspace(0, 6, 40)
    spec = DECAY_SPEC | {
        "inputs": {"t": times},
        "data": np.sin(np.outer(frequencies, times)) + rng.normal(0, 0.1, (40, 40)),
        "unknowns": {"w": {"start": 1, "lower": 0, "upper": 6}},
        "forward": make_formula_model("sin(w * t)"),
        "noise": make_gaussian(std="auto"),
    }
    result = workspace.solve(spec)
    assert result.diagnostics["solved_alone"] == 0
    assert np.all(abs(result["w_ML"] - frequencies) < 5 * result["w_ML_std"])
    assert result["w_ML_std"].max() < 0.02


@pytest.mark.parametrize("std", [0.2, "auto"])
def test_rare_peak_far_from_the_start_is_found(workspace, rng, std):
    times = np.linspace(0, 100, 120)
    centres = rng.normal(50, 0.5, 150)
    centres[[22, 77, 101]] = [41, 88, 13]
    spec = DECAY_SPEC | {
        "inputs": {"t": times},
        "data": rng.normal(2 * np.exp(-((times - centres[:, None]) ** 2) / 4), 0.2),
        "unknowns": {"a": {"start": 1}, "c": {"start": 50, "lower": 0, "upper": 100}, "w": {"start": 2}},
        "forward": make_formula_model("a * exp(-((t - c) / w)**2)"),
        "noise": make_gaussian(std=std),
    }
    result = workspace.solve(spec, "--jobs", 1)
    assert abs(result["c_ML"] - centres).max() < 0.7
    assert result["w_ML"].min() > 0
    assert result.diagnostics["solved_alone"] < 10


def test_missing_data_under_correlated_noise(workspace, rng):
    data = simulate_decays(rng, 3)
    data[[0, 1, 2], [3, 4, 5]] = np.nan
    spec = DECAY_SPEC | {"data": data, "noise": make_gaussian(covariance=make_covariance(rng, 12, 0.05))}
    assert_matches_individual_solves(workspace, spec, workspace.solve(spec, "--jobs", 1), [1])


def test_failed_problem_does_not_affect_the_others(workspace, rng):
    data = simulate_decays(rng)
    data[0] = np.nan
    data[5] = 0
    data[7, 1:] = np.nan
    spec = DECAY_SPEC | {"data": data}
    result = workspace.solve(spec, "--jobs", 1, exit_code=3)
    assert np.flatnonzero(~result["trusted"]).tolist() == [0, 5, 7]
    assert np.isnan(result["a_ML"][0])
    assert "in 1 of 12 problems (0)" in result.stderr
    assert "every value is missing" in result.stderr
    assert_matches_individual_solves(workspace, spec, result, [1, 11])


def test_problems_with_different_matrices_are_solved_individually(workspace, rng):
    matrices = rng.normal(size=(4, 5, 3))
    data = rng.normal(size=(4, 5))
    result = workspace.solve(make_per_problem_matrix_spec(matrices, data), "--jobs", 1)
    means = np.linalg.solve(matrices.mT @ matrices + np.eye(3) / 4, matrices.mT @ data[..., None])[..., 0]
    assert result.diagnostics["solved_alone"] == 4
    assert np.all(abs(result["f_CM"] - means) < 4 * result["f_CM_mcse"])
    np.testing.assert_allclose(result.samples["f"].mean(axis=(0, 1)), result["f_CM"])


@pytest.mark.parametrize(("estimator", "estimate_name"), [("ML", "ML"), ("MCMC", "CM")])
def test_result_is_reported_and_exported(workspace, rng, estimator, estimate_name):
    data = rng.normal(np.outer([1, 2, np.nan, 3], TIMES), 0.05)
    spec = DECAY_SPEC | {
        "data": data,
        "unknowns": ["k"],
        "forward": make_formula_model("k * t"),
        "prior": make_gaussian(mean=1, std=2),
        "predict": {"t": [5, 6]},
        "estimator": estimator,
    }
    result = workspace.solve(spec, "--jobs", 1, exit_code=3)
    # `--figures` renders the plots of the page a second time, so only one case passes it.
    flags = ["--figures", "figures"] if estimator == "ML" else []
    assert workspace.run_command("report", result.directory, *flags).exit_code == 0
    assert "There are 4 problems" in (result.directory / "report.html").read_text()
    if flags:
        assert any(path.name.startswith("fit") for path in (workspace.directory / "figures").iterdir())
    for suffix in ("mat", "nc", "csv"):
        assert workspace.run_command("export", result.directory, f"all.{suffix}").exit_code == 0
    np.testing.assert_array_equal(loadmat("all.mat")[f"k_{estimate_name}"].ravel(), result[f"k_{estimate_name}"])


def test_result_does_not_depend_on_the_worker_count(workspace, rng, monkeypatch):
    monkeypatch.setattr("bayescli.workflows.each.MIN_PARALLEL_SECONDS", 0)
    spec = make_per_problem_matrix_spec(rng.normal(size=(4, 5, 3)), rng.normal(size=(4, 5)))
    serial_digests = workspace.solve(spec, "--jobs", 1).summary["outputs"]
    assert workspace.solve(spec, "--jobs", 2).summary["outputs"] == serial_digests


def test_audit_rejects_an_incorrect_batch(workspace, rng, monkeypatch):
    monkeypatch.setattr("bayescli.inference.batched.uncertainty.compute_critical_value", lambda level, dof: 1.0)
    spec = DECAY_SPEC | {"data": simulate_decays(rng, 3)}
    result = workspace.solve(spec, "--jobs", 1)
    assert result.diagnostics["solved_alone"] == 3
    assert_matches_individual_solves(workspace, spec, result, [2])


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"each": ["dta"]}, "Did you mean 'data'"),
        ({"each": ["data", "t"], "data": np.ones((5, 12))}, "inputs.t is a vector of 12, data is a 5 x 12 array"),
        ({"data": np.ones((12, 5))}, "problem 0 of `each`"),
        ({"data": np.ones((10_000, 12)), "derived": {"u": "a * ones(1e5)"}}, "Solve the problems in parts"),
        ({"data": "simulated"}, "no measured data"),
    ],
)
def test_invalid_each_is_rejected(workspace, changes, expected_text):
    assert expected_text in workspace.get_spec_error(DECAY_SPEC | {"data": np.ones((3, 12))} | changes)


def test_inputs_that_only_a_python_signature_names_reach_the_model(workspace):
    workspace.write_file("def predict(a, t, gain=1):\n    return gain * a * t\n", "model.py")
    spec = {
        "inputs": {"t": [1, 2], "gain": 4},
        "data": [[4, 8], [12, 24]],
        "each": "data",
        "unknowns": {"a": {"start": 2}},
        "forward": {"type": "python", "function": "model.py:predict"},
        "noise": make_gaussian(std=0.1),
        "estimator": "ML",
    }
    np.testing.assert_allclose(workspace.solve(spec, "--jobs", 1)["a_ML"], [1, 3], rtol=1e-6)
