"""The `command` model against the same model as a formula."""

import pytest
from support import assert_close, assert_moments, make_gaussian
from support.forward_models import (
    DECAY_AMPLITUDE,
    integrate_decay_rate_moments,
    make_decay_spec,
    solve_decay_by_formula,
    write_script,
)

TIME_COUNT = 6
SPEC = make_decay_spec(TIME_COUNT) | {"unknowns": {"a": {"start": 1}, "k": {"start": 1, "lower": 0}}}
# With a fixed amplitude, a solve needs far fewer calls.
RATE_SPEC = SPEC | {"unknowns": {"k": {"start": 1, "lower": 0}}}


def write_decay_program(workspace, number_format="%.17g\\n", failure_statement=""):
    """Write a exp(-k t) in awk, which starts in a millisecond, and return its `forward` key.

    The input is (a, k), or only k. The program runs `failure_statement` before it writes its output.
    """
    source = f"""
        {{ a = NR == 1 ? {DECAY_AMPLITUDE} : k; k = $1 }}
        END {{
            {failure_statement}
            for (i = 0; i < {TIME_COUNT}; i++) printf "{number_format}", a * exp(-k * 0.8 * i) > out
        }}
    """
    workspace.write_file(source, "decay.awk")
    command = ["awk", "-v", "out={output}", "-f", "{spec_dir}/decay.awk", "{input}"]
    return {"forward": {"type": "command", "command": command}}


def write_shell_model(workspace, body):
    """Write a shell script with a space in its name, and return its `forward` key."""
    write_script(workspace, f"#!/bin/sh\n{body}\n", "run me.sh")
    return {"forward": {"type": "command", "command": ["./run me.sh", "{input}", "{output}", "{spec_dir}"]}}


@pytest.mark.parametrize(
    ("number_format", "tolerance"),
    [("%.17g\\n", 1e-5), ("%.6g, ", 2e-3), ("%.4f\\r\\n", 1e-2)],
    ids=["17g", "6g", "4f"],
)
def test_difference_steps_adapt_to_the_printed_precision(workspace, number_format, tolerance):
    expected = solve_decay_by_formula(TIME_COUNT)
    result = workspace.solve(SPEC | write_decay_program(workspace, number_format) | {"estimator": ["ML", "MAP"]})
    for estimator in ("ML", "MAP"):
        error = abs(result[f"k_{estimator}"] - expected[f"k_{estimator}"])
        assert error < tolerance * expected[f"k_{estimator}_std"]
        assert_close(result[f"{estimator}_covariance"], expected[f"{estimator}_covariance"], tolerance)
    assert "decay.awk" in result.summary["files"]


def test_insufficient_precision_fails_the_accuracy_check(workspace):
    spec = RATE_SPEC | write_decay_program(workspace, "%.1f\\n") | {"noise": make_gaussian(std=0.02)}
    assert "accuracy" in workspace.solve(spec, exit_code=3).failed_checks


def test_mcmc_is_correct_despite_failed_calls_outside_the_posterior(workspace):
    forward = write_decay_program(workspace, "%.6g\\n", "if (k > 1.6) exit 1")
    result = workspace.solve(RATE_SPEC | forward | {"estimator": "MCMC"})
    assert_moments(result, "k", *integrate_decay_rate_moments(TIME_COUNT, DECAY_AMPLITUDE))
    assert result.diagnostics["failed_calls"] > 0


def test_mode_at_the_edge_of_a_failure_region_is_untrusted(workspace):
    forward = write_decay_program(workspace, "%.6g\\n", "if (k < 0.8) exit 1")
    assert workspace.solve(RATE_SPEC | forward, exit_code=3).failed_checks == {"converged", "failures"}


def test_failures_within_the_posterior_fail_a_check(workspace):
    forward = write_decay_program(workspace, failure_statement='if (k < 0.68) { print "no convergence"; exit 4 }')
    result = workspace.solve(RATE_SPEC | forward, exit_code=3)
    assert result.failed_checks == {"failures"}
    assert 'awk exited with code 4, after printing "no convergence", at the input [' in result.stderr


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "echo one; echo mesh is tangled >&2; exit 3",
            'exited with code 3, after printing "one | mesh is tangled", at the input [1.0, 1.0]',
        ),
        ("kill -9 $$", "terminated by a signal"),
        ("printf '\\033[2Jdone'", 'wrote no {output} file, after printing "\\x1b[2Jdone"'),
        ('echo "1.0D+00 *****" > "$2"', "wrote '*****' instead of a number"),
    ],
)
def test_failure_at_the_start_point_is_explained(workspace, body, expected):
    assert expected in workspace.solve(SPEC | write_shell_model(workspace, body), exit_code=1).stderr


def test_concurrent_calls_give_identical_results(workspace):
    # A call owns the lock if it creates the file with `noclobber`. While the file `delay` exists, each call waits until
    # two calls have overlapped, so that the next one can start before it ends.
    body = """
        (set -C; : > "$3/lock") 2>&- || : > "$3/overlapped"
        [ -e "$3/delay" -a ! -e "$3/overlapped" ] && sleep 0.1
        read value < "$1"
        echo "$value" > "$2"
        rm -f "$3/lock"
    """
    spec = RATE_SPEC | write_shell_model(workspace, body) | {"data": [2.0]}
    serial = workspace.solve(spec, "--jobs", 1)
    assert not (workspace.directory / "overlapped").exists()
    (workspace.directory / "delay").touch()
    assert workspace.solve(spec, "--jobs", 2).summary["outputs"] == serial.summary["outputs"]
    assert (workspace.directory / "overlapped").exists()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cp {input} {output}", "no shell is used"),
        (["cp", {"input": None}, "{output}"], "Put it in quotes"),
        (["cp", "{input}"], "needs the paths of its files"),
        (["no-such-program", "{input}", "{output}"], "is not an executable program"),
        (["cp", "{input}", "{output}"], "wrote a vector of 2, but the data are a vector of 6"),
    ],
)
def test_invalid_command_is_rejected(workspace, command, expected):
    assert expected in workspace.get_spec_error(SPEC | {"forward": {"type": "command", "command": command}})
