"""The handling of tasks that do not fit in memory or on disk."""

import re
import shutil

import numpy as np
import pytest
from benchmarks.memory import MATERN, WHITE, build_cases, build_matrix_spec, build_sampler_spec
from support import assert_close
from support.planning import load_plan

from bayescli.core import resources


def limit_free_memory(monkeypatch, free_bytes):
    """Make `free_bytes` the memory that a solve may use, which is 80% of the limit."""
    monkeypatch.setattr(resources, "get_resident_memory", lambda: 0)
    monkeypatch.setattr(resources, "get_memory_limit", lambda: free_bytes / 0.8)


def test_check_command_includes_the_loaded_inputs(workspace, monkeypatch):
    monkeypatch.setattr("bayescli.cli.display.get_resident_memory", lambda: 7e9)
    output = workspace.run_command("check", workspace.write_file(build_matrix_spec(5, [8], WHITE, "MAP"))).stdout
    assert float(re.search(r"up to about ([\d.]+) GB", output)[1]) == pytest.approx(7.05, abs=0.02)


@pytest.mark.parametrize(
    ("spec", "expected_text"),
    [
        (build_cases()["gauss_newton_cg, bounded kernel"], "the method gauss_newton_cg needs about"),
        (build_matrix_spec(8000, [8000], WHITE, "MAP"), "an array of 8000 x 8000 needs about 512 MB"),
        (build_sampler_spec(2000, "hmc", 5000, 100), "fewer `chains`"),
    ],
    ids=["factorised kernel", "input formula", "chains"],
)
def test_task_that_exceeds_memory_is_rejected(workspace, monkeypatch, spec, expected_text):
    limit_free_memory(monkeypatch, 3e8)
    assert expected_text in workspace.get_spec_error(spec)


def test_slower_method_is_selected_if_the_fastest_exceeds_memory(workspace, monkeypatch):
    spec = build_matrix_spec(1500, [1200], MATERN, "{type: MAP, spread: false}")
    preferred = load_plan(workspace, spec)
    limit_free_memory(monkeypatch, 0.99 * preferred.cost.memory_bytes)
    chosen = load_plan(workspace, spec)
    assert chosen.method.name != preferred.method.name
    assert chosen.cost.memory_bytes < preferred.cost.memory_bytes


@pytest.mark.parametrize("method", ["metropolis", "diagonal"])
def test_draws_that_exceed_the_disk_space_are_rejected(workspace, monkeypatch, method):
    usage = shutil.disk_usage(workspace.directory)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    spec = {"data": np.zeros(1000), "forward": "identity", "noise": {"type": "gaussian", "std": 1}}
    spec |= {"prior": spec["noise"], "estimator": {"type": "MCMC", "method": method, "draws": 10**9}}
    assert "64 TB of disk space" in workspace.get_spec_error(spec)
    assert workspace.run_command("check", "spec.yaml").exit_code == 2
    assert "6.4 MB for the draws" in workspace.run_command("check", "spec.yaml", "--set", "estimator.draws=100").stdout


def test_spilled_draws_equal_in_memory_draws(workspace, monkeypatch):
    spec = build_sampler_spec(6, "metropolis", 4, 1200, kind="MCMC")
    expected = workspace.solve(spec, exit_code=None).samples["f"]
    monkeypatch.setattr("bayescli.core.limits.MAX_RETAINED_ELEMENTS", 100)
    result = workspace.solve(spec, exit_code=None)
    assert (result.directory / ".checkpoint" / "draws.bin").exists()
    assert_close(result.samples["f"], expected, 0)
