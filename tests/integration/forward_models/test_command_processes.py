"""The processes, output files and arguments of a `command` model."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import is_running, make_gaussian, wait_until
from support.forward_models import write_script

from bayescli.forward import program
from bayescli.spec.document import Document
from bayescli.workflows.sweep import list_combinations

SPEC = {
    "data": [1],
    "unknowns": {"a": {"start": 1}},
    "forward": {"type": "command", "command": ["./model.sh", "{input}", "{output}", "{spec_dir}"]},
    "noise": make_gaussian(std=1),
    "estimator": "ML",
}
# The children are in the program's process group, in another group, and in another session.
HANGING_SCRIPT = f"""#!/bin/sh
sleep 600 & first=$!
{sys.executable} -IS -c 'import os; os.setpgid(0, 0); os.execvp("sleep", ["sleep", "600"])' & second=$!
{sys.executable} -IS -c 'import os; os.setsid(); open("ready", "w"); os.execvp("sleep", ["sleep", "600"])' & third=$!
until [ -e ready ]; do sleep 0.01; done
echo "$PWD $$ $first $second $third" > "$3/new"
mv "$3/new" "$3/started"
wait
"""


def is_cleaned_up(workspace):
    """Return whether the temporary directory and all processes of `HANGING_SCRIPT` are gone."""
    directory, *pids = (workspace.directory / "started").read_text().rsplit(maxsplit=4)
    return not Path(directory).exists() and not any(is_running(int(pid)) for pid in pids)


def test_timeout_kills_every_descendant_before_the_call_returns(workspace, monkeypatch):
    def read_fake_clock():
        """Jump past the timeout once the children have started, however long they take."""
        return 1e6 if (workspace.directory / "started").exists() else 0

    write_script(workspace, HANGING_SCRIPT)
    monkeypatch.setattr(program, "time", SimpleNamespace(monotonic=read_fake_clock))
    assert "timed out after 3600 s" in workspace.solve(SPEC, exit_code=1).stderr
    assert is_cleaned_up(workspace)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_program_is_killed_with_the_command(workspace, signal_number):
    write_script(workspace, HANGING_SCRIPT)
    with subprocess.Popen([sys.executable, "-m", "bayescli", "solve", workspace.write_file(SPEC)]) as command:
        try:
            wait_until((workspace.directory / "started").exists)
        finally:
            command.send_signal(signal_number)
    wait_until(lambda: is_cleaned_up(workspace))


def test_max_time_kills_a_hanging_program(workspace):
    write_script(workspace, '#!/bin/sh\necho $$ > "$3/pid"\nexec sleep 600\n')
    workspace.solve(SPEC | {"estimator": {"type": "ML", "max_time": 0.1}}, exit_code=3)
    assert not any(is_running(int(path.read_text())) for path in workspace.directory.glob("pid"))


def test_oversized_output_file_is_not_read(workspace, monkeypatch):
    monkeypatch.setattr(program, "MAX_OUTPUT_FILE_BYTES", 2)
    write_script(workspace, '#!/bin/sh\ncp "$1" "$2"\n')
    assert "more than the limit of 2 bytes" in workspace.solve(SPEC, exit_code=1).stderr


@pytest.mark.parametrize(
    ("first_line", "expected"),
    [
        ("#!/bin/sh\r\n", "CRLF"),
        ("#!/usr/bin/env sh\r\n", "CRLF"),
        ("\ufeff#!/bin/sh\n", "byte order mark"),
        ("#!/absent/sh\n", "its interpreter does not exist"),
        ("", "needs a first line"),
    ],
)
def test_script_that_cannot_start_is_explained(workspace, first_line, expected):
    write_script(workspace, f'{first_line}cp "$1" "$2"\n')
    assert expected in workspace.solve(SPEC, exit_code=1).stderr


def test_arguments_are_passed_verbatim(workspace):
    arguments = ["007", "1.10", "1e3", "true", "~", "null", "0x1F", "+5", ".inf", "5", "-0"]
    write_script(workspace, '#!/bin/sh\ncp "$1" "$2"\ndirectory=$3\nshift 3\necho "$@" > "$directory/arguments"\n')
    command = f'[./model.sh, "{{input}}", "{{output}}", "{{spec_dir}}", {", ".join(arguments)}]'
    spec_name = workspace.write_file(SPEC | {"forward": {"type": "command"}})
    options = ["--set", f"forward.command={command}", "--set", "forward.command.5=1.50"]
    assert workspace.run_command("check", spec_name, *options).exit_code == 0
    assert (workspace.directory / "arguments").read_text().split() == [arguments[0], "1.50", *arguments[2:]]


def test_only_command_arguments_keep_their_source_text(workspace):
    text = """
inputs: {command: [007]}
observations: [{forward: {command: [a, 007], timeout: 1e3}}]
sweep: {observations.0.forward.command.1: [007, 07, 7], forward: [{command: [a, 1.10]}]}
"""
    document = Document.read(workspace.directory / workspace.write_file(text))
    assert document.values["inputs"] == {"command": [7]}
    assert document.values["observations"] == [{"forward": {"command": ["a", "007"], "timeout": 1000.0}}]
    assert [list(settings.values()) for settings in list_combinations(document).values()] == [
        [value, {"command": ["a", "1.10"]}] for value in ("007", "07", 7)
    ]
