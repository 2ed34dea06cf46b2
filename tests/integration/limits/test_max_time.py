"""`max_time` ends every method and stage, with an untrusted result and no loss of work.

The clock is a fake that jumps at a chosen call of a function. That call then hangs until it is interrupted.
"""

import time
from importlib import import_module
from itertools import count

import numpy as np
import pytest
from support import assert_close, make_formula_model, make_gaussian

from bayescli.core import deadline
from bayescli.solvers.mcmc.kernel import TargetKernel, TransitionKernel

MAX_TIME = 1000
# A hanging call that is not interrupted fails after this time.
HANG_SECONDS = 30

TIMES = np.linspace(0, 4, 20)
CURVE = {
    "inputs": {"t": TIMES},
    "unknowns": {"a": {"start": 1}, "k": {"start": 1}},
    "data": 2 * np.exp(-0.7 * TIMES) + 0.02 * np.sin(40 * TIMES),
    "forward": make_formula_model("a * exp(-k * t)"),
    "noise": make_gaussian(std=0.02),
    "prior": make_gaussian(mean=1, std=3),
}
SIGNAL = {
    "data": np.sin(np.linspace(0, 6, 40)) + 0.1 * np.sin(1e3 * np.arange(40) ** 2),
    "forward": "identity",
    "noise": make_gaussian(std=0.1),
    "prior": {"type": "smoothness", "std": 0.2},
}
EDGES = SIGNAL | {"prior": {"type": "total_variation", "scale": 0.2}}
# The rate is constant, so the integrator takes few steps.
ODE = {
    "unknowns": {"a": {"start": 1}},
    "data": [2.01, 1.49, 1.02],
    "forward": {"type": "ode", "states": {"y": {"initial": "a", "rate": "-0.5"}}, "times": [0, 1, 2]},
    "noise": make_gaussian(std=0.02),
}


class FakeClock:
    """A replacement for `time.monotonic` that jumps forward at a chosen call of a function."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._offset = 0
        self._originals = {}
        self._read_real_clock = time.monotonic
        self.call_count = 0
        monkeypatch.setattr(time, "monotonic", lambda: self._read_real_clock() + self._offset)
        monkeypatch.setattr(deadline, "POLL_SECONDS", 0.002)

    def count_calls(self, function_path):
        """Count the calls of "module:function" in `call_count`, and never expire."""
        self.expire_at(function_path, None)

    def expire_at(self, function_path, call_number, hangs=True):
        """Let `max_time` expire at call `call_number` of "module:function". With `hangs`, so does the grace period."""
        module_name, attributes = function_path.split(":")
        *classes, name = attributes.split(".")
        owner = import_module(f"bayescli.{module_name}")
        owner = getattr(owner, classes[0]) if classes else owner
        function = self._originals.setdefault(function_path, getattr(owner, name))
        call_numbers = count(1)

        def count_call(*arguments, **keywords):
            self.call_count = next(call_numbers)
            if self.call_count == call_number:
                self._offset += 3 * MAX_TIME if hangs else MAX_TIME
                if hangs:
                    time.sleep(HANG_SECONDS)
                    pytest.fail(f"{function_path} was not interrupted")
            return function(*arguments, **keywords)

        self._monkeypatch.setattr(owner, name, count_call)


@pytest.fixture
def clock(monkeypatch):
    """A fake clock that is installed for one test."""
    return FakeClock(monkeypatch)


def limit_time(spec, estimator_type, **options):
    """Return `spec` with an estimator that has a `max_time`."""
    return spec | {"estimator": {"type": estimator_type, "max_time": MAX_TIME} | options}


def assert_timed_out(result):
    """Assert that `result` is untrusted because of `max_time`."""
    assert result.summary["status"] == "untrusted"
    assert "max_time" in result.failed_checks
    assert "max_time ran out" in result.stderr


def resume_run(workspace, result):
    """Continue the interrupted `result` until it finishes."""
    resumed = workspace.run_command(
        "solve", "spec.yaml", "-o", result.directory, "--resume", "-j", 1, out=result.directory
    )
    assert resumed.exit_code in (0, 3), resumed.stderr
    assert "max_time" not in resumed.failed_checks
    return resumed


@pytest.mark.parametrize(
    ("spec", "function_path", "call_number", "has_point"),
    [
        (
            limit_time(SIGNAL, "CM", method="dense"),
            "inference.closed_form.hyperparameter_model:HyperparameterModel.solve",
            1,
            False,
        ),
        (
            limit_time(SIGNAL, "CM", method="cg"),
            "inference.summaries.uncertainty:GaussianUncertainty.compute_variances",
            1,
            True,
        ),
        (
            limit_time(SIGNAL | {"noise": make_gaussian(std="auto")}, "MAP"),
            "inference.closed_form.hyperparameter_model:HyperparameterModel.solve",
            1,
            False,
        ),
        (limit_time(CURVE, "MAP"), "solvers.optimize.levenberg_marquardt:LevenbergMarquardt.run", 4, True),
        (limit_time(CURVE, "MAP"), "inference.summaries.uncertainty:GaussianUncertainty.compute_variances", 1, True),
        (limit_time(CURVE, "MAP", method="gauss_newton_cg"), "solvers.optimize.newton_cg:NewtonCG.linearise", 2, True),
        (limit_time(EDGES, "MAP"), "solvers.optimize.splitting:PrimalDualSplitting.update_gap", 3, True),
        (limit_time(ODE, "ML"), "solvers.optimize.levenberg_marquardt:LevenbergMarquardt.run", 3, True),
    ],
    ids=["dense", "cg std", "auto", "search", "std", "gauss_newton_cg", "splitting", "ode"],
)
def test_interrupted_method_writes_its_point_and_resumes(workspace, clock, spec, function_path, call_number, has_point):
    expected = workspace.solve(spec)
    name = f"{'a' if 'unknowns' in spec else 'f'}_{spec['estimator']['type']}"
    clock.expire_at(function_path, call_number)
    result = workspace.solve(spec, exit_code=3)
    assert result.failed_checks == {"max_time"}
    assert_timed_out(result)
    assert np.isfinite(result[name]).all() == has_point
    assert f"{name}_std" not in result
    resumed = resume_run(workspace, result)
    assert resumed.exit_code == 0
    assert_close(resumed[name], expected[name], 1e-3)
    assert not (result.directory / ".checkpoint" / "partial.npz").exists()


def test_resumed_descent_continues_from_its_last_point(workspace, clock):
    spec = limit_time(SIGNAL | {"forward": make_formula_model("sinh(3 * f)")}, "MAP", method="gauss_newton_cg")
    iteration_count = workspace.solve(spec).diagnostics["iterations"]
    clock.expire_at("solvers.optimize.newton_cg:NewtonCG.linearise", iteration_count)
    assert resume_run(workspace, workspace.solve(spec, exit_code=3)).diagnostics["iterations"] <= 2 < iteration_count


def test_search_that_stops_early_is_untrusted(workspace, clock):
    """At its last iteration the search has converged, but it has not looked for other modes."""
    spec = limit_time(CURVE, "MAP")
    expected = workspace.solve(spec)
    clock.expire_at("inference.modes.multistart:scan_for_basins", 1, hangs=False)
    result = workspace.solve(spec, exit_code=3)
    assert_timed_out(result)
    assert_close(result["a_MAP"], expected["a_MAP"], 1e-3)


def test_search_that_stops_early_is_not_reused(workspace, clock):
    """CM runs first, and MAP takes its modes from the cache unless that search timed out."""
    spec = CURVE | {"estimator": ["MAP", {"type": "CM", "draws": 300, "max_time": MAX_TIME}]}
    clock.count_calls("inference.modes.multistart:scan_for_basins")
    expected = workspace.solve(spec, exit_code=None)
    assert clock.call_count == 1
    clock.expire_at("inference.modes.multistart:scan_for_basins", 1, hangs=False)
    result = workspace.solve(spec, exit_code=3)
    assert clock.call_count == 2
    assert_timed_out(result)
    assert [check["estimate"] for check in result.summary["checks"] if check["name"] == "max_time"] == ["CM"]
    for key in ("a_MAP", "a_MAP_std", "a_MAP_upper"):
        assert_close(result[key], expected[key])


@pytest.mark.parametrize("method", ["metropolis", "pcn", "hmc", "nuts", "gibbs"])
@pytest.mark.parametrize("stage", ["warm-up", "sampling"])
def test_interrupted_chains_resume_to_the_same_draws(workspace, clock, monkeypatch, method, stage):
    for kernel in (TransitionKernel, TargetKernel):
        monkeypatch.setattr(kernel, "is_slow", True)
    spec = limit_time(EDGES if method == "gibbs" else CURVE, "MCMC", method=method, draws=20, warmup=20)
    clock.count_calls("solvers.mcmc.driver:ChainDriver._advance_chunk")
    expected = workspace.solve(spec, exit_code=3)
    clock.expire_at("solvers.mcmc.driver:ChainDriver._advance_chunk", 3 if stage == "warm-up" else clock.call_count - 1)
    result = workspace.solve(spec, exit_code=3)
    assert_timed_out(result)
    if stage == "sampling":
        for name, draws in expected.samples.items():
            np.testing.assert_array_equal(result.samples[name], draws[:, :16])
    resumed = resume_run(workspace, result)
    for name, draws in expected.samples.items():
        np.testing.assert_array_equal(resumed.samples[name], draws)


def test_huge_thinning_interval_ends_with_a_checkpoint(workspace, clock):
    clock.expire_at("solvers.mcmc.driver:ChainDriver._report_progress", 2)
    result = workspace.solve(
        limit_time(CURVE, "CM", draws=100, thin=10**8, warmup=20, method="metropolis"), exit_code=3
    )
    assert_timed_out(result)
    assert (result.directory / ".checkpoint" / "state.npz").exists()


def test_timeout_while_loading_writes_an_empty_result(workspace, clock):
    clock.expire_at("workflows.run:build_problem", 1)
    result = workspace.solve(limit_time(CURVE, "ML"), exit_code=3)
    assert_timed_out(result)
    assert "no estimate" in workspace.run_command("export", result.directory, "table.csv").stderr
    assert resume_run(workspace, result).exit_code == 0


def test_approximation_draws_are_not_repeated(workspace, clock):
    approximation = {"forward": make_formula_model("f + 0.1 * sin(f)"), "draws": 300}
    spec = limit_time(SIGNAL | {"prior": make_gaussian(std=1), "approximation_error": approximation}, "CM")
    clock.count_calls("graph.program:Program.__call__")
    expected = workspace.solve(spec)
    fresh_call_count = clock.call_count
    clock.expire_at("inference.approximation_error:estimate_inflation", 1)
    result = workspace.solve(spec, exit_code=3)
    assert_timed_out(result)
    clock.count_calls("graph.program:Program.__call__")
    assert_close(resume_run(workspace, result)["f_CM_std"], expected["f_CM_std"])
    assert clock.call_count == fresh_call_count - 1


def test_each_retains_its_finished_problems(workspace, clock, monkeypatch):
    monkeypatch.setattr("bayescli.workflows.each.try_build_batch", lambda *arguments: None)
    monkeypatch.setattr("bayescli.workflows.each.CHUNK_SECONDS", 0)
    spec = limit_time(SIGNAL | {"data": np.outer(np.arange(1, 7), SIGNAL["data"]), "each": ["data"]}, "MAP")
    expected = workspace.solve(spec, "-j", 1)
    clock.expire_at("workflows.each:solve_individually", 3)
    result = workspace.solve(spec, "-j", 1, exit_code=3)
    assert_timed_out(result)
    assert result["trusted"].tolist() == [True] * 3 + [False] * 3
    assert np.isnan(result["f_MAP"][3:]).all()
    clock.count_calls("workflows.each:solve_individually")
    resumed = resume_run(workspace, result)
    assert clock.call_count == 3
    assert resumed["trusted"].all()
    assert_close(resumed["f_MAP"], expected["f_MAP"])


def test_interrupted_model_call_is_not_counted_as_a_failure(workspace):
    """This test uses the real clock. The 21st call of the model hangs."""
    source = "import time\ncalls = []\ndef model(a, k, t):\n    calls.append(a)\n"
    source += f"    time.sleep({HANG_SECONDS} if len(calls) > 20 else 0)\n    return a * 2.718 ** (-k * t)\n"
    (workspace.directory / "model.py").write_text(source)
    spec = CURVE | {"forward": {"type": "python", "function": "model.py:model"}}
    result = workspace.solve(limit_time(spec, "ML", max_time=0.05), "-j", 1, exit_code=3)
    assert result.failed_checks == {"max_time"}
