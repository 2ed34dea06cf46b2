"""Runs on a real Dask scheduler with two worker processes on loopback, whose directory has none of the spec's files."""

import json
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
from support import make_formula_model, make_gaussian, wait_until
from support.forward_models import write_script

from bayescli.forward.calls import CallScheduler

distributed = pytest.importorskip("distributed")

SPEC = {
    "unknowns": {"f": {"shape": 2, "lower": 0}},
    "data": "g.csv",
    "forward": "identity",
    "noise": make_gaussian(std=0.5),
    "prior": make_gaussian(std=1),
    "estimator": "MCMC",
}
SCALAR_MAP_SPEC = SPEC | {"unknowns": {"f": {"shape": 1}}, "data": [2], "estimator": "MAP"}
# Each function logs its own path under the PID of its parent process, and then waits while the file `pause` exists.
MODEL_SOURCE = """
import os, pathlib, time
from helper import FACTOR, LOG_DIRECTORY

def scale(f):
    pathlib.Path(LOG_DIRECTORY, str(os.getppid())).write_text(__file__)
    while pathlib.Path(LOG_DIRECTORY, "pause").exists():
        time.sleep(0.02)
    return FACTOR * f

def scale_cube(f):
    return scale(f**3)
"""


class RunningCluster(NamedTuple):
    """The address of the scheduler, and the worker processes."""

    address: str
    workers: list[subprocess.Popen]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two single-threaded workers. The last test of this module kills one worker."""
    directory = tmp_path_factory.mktemp("cluster")
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    options += ["--scheduler-file", "scheduler.json"]
    worker_arguments = ["worker", "--nthreads", "1", "--no-nanny"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *arguments, *options], cwd=directory, stderr=subprocess.DEVNULL)
        for arguments in (["scheduler", "--port", "0"], worker_arguments, worker_arguments)
    ]
    try:
        scheduler_file = str(directory / "scheduler.json")
        with distributed.Client(scheduler_file=scheduler_file, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        yield RunningCluster(address, processes[1:])
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(autouse=True)
def log_directory(workspace):
    """The directory in which models log their calls. The fixture also writes the spec's files."""
    directory = workspace.directory / "log"
    directory.mkdir()
    workspace.write_file("2\n1\n", "g.csv")
    workspace.write_file(MODEL_SOURCE, "model.py")
    workspace.write_file(f"FACTOR = 2\nLOG_DIRECTORY = {str(directory)!r}\n", "helper.py")
    return directory


def read_output_hashes(directory):
    """Return the hashes of the output files of each run of a sweep."""
    return {path.parent.name: json.loads(path.read_text())["outputs"] for path in directory.glob("*/summary.json")}


def read_worker_logs(log_directory, cluster):
    """Return the model paths that were logged on the workers."""
    paths = [log_directory / str(worker.pid) for worker in cluster.workers]
    return {path.read_text().strip() for path in paths if path.exists()}


@pytest.mark.parametrize(
    "changes", [{}, {"each": "data", "unknowns": ["f"], "forward": make_formula_model("f**3")}], ids=["single", "each"]
)
def test_cluster_reproduces_the_local_result(workspace, cluster, changes):
    remote = workspace.solve(SPEC | changes, "--cluster", cluster.address).summary
    local = workspace.solve(SPEC | changes, "--jobs", 1).summary
    assert remote["outputs"] == local["outputs"]
    assert remote["files"] == local["files"]


def test_cluster_reproduces_the_local_calibration(workspace, cluster):
    spec_name = workspace.write_file(SPEC | {"unknowns": {"f": {"shape": 2}}, "estimator": "CM"})
    arguments = ("calibrate", spec_name, "-n", 20, "--json")
    remote = workspace.run_command(*arguments, "--cluster", cluster.address)
    local = workspace.run_command(*arguments, "--jobs", 1)
    assert json.loads(remote.stdout) == json.loads(local.stdout)


def test_slow_python_function_is_called_on_the_workers(workspace, log_directory, cluster, monkeypatch):
    spec = SCALAR_MAP_SPEC | {"forward": {"type": "python", "function": "model.py:scale_cube"}}
    local = workspace.solve(spec, "--jobs", 1)
    # Only the first batches count as slow, which keeps the test short.
    answers = iter([True] * 12)
    monkeypatch.setattr(CallScheduler, "is_slow", lambda *_: next(answers, False))
    assert workspace.solve(spec, "--cluster", cluster.address).summary["outputs"] == local.summary["outputs"]
    assert read_worker_logs(log_directory, cluster)


def test_program_is_copied_to_the_workers_and_runs_there(workspace, log_directory, cluster):
    script = f'#!/bin/sh\necho "$0" > {log_directory}/$PPID\nexec awk \'{{printf "%.17g\\n", 2 * $1}}\' "$1" > "$2"\n'
    program = write_script(workspace, script, "double.sh")
    spec = SCALAR_MAP_SPEC | {"forward": {"type": "command", "command": ["./double.sh", "{input}", "{output}"]}}
    np.testing.assert_allclose(workspace.solve(spec, "--cluster", cluster.address)["f_MAP"], [16 / 17], rtol=1e-5)
    logged_paths = read_worker_logs(log_directory, cluster)
    assert logged_paths
    assert str(program) not in logged_paths


def test_spec_error_on_a_worker_keeps_its_location(workspace, cluster):
    message = workspace.get_spec_error(SPEC | {"data": "none.csv"}, "--cluster", cluster.address)
    assert message.startswith("error: spec.yaml:5: data: there is no file 'none.csv'")


def test_sweep_completes_after_a_worker_is_killed(workspace, log_directory, cluster):
    killed_worker, surviving_worker = cluster.workers
    spec = SCALAR_MAP_SPEC | {
        "forward": {"type": "python", "function": "model.py:scale", "linear": True},
        "sweep": {"noise.std": [0.1, 0.2, 0.3, 0.4]},
    }

    def kill_worker_during_a_call():
        wait_until((log_directory / str(killed_worker.pid)).exists)
        killed_worker.kill()
        (log_directory / "pause").unlink()

    (log_directory / "pause").touch()
    thread = threading.Thread(target=kill_worker_during_a_call)
    thread.start()
    remote = workspace.solve(spec, "--cluster", cluster.address)
    thread.join()
    assert (log_directory / str(killed_worker.pid)).exists()
    assert not (log_directory / str(surviving_worker.pid)).read_text().startswith(str(workspace.directory))
    assert len(read_output_hashes(remote.directory)) == 4
    assert read_output_hashes(remote.directory) == read_output_hashes(workspace.solve(spec, "--jobs", 1).directory)
