"""What the commands print to a pipe and to a terminal."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, make_gaussian

SCALAR_SPEC = {
    "data": [2.0],
    "forward": "identity",
    "noise": make_gaussian(std=0.5),
    "prior": make_gaussian(std=1),
    "estimator": "MAP",
}
TERMINAL_WIDTH = 80
PLOT_WIDTH = 66
VERTICAL_AXIS = "\u2502"
INTERVAL_MARKER = "\u2591"


def run_on_terminal(*arguments, interrupt_at=None):
    """Return the exit code and output of `bayes` on a pseudo-terminal. Send SIGINT once `interrupt_at` appears."""
    pty = pytest.importorskip("pty")
    parent_descriptor, child_descriptor = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "bayescli", *map(str, arguments)],
        stdout=child_descriptor,
        stderr=child_descriptor,
        env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1", "COLUMNS": str(TERMINAL_WIDTH)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(child_descriptor)
    output = b""
    with open(parent_descriptor, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        for chunk in iter(lambda: terminal.read(4096), b""):
            output += chunk
            if interrupt_at and interrupt_at.encode() in output:
                process.send_signal(signal.SIGINT)
                interrupt_at = None
    return process.wait(), output.decode()


@pytest.mark.parametrize(
    ("change", "expected_name"),
    [
        ({"prior": {"type": "normal", "std": 1}}, "gaussian"),
        ({"noise": {"type": "gaussian", "sigma": 1}}, "std"),
        ({"prior": {"type": "laplace", "sigma": 1}}, "scale"),
        ({"unknowns": {"f": {"min": 0}}}, "lower"),
    ],
)
def test_synonym_from_another_tool_gets_a_suggestion(workspace, change, expected_name):
    assert f"Did you mean '{expected_name}'?" in workspace.get_spec_error(SCALAR_SPEC | change)


def test_note_locates_a_secondary_mode_on_a_plateau(workspace):
    spec = {
        "inputs": {"t": [0, 1, 2, 3, 4, 6, 8]},
        "data": [5.6, 2.1, 2.9, 0.4, 1.5, -0.6, 0.7],
        "unknowns": {"a": {"start": 1}, "k": {"start": 1, "lower": 0}},
        "forward": {"type": "formula", "formula": "a * exp(-k * t)"},
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    assert re.search(r"at a = 5\.6, k = [\d.e+]+, on a plateau along k\.", workspace.solve(spec).notes)


def test_check_prints_the_plan_without_solving(workspace, monkeypatch):
    # The estimate includes the memory of the process, which here holds that of earlier tests.
    for name in ("get_peak_memory", "get_resident_memory"):
        monkeypatch.setattr(f"bayescli.cli.display.{name}", lambda: 0)
    result = workspace.run_command("check", ROOT / "specs" / "decay_fit.yaml")
    assert re.search(r"CM by sampling\n +reason .*nonlinear.*\n +size +3 free elements\n +memory .* MB", result.stdout)
    assert not list(workspace.directory.iterdir())
    assert workspace.run_command("check", "absent.yaml").exit_code == 2


def test_piped_output_is_ascii_and_escapes_control_characters(workspace):
    result = workspace.solve(SCALAR_SPEC | {"title": "[/bold] in [m/s] \x1b[2J\nFAILED"})
    assert result.stdout.startswith("[/bold] in [m/s] \\x1b[2J\\nFAILED\n")
    assert re.search(r"f\[0\] +1\.600 \+/- 0\.447 +0\.723 to 2\.477", result.stdout)
    assert (result.stdout + result.stderr).isascii()
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("estimator", "heading"), [("MAP", "95% credible interval"), ("ML", "95% confidence interval")]
)
def test_table_names_the_type_of_interval(workspace, estimator, heading):
    assert heading in workspace.solve(SCALAR_SPEC | {"estimator": estimator}).stdout


def test_table_does_not_truncate_exponents(workspace):
    spec = SCALAR_SPEC | {"data": [1.23456e-17], "noise": make_gaussian(std=2e-20), "estimator": "ML"}
    assert "1.23456e-17 +/- 2.00e-20" in workspace.solve(spec).stdout


def test_quiet_prints_only_failures(workspace):
    trusted = workspace.solve(SCALAR_SPEC, "--quiet")
    untrusted = workspace.solve(SCALAR_SPEC | {"data": [1, "NA"], "estimator": "ML"}, "-q", exit_code=3)
    assert trusted.stdout + trusted.stderr + untrusted.stdout == ""
    assert "FAILED unique" in untrusted.stderr


def test_terminal_shows_a_plot_with_the_interval(workspace):
    exit_code, output = run_on_terminal("solve", ROOT / "specs" / "deconvolution.yaml")
    rows = [line.split(VERTICAL_AXIS)[1] for line in output.splitlines() if VERTICAL_AXIS in line]
    assert exit_code == 0
    assert INTERVAL_MARKER in "".join(rows)
    # The highest peak of the example is at 0.3.
    peak_columns = [column for column, marker in enumerate(rows[0]) if marker != " "]
    assert np.mean(peak_columns) / PLOT_WIDTH == pytest.approx(0.3, abs=0.03)


def test_long_run_shows_progress_and_exits_with_130_on_interrupt(workspace):
    overrides = [
        "--set",
        "estimator.ess=1e12",
        "--set",
        "estimator.max_time=600",
        "--set",
        "estimator.method=metropolis",
    ]
    spec_path = ROOT / "specs" / "two_dimensional.yaml"
    exit_code, output = run_on_terminal("solve", spec_path, *overrides, interrupt_at="CM: sampling")
    assert exit_code == 130
    assert "Traceback" not in output
    assert not list(workspace.directory.rglob("summary.json"))


def test_last_line_counts_the_notes(workspace):
    poor_fit = SCALAR_SPEC | {"data": [50.0]}
    assert "note" not in workspace.solve(SCALAR_SPEC).stderr
    assert "with 1 note. " in workspace.solve(poor_fit, out="out").stderr.splitlines()[-1]
    assert workspace.solve(poor_fit, "--resume", out="out").stderr.strip().endswith("with 1 note")
    sweep = {"sweep": {"noise.std": [0.5, 0.6, 100]}}
    assert "with 2 notes. " in workspace.solve(poor_fit | sweep, "--jobs", 1).stderr.splitlines()[-1]
    each = {"data": [[50.0], [60.0]], "each": ["data"]}
    assert "with 1 note. " in workspace.solve(SCALAR_SPEC | each, "--jobs", 1).stderr.splitlines()[-1]
