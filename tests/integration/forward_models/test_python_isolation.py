"""A user's Python model cannot lose or fake a result, whatever it does to its process."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import is_running, make_gaussian, wait_until

import bayescli

MODEL_SOURCE = """\
import ctypes, os, signal, subprocess, sys, time
import numpy as np

BUFFER = np.zeros(3)

def predict_line(a, t):
    return a * t

def exit_natively(a, t):
    ctypes.CDLL(None).exit(0)

def exit_immediately(a, t):
    os._exit(0)

def raise_system_exit(a, t):
    sys.exit(0)

def raise_interrupt(a, t):
    raise KeyboardInterrupt

def close_descriptors(a, t):
    os.closerange(3, 100)
    return a * t

def crash_near_the_mode(a, t):
    if a > 1.9:
        os.kill(os.getpid(), signal.SIGKILL)
    return a * t

def overwrite_input(a, t):
    ctypes.memset(t.ctypes.data, 0, t.itemsize)
    return a * t

def return_masked(a, t):
    return np.ma.masked_array(a * t, mask=[a > 1.5] * 3)

def hang(a, t):
    if a > 1.9:
        child = subprocess.Popen(["sleep", "600"])
        with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as stream:
            print(os.getpid(), child.pid, file=stream)
        ctypes.PyDLL(None).sleep(600)
    return a * t

def change_process_state(a, t):
    if os.environ.setdefault("POLLUTED", "no") == "no":
        os.environ["POLLUTED"] = "yes"
        os.chdir("/")
        os.umask(0o777)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        np.seterr(all="raise")
        np.linalg.solve = np.linalg.cholesky = np.savez = None
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        os.system("echo from a child")
    return np.multiply(a, t, out=BUFFER)
"""
SPEC = {
    "inputs": {"t": [1, 2, 3]},
    "data": [2, 4, 6],
    "unknowns": {"a": {"start": 1}},
    "noise": make_gaussian(std=0.1),
    "prior": make_gaussian(std=10),
    "estimator": "ML",
}


def create_spec(workspace, name):
    """Write the model file, and return a spec that uses its function `name`."""
    (workspace.directory / "model.py").write_text(MODEL_SOURCE)
    return SPEC | {"forward": {"type": "python", "function": f"model.py:{name}"}}


def read_pids(workspace):
    """Return the PIDs of the hanging model processes and of their children."""
    path = workspace.directory / "pids"
    return list(map(int, path.read_text().split())) if path.exists() else []


@pytest.mark.parametrize(
    ("name", "command", "exit_code", "expected"),
    [
        ("exit_natively", "solve", 1, "it exited with code 0 in model.py:exit_natively, at [1.0]"),
        ("exit_immediately", "check", 1, "process died"),
        ("exit_immediately", "simulate", 1, "process died"),
        ("close_descriptors", "calibrate", 1, "process died"),
        ("raise_system_exit", "solve", 2, "SystemExit"),
        ("raise_interrupt", "solve", 2, "KeyboardInterrupt"),
        ("overwrite_input", "solve", 1, "changed its input 't' in place"),
        ("return_masked", "solve", 3, "FAILED"),
    ],
)
def test_misbehaving_model_gives_an_error_exit_code(workspace, name, command, exit_code, expected):
    result = workspace.run_command(command, workspace.write_file(create_spec(workspace, name)))
    assert result.exit_code == exit_code
    assert expected in result.stderr


def test_crash_message_contains_the_point(workspace):
    with pytest.raises(bayescli.ModelError, match="terminated by a signal") as error_info:
        bayescli.solve(create_spec(workspace, "crash_near_the_mode"))
    assert float(str(error_info.value).partition("at [")[2].partition("]")[0]) > 1.9


def test_exit_during_import_is_a_failure(workspace):
    spec = create_spec(workspace, "predict_line")
    (workspace.directory / "model.py").write_text("import os\nos._exit(0)\n")
    assert "exited with code 0 while model.py was imported" in workspace.solve(spec, exit_code=1).stderr


@pytest.mark.parametrize("jobs", [1, 2])
def test_crash_fails_only_one_run_of_a_sweep(workspace, jobs):
    spec = create_spec(workspace, "predict_line") | {
        "sweep": {"forward.function": ["model.py:exit_immediately", "model.py:predict_line"]}
    }
    runs = json.loads(workspace.solve(spec, "--json", "--jobs", jobs, exit_code=1).stdout)["runs"]
    assert [run["status"] for run in runs] == ["failed", "ok"]
    assert runs[1]["figures"]["a_ML"] == pytest.approx(2)


def test_model_changes_nothing_in_the_calling_process(workspace, capfd):
    def get_state():
        return os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGINT), np.geterr(), np.savez

    state = get_state()
    results = bayescli.solve(create_spec(workspace, "change_process_state"), "out")
    assert get_state() == state
    assert results["a_ML"] == pytest.approx(2)
    assert results["a_ML_std"] == pytest.approx(0.1 / np.sqrt(14))
    assert (workspace.directory / "out" / "summary.json").stat().st_mode & 0o400
    output = capfd.readouterr()
    assert output.out == ""
    assert "from Python\n" in output.err
    assert "from a child\n" in output.err


def test_each_run_imports_the_model_from_the_same_directory(workspace):
    spec = create_spec(workspace, "predict_line") | {"sweep": {"noise.std": [0.1, 0.2]}}
    (workspace.directory / "case").mkdir()
    (workspace.directory / "model.py").write_text(f"{MODEL_SOURCE}\nos.chdir('case')\n")
    assert len(list(workspace.solve(spec, "--jobs", 1).directory.glob("*/summary.json"))) == 2


@pytest.mark.filterwarnings("ignore::bayescli.UntrustedWarning")
def test_max_time_kills_a_native_call_from_any_thread(workspace):
    spec = create_spec(workspace, "hang") | {"estimator": {"type": "ML", "max_time": 1}}
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(bayescli.solve, spec, jobs=1).result().trusted
    assert not any(map(is_running, read_pids(workspace)))


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_workers_and_models_are_killed_with_the_command(workspace, signal_number):
    spec = create_spec(workspace, "hang") | {"sweep": {"noise.std": [0.1, 0.2]}}
    jobs = "2" if signal_number == signal.SIGKILL else "1"
    with subprocess.Popen(
        [sys.executable, "-m", "bayescli", "solve", workspace.write_file(spec), "--jobs", jobs],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as command:
        try:
            wait_until(lambda: len(read_pids(workspace)) == 2 * int(jobs))
            descendants = psutil.Process(command.pid).children(recursive=True)
        finally:
            command.send_signal(signal_number)
    assert set(read_pids(workspace)) <= {process.pid for process in descendants}
    wait_until(lambda: not any(is_running(process.pid) for process in descendants))
