"""The `python` model against the same model as a formula."""

import numpy as np
import pytest
from support import Workspace, assert_close, assert_moments, make_formula_model, make_gaussian
from support.forward_models import (
    DECAY_FORMULA,
    integrate_decay_rate_moments,
    make_decay_spec,
    solve_decay_by_formula,
)

TIME_COUNT = 12
SPEC = make_decay_spec(TIME_COUNT)
TIMES = SPEC["inputs"]["t"]
MODEL_SOURCE = """\
import math, os, time
import numpy as np

def predict(a, k, t, unused=3):
    return a * np.exp(-k * t)

def predict_batch(k, t, a):
    return a[:, None] * np.exp(-k[:, None] * t)

def mix_batch(a, k, t):
    return a[:, None] * np.exp(-k.mean() * t)

def print_and_reject_negative(a, k, t):
    print("called")
    return a * np.exp(-math.sqrt(k) ** 2 * t)

def predict_slowly(a, k, t):
    open(f"pid{os.getpid()}", "w").close()
    time.sleep(0.001)
    return predict(a, k, t)

def raise_always(a, k, t):
    return a * np.exp(-k * t) + t[:2]

def raise_near_the_mode(a, t):
    return predict(a, 0.7, t) if a < 2 else {}["key"]

def take_undefined_name(a, k, time):
    return a

def predict_float32(a, k, t):
    return predict(a, k, t).astype("float32")

def predict_rounded(a, k, t):
    return predict(a, k, t).round(4)

def compute_jacobian(k, t, a):
    return np.column_stack([np.exp(-k * t), -a * t * np.exp(-k * t)])

def compute_batch_jacobian(a, k, t):
    return np.array([compute_jacobian(rate, t, amplitude) for amplitude, rate in zip(a, k)])

def compute_sparse_jacobian(a, k, t):
    from scipy.sparse import csr_array
    return csr_array(compute_jacobian(k, t, a))

def apply_adjoint(weights, a, k, t):
    return tuple(weights @ compute_jacobian(k, t, a))

def compute_jacobian_at_start(a, k, t):
    return compute_jacobian(k, t, 1)

def apply_reversed_adjoint(a, k, t, weights):
    return apply_adjoint(weights, a, k, t)[::-1]

def compute_transposed_jacobian(a, k, t):
    return compute_jacobian(k, t, a).T

def predict_from_product(a, k, t):
    return np.exp(-a * k * t) * 3

def raise_within_the_posterior(k, t):
    return predict(3, k, t) + 0 * math.log(k - 0.68)

def integrate_with_default_tolerance(a, k, t):
    from scipy.integrate import solve_ivp
    return solve_ivp(lambda _, y: -k * y, (0, 4), [a], t_eval=t).y[0]

def predict_offset_peak(a, k, t):
    return a * np.exp(-((t + 1e6 - k) ** 2))

def accumulate(f):
    return np.cumsum(f, axis=0)[1:] + 2

def apply_accumulate_adjoint(g):
    return np.cumsum(np.vstack([0 * g[:1], g])[::-1], axis=0)[::-1]

def accumulate_exp(f):
    return accumulate(np.exp(f))

def apply_accumulate_exp_adjoint(f, g):
    return apply_accumulate_adjoint(g) * np.exp(f)

def add_environment_offset(a, k, t):
    return predict(a, k, t) + float(os.environ["OFFSET"])
"""


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    """A workspace with the model file. All tests use it, so that they reuse one model process."""
    directory = tmp_path_factory.mktemp("python_model")
    (directory / "model.py").write_text(MODEL_SOURCE)
    return Workspace(directory)


@pytest.fixture
def make_model(monkeypatch):
    """A function that returns the `forward` key for the named functions of the model file."""

    def make_model(function, linear=False, batched=False, **derivatives):
        # pytest changes this variable for each test, which would restart the model process.
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
        names = {"function": function} | derivatives
        references = {key: f"model.py:{name}" for key, name in names.items()}
        return {"forward": {"type": "python", "batched": batched, "linear": linear} | references}

    return make_model


@pytest.fixture
def workspace(shared_workspace, monkeypatch):
    """The shared workspace. The model process is reused only if the directory and the environment are unchanged."""
    monkeypatch.chdir(shared_workspace.directory)
    monkeypatch.setenv("BAYES_DEBUG", "1")
    # Further model processes are then started only for an explicit --jobs.
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    return shared_workspace


@pytest.mark.parametrize(
    ("function", "batched"), [("predict", False), ("predict_batch", True), ("print_and_reject_negative", False)]
)
def test_all_estimators_match_the_formula(workspace, make_model, function, batched):
    expected = solve_decay_by_formula(TIME_COUNT)
    spec = SPEC | make_model(function, batched=batched) | {"estimator": ["ML", "MAP", "CM"]}
    result = workspace.solve(spec, "--json")
    for key in ("a_ML", "k_MAP", "ML_covariance", "MAP_covariance"):
        np.testing.assert_allclose(result[key], expected[key], rtol=1e-5)
    assert_moments(result, "k", *integrate_decay_rate_moments(TIME_COUNT))
    assert result.stdout.startswith("{")
    assert "model.py" in result.summary["files"]


@pytest.mark.parametrize("time_unit", [1e-9, 1e9])
def test_finite_differences_are_independent_of_units(workspace, make_model, time_unit):
    spec = SPEC | {
        "inputs": {"t": TIMES * time_unit},
        "unknowns": {"a": {"start": 1}, "k": {"start": 1 / time_unit}},
        "estimator": "ML",
    }
    expected = workspace.solve(spec | {"forward": make_formula_model(DECAY_FORMULA)})
    result = workspace.solve(spec | make_model("predict"))
    np.testing.assert_allclose(result["ML_covariance"], expected["ML_covariance"], rtol=1e-5)


def test_draws_are_independent_of_the_process_count(workspace, make_model):
    spec = SPEC | make_model("predict_slowly") | {"estimator": {"type": "MCMC", "draws": 50, "warmup": 20}}
    serial = workspace.solve(spec, "--jobs", 1, exit_code=3)
    assert len(list(workspace.directory.glob("pid*"))) == 1
    assert workspace.solve(spec, "--jobs", 2, exit_code=3).summary["outputs"] == serial.summary["outputs"]
    assert len(list(workspace.directory.glob("pid*"))) > 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"function": "raise_always"}, "model.py, line 23: ValueError"),
        ({"function": "predikt"}, "Did you mean 'predict'"),
        ({"function": "take_undefined_name"}, "takes 'time'"),
        ({"function": "mix_batch", "batched": True}, "different values for a point in a batch"),
        ({"jacobian": "compute_jacobian_at_start"}, "the jacobian is wrong: for k"),
        ({"adjoint": "apply_reversed_adjoint"}, "the adjoint is wrong: for a"),
        ({"jacobian": "compute_transposed_jacobian"}, "Return a 12 x 2 array"),
        ({"jacobian": "raise_always"}, "jacobian: model.py, line 23"),
        ({"adjoint": "compute_jacobian"}, "needs a parameter for a vector with the shape of the data"),
        ({"linear": True}, "is not linear"),
    ],
)
def test_faulty_function_is_rejected(workspace, make_model, settings, expected):
    assert expected in workspace.get_spec_error(SPEC | make_model(**{"function": "predict"} | settings))


def test_exception_near_the_mode_is_reported_with_its_line(workspace, make_model):
    estimators = ["ML", "MAP", {"type": "CM", "draws": 20, "warmup": 20}]
    spec = SPEC | make_model("raise_near_the_mode") | {"unknowns": {"a": {"start": 1}}, "estimator": estimators}
    assert "model.py, line 26: KeyError" in workspace.solve(spec, exit_code=3).stderr


def test_exception_within_the_posterior_fails_a_check(workspace, make_model):
    spec = SPEC | make_model("raise_within_the_posterior") | {"unknowns": {"k": {"start": 1}}, "estimator": "CM"}
    result = workspace.solve(spec, exit_code=3)
    assert result.failed_checks == {"failures"}
    assert "ValueError: expected a" in result.stderr


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"function": "predict_float32"}, 5e-3),
        ({"function": "predict_rounded"}, 1e-2),
        ({"function": "integrate_with_default_tolerance"}, 2e-2),
        ({"function": "predict", "jacobian": "compute_jacobian"}, 1e-7),
        ({"function": "predict", "jacobian": "compute_sparse_jacobian"}, 1e-7),
        ({"function": "predict_batch", "batched": True, "jacobian": "compute_batch_jacobian"}, 1e-7),
        ({"function": "predict", "adjoint": "apply_adjoint"}, 1e-7),
    ],
    ids=["float32", "rounded", "solve_ivp", "jacobian", "sparse_jacobian", "batched_jacobian", "adjoint"],
)
def test_covariance_is_as_accurate_as_the_derivatives(workspace, make_model, settings, tolerance):
    expected = solve_decay_by_formula(TIME_COUNT)
    spec = SPEC | {"estimator": ["ML", "MAP"]}
    result = workspace.solve(spec | make_model(**settings))
    for key in ("ML_covariance", "MAP_covariance"):
        np.testing.assert_allclose(result[key], expected[key], rtol=tolerance)


def test_finite_differences_resolve_a_narrow_peak_at_a_large_offset(workspace, make_model):
    spec = SPEC | {
        "unknowns": {"a": {"start": 1}, "k": {"start": 1e6 + 1}},
        "data": 2 * np.exp(-((TIMES - 1.5) ** 2)),
        "estimator": "ML",
    }
    expected = workspace.solve(spec | {"forward": make_formula_model("a * exp(-(t + 1e6 - k)**2)")})
    result = workspace.solve(spec | make_model("predict_offset_peak"))
    assert result["k_ML_std"] == pytest.approx(expected["k_ML_std"], rel=1e-4)


def test_unidentifiable_factors_have_infinite_stds(workspace, make_model):
    result = workspace.solve(SPEC | make_model("predict_from_product") | {"estimator": "ML"}, exit_code=3)
    assert result.failed_checks == {"unique"}
    assert result["a_ML_std"] == result["k_ML_std"] == np.inf


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("settings", "summand", "shape"),
    [
        ({"function": "accumulate", "linear": True}, "f", [5, 4]),
        ({"function": "accumulate", "linear": True, "adjoint": "apply_accumulate_adjoint"}, "f", [18, 12]),
        ({"function": "accumulate_exp", "adjoint": "apply_accumulate_exp_adjoint"}, "exp(f)", [24, 20]),
    ],
    ids=["formed_matrix", "linear_adjoint", "nonlinear_adjoint"],
)
def test_field_matches_the_formula(workspace, make_model, monkeypatch, rng, settings, summand, shape, order):
    # A linear function with an adjoint is then matrix-free, even at this size.
    monkeypatch.setattr("bayescli.forward.linear_function.MAX_FORMED_ELEMENTS", 0)
    spec = {
        "unknowns": {"f": {"shape": shape}},
        "data": np.cumsum(rng.uniform(0.8, 1.5, shape), axis=0)[1:] + 2,
        "flatten": order,
        "noise": make_gaussian(std=1),
        "prior": make_gaussian(mean=0.2, std=0.3),
        # A correction would add a Monte Carlo error, which depends on the cost of the model.
        "estimator": {"type": "MAP", "covariance": False, "interval": "gaussian"},
    }
    result = workspace.solve(spec | make_model(**settings))
    # The reference uses the same method, since matrix-free methods take the std from the Gauss-Newton Hessian.
    spec["estimator"]["method"] = result.diagnostics["method"]
    expected = workspace.solve(spec | {"forward": make_formula_model(f"cumsum({summand}, axis=0)[1:] + 2")})
    assert_close(result["f_MAP"], expected["f_MAP"], 1e-3)
    assert_close(result["f_MAP_std"], expected["f_MAP_std"], 1e-4)
    assert ("closed form" in result.diagnostics["reason"]) == (summand == "f")


def test_resume_detects_a_model_that_changed_without_a_file_change(workspace, make_model, monkeypatch):
    spec = SPEC | make_model("add_environment_offset")
    spec |= {"inputs": {"t": TIMES.tolist()}, "data": SPEC["data"].tolist(), "estimator": "CM"}
    for offset, ess, exit_code in (("0", 400, 0), ("0", 500, 0), ("0.01", 600, 2)):
        monkeypatch.setenv("OFFSET", offset)
        result = workspace.solve(spec, "--resume", "--set", f"estimator.ess={ess}", exit_code=exit_code, out="resumed")
    assert "values than when this run began" in result.stderr
