"""An interrupted run resumes to exactly the draws of an uninterrupted one."""

import json
import signal
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
from support import make_formula_model, make_gaussian
from support.sampling import make_estimator
from support.small_multistart import use_small_multistart

from bayescli.checkpoint import Checkpoint

INTERRUPT_EXIT_CODE = 130
SPEC = {
    "unknowns": {"f": {"shape": 2, "lower": -1}},
    "data": "g.csv",
    "forward": make_formula_model("f + f**3"),
    "noise": make_gaussian(std=0.8),
    "prior": make_gaussian(std=1),
    "estimator": {"type": "MCMC", "ess": 500},
}
UNKNOWN_NOISE = {
    "unknowns": {"f": {"shape": 2}, "s": {}},
    "forward": "identity",
    "noise": make_gaussian(std="s"),
    "prior": {"f": make_gaussian(std=1), "s": make_gaussian(std=1)},
}
LATENT_FIELD = {
    "unknowns": {"f": {"shape": 2}, "s": {}},
    "forward": make_formula_model("exp(f)"),
    "prior": {
        "f": make_gaussian(std=1, kernel={"type": "squared_exponential", "length": "s"}),
        "s": {"type": "gamma", "shape": 4, "rate": 4},
    },
}
TOTAL_VARIATION = {"forward": "identity", "prior": {"type": "total_variation", "scale": 1}}
IMAGE = TOTAL_VARIATION | {"unknowns": {"f": {"shape": [4, 5]}}, "data": np.eye(4, 5).tolist()}
STIFF_ODE = {
    "unknowns": {"f": {}},
    "forward": {"type": "ode", "states": {"c": {"rate": "1e5 * (t * f - c)", "initial": 0}}, "times": [1, 2]},
}
# The process signals itself after its first save, so it cannot finish first.
SIGNALLING_SCRIPT = """
import signal
from bayescli import cli
from bayescli.checkpoint import store

store.SAVE_INTERVAL_SECONDS = 0
save = store.Checkpoint.save

def save_and_signal(*arguments):
    save(*arguments)
    signal.raise_signal({signal_number})

store.Checkpoint.save = save_and_signal
cli.main()
"""


@pytest.fixture(autouse=True)
def _write_data(workspace):
    workspace.write_file("1.0\n0.5\n", "g.csv")


@pytest.fixture
def interrupt_after(monkeypatch):
    """Save at every opportunity. The function interrupts a run after a number of saves, and returns their counter."""
    save = Checkpoint.save
    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr("os.fsync", lambda _: None)

    def set_interruption(save_count):
        counter = count(1)

        def save_and_count(checkpoint, *arguments):
            save(checkpoint, *arguments)
            if next(counter) == save_count:
                raise KeyboardInterrupt

        monkeypatch.setattr(Checkpoint, "save", save_and_count)
        return counter

    return set_interruption


@pytest.mark.parametrize(
    ("method", "changes", "options"),
    [
        pytest.param("auto", {}, {}, id="auto"),
        pytest.param("gibbs", {}, {"warmup": 40}, id="slice sweep"),
        pytest.param("pcn", {}, {"warmup": 200}, id="pcn"),
        pytest.param("hmc", {}, {"warmup": 150}, id="hmc"),
        pytest.param("nuts", {}, {"warmup": 40}, id="nuts"),
        pytest.param("tempering", {}, {"warmup": 150}, id="tempering"),
        pytest.param("dense", UNKNOWN_NOISE, {}, id="weighted proposals"),
        pytest.param("gibbs", TOTAL_VARIATION, {"warmup": 50}, id="axis sweep"),
        pytest.param("gibbs", IMAGE, {}, id="image sweep"),
        pytest.param("gibbs", LATENT_FIELD, {"warmup": 30}, id="latent sweep"),
        pytest.param("leapfrog", TOTAL_VARIATION, {"warmup": 40}, id="leapfrog"),
        pytest.param("billiards", TOTAL_VARIATION, {"warmup": 40}, id="billiards"),
        pytest.param("metropolis", STIFF_ODE, {"warmup": 12}, id="black box"),
    ],
)
def test_resuming_from_any_checkpoint_gives_the_same_draws(
    workspace, interrupt_after, monkeypatch, method, changes, options
):
    use_small_multistart(monkeypatch)
    monkeypatch.setattr("bayescli.solvers.mcmc.gibbs.MAX_BLOCK_PIXELS", 0)
    monkeypatch.setattr("bayescli.solvers.mcmc.gibbs.MIN_TIME_FOR_AXES", 0)
    # The draws spill to disk, and those of Gibbs sampling are retained in single precision.
    monkeypatch.setattr("bayescli.solvers.mcmc.draw_accumulator.count_retained_draws", lambda *_: 20)
    monkeypatch.setattr("bayescli.core.limits.MAX_DOUBLE_PRECISION_ELEMENTS", 0 if method == "gibbs" else np.inf)
    # A limited warm-up is saved within its rounds, and sampling is saved both before and after the draws spill.
    if method != "auto":
        monkeypatch.setattr("bayescli.solvers.mcmc.driver.MAX_CHUNK_STEPS", 16)
    spec = SPEC | changes | make_estimator(method, draws=48, chains=6, **options)
    counter = interrupt_after(None)
    expected = workspace.solve(spec, exit_code=None)
    total = next(counter) - 1
    for save_count in (1, total // 3, total // 2, total // 8):
        interrupt_after(max(save_count, 1))
        if workspace.solve(spec, "--resume", exit_code=None, out="interrupted").exit_code != INTERRUPT_EXIT_CODE:
            break
    interrupt_after(None)
    result = workspace.solve(spec, "--resume", exit_code=expected.exit_code, out="interrupted")
    assert result.summary["outputs"] == expected.summary["outputs"]


def test_unfinished_run_is_not_overwritten_by_accident(workspace, interrupt_after):
    def get_error(*flags):
        return workspace.solve(SPEC, *flags, exit_code=2, out="out").stderr

    interrupt_after(3)
    workspace.solve(SPEC, exit_code=INTERRUPT_EXIT_CODE, out="out")
    interrupt_after(None)
    assert "--resume" in get_error()
    assert "`noise` changed" in get_error("--resume", "--set", "noise.std=1")
    workspace.write_file("1.0\n0.6\n", "g.csv")
    assert "g.csv changed" in get_error("--resume")
    state_path = workspace.directory / "out" / ".checkpoint" / "state.npz"
    state_path.write_bytes(state_path.read_bytes()[:200])
    assert "damaged" in get_error("--resume")
    workspace.solve(SPEC, "--force", out="out")
    workspace.solve(SPEC, out="out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "later version"),
        ({"format": 1}, "damaged"),
        ({"state": {"@type": "unknown"}}, "damaged"),
        ({"draws_bytes": 8}, "draws are missing"),
    ],
)
def test_unreadable_checkpoint_is_a_spec_error(workspace, interrupt_after, changes, message):
    interrupt_after(1)
    state_path = workspace.solve(SPEC, exit_code=INTERRUPT_EXIT_CODE, out="out").directory / ".checkpoint" / "state.npz"
    with np.load(state_path) as archive:
        arrays = dict(archive)
    tree = json.loads(arrays["tree"].tobytes()) | changes
    np.savez(state_path, **arrays | {"tree": np.frombuffer(json.dumps(tree).encode(), np.uint8)})
    assert message in workspace.solve(SPEC, "--resume", exit_code=2, out="out").stderr


def test_finished_run_is_extended(workspace):
    first_draws = workspace.solve(SPEC, out="out").samples["f"]
    result = workspace.solve(SPEC, "--resume", "--set", "estimator.ess=9000", out="out")
    assert result.diagnostics["ess_min"] >= 9000
    assert result.samples["f"].shape[1] > first_draws.shape[1]
    np.testing.assert_array_equal(result.samples["f"][:, : first_draws.shape[1]], first_draws)


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, INTERRUPT_EXIT_CODE), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_run_resumes_after_a_signal(workspace, signal_number, exit_code):
    spec = SPEC | make_estimator(draws=2000, proposal={"type": "random_walk", "std": 0.6})
    expected = workspace.solve(spec)
    script = SIGNALLING_SCRIPT.format(signal_number=int(signal_number))
    process = subprocess.run([sys.executable, "-c", script, "solve", "spec.yaml", "-o", "interrupted"], timeout=600)
    assert process.returncode == exit_code
    assert workspace.solve(spec, "--resume", out="interrupted").summary["outputs"] == expected.summary["outputs"]
