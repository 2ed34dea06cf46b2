"""A failed write exits with code 1 and preserves every file. An unwritable standard output loses no result."""

import os
import resource
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import make_gaussian

from bayescli.checkpoint import Checkpoint

SPEC = {"data": {"formula": "arange(300)"}, "forward": "identity", "noise": make_gaussian(std=1), "estimator": "ML"}


@contextmanager
def limit_file_size(byte_count):
    """Python ignores SIGXFSZ, so a write beyond the limit fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((["export", "out", name], name) for name in ("a.nc", "a.mat", "a.csv")),
        (["solve", "spec.yaml", "-o", "out"], "out"),
        (["report", "out"], "report.html"),
        (["new", "deconvolution", "-o", "new.yaml", "--force"], "new.yaml"),
    ],
)
def test_failed_write_preserves_every_file(workspace, arguments, name):
    # A report of one element has the fewest figures to render.
    workspace.solve(SPEC | {"data": [1]} if arguments[0] == "report" else SPEC, out="out")
    assert workspace.run_command(*arguments).exit_code == 0
    expected = read_tree(workspace.directory)
    with limit_file_size(100):
        result = workspace.run_command(*arguments)
    assert result.exit_code == 1
    assert "File too large" in result.stderr
    assert name in result.stderr
    assert read_tree(workspace.directory) == expected


@pytest.mark.parametrize(("draw_count", "state_size"), [(1000, 1), (1, 1000)])
def test_failed_checkpoint_preserves_the_earlier_run(tmp_path, draw_count, state_size):
    def run_chains(draw_count, state_size):
        with closing(Checkpoint(tmp_path, dict)) as checkpoint:
            checkpoint.prepare_run(resume=False, force=False)
            checkpoint.append_draws(np.ones(draw_count))
            checkpoint.save({"points": np.ones(state_size)}, has_ended=True)
            checkpoint.finish()

    run_chains(5, 5)
    expected = read_tree(tmp_path)
    with limit_file_size(2000), pytest.raises(OSError, match=r"\.checkpoint"):
        run_chains(draw_count, state_size)
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize(("redirection", "expected_code"), [("2>&1", 0), (">&- 2>&-", 0), (">/dev/full", 1)])
def test_unwritable_output_loses_no_result(workspace, redirection, expected_code):
    if "/dev/full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    Path("model.py").write_text("def predict(f):\n    print(f)\n    return f\n")
    forward = {"type": "python", "function": "model.py:predict"}
    workspace.write_file(SPEC | {"data": [1], "unknowns": ["f"], "forward": forward, "sweep": {"noise.std": [1, 2]}})
    read_end, write_end = os.pipe()
    os.close(read_end)
    script = f'"$0" -m bayescli solve spec.yaml -o out -j 1 --depfile out.d {redirection}'
    with os.fdopen(write_end) as closed_pipe:
        assert subprocess.run(["sh", "-c", script, sys.executable], stdout=closed_pipe).returncode == expected_code
    assert len(Path("out/outcomes.csv").read_text().splitlines()) == 3
    assert len(list(Path("out").glob("*/summary.json"))) == 2
