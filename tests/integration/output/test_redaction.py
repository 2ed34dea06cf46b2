"""A token in the arguments of a program, or in the URL or config of a server, appears in no output."""

import json
import zipfile

import pytest
from support import make_gaussian
from support.forward_models import write_script
from support.umbridge_server import serve_model

import bayescli

TOKEN = "s3cr3tT0ken"
SPEC = {"data": [1], "unknowns": {"a": {"start": 1}}, "noise": make_gaussian(std=1), "estimator": "ML"}
# The script fails above 2, which is within the posterior, and then prints its arguments and the bare token.
SCRIPT = """#!/bin/sh
read a < "$1"
case $a in [2-9].*) echo "usage: $@ ${3#*=}"; exit 1;; esac
echo "$a" > "$2"
"""
COMMAND = {"type": "command", "command": ["./model.sh", "{input}", "{output}", f"--key={TOKEN}"]}


@pytest.fixture(autouse=True)
def script_path(workspace):
    """The program that `COMMAND` runs."""
    return write_script(workspace, SCRIPT)


def assert_token_is_absent(directory, *results):
    """Assert that the token is in no file name or file under `directory`, and in no output of the commands."""
    contents = [(result.stdout + result.stderr).encode() for result in results]
    for path in directory.rglob("*"):
        contents.append(bytes(path))
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                contents.extend(map(archive.read, archive.namelist()))
        elif path.is_file():
            contents.append(path.read_bytes())
    for encoding in ("utf-8", "utf-16-le", "utf-32-le"):
        assert not any(TOKEN.encode(encoding) in content for content in contents)


def test_failing_program_leaks_nothing(workspace):
    result = workspace.solve(SPEC | {"forward": COMMAND}, "--json", exit_code=3)
    assert "usage:" in result.stderr
    assert result.summary["spec"]["forward"]["command"][0] == "model.sh"
    assert_token_is_absent(result.directory, result)


def test_report_and_exports_of_an_earlier_release_leak_nothing(workspace):
    result = workspace.solve(SPEC | {"forward": {"type": "formula", "formula": "a"}}, out="out")
    summary = result.summary
    summary["spec"]["forward"] = COMMAND
    summary["checks"][0] |= {"passed": False, "message": f'model.sh exited with 1, after saying "bad {TOKEN}"'}
    (result.directory / "summary.json").write_text(json.dumps(summary))
    results = [workspace.run_command("export", "out", f"out/export.{suffix}") for suffix in ("mat", "nc", "csv")]
    results.append(workspace.run_command("report", "out"))
    assert [command_result.exit_code for command_result in results] == [0] * 4
    (result.directory / "summary.json").unlink()
    assert "model.sh" in (result.directory / "report.html").read_text()
    assert_token_is_absent(result.directory, *results)


def test_sweep_of_a_server_leaks_nothing_and_resume_detects_a_change(workspace):
    with serve_model() as url:
        forward = {"type": "umbridge", "url": f"{url}/{TOKEN}a?key={TOKEN}b", "config": {"key": f"{TOKEN}c"}}
        spec = SPEC | {"forward": forward | {"model": "forward"}}
        spec |= {"sweep": {"forward.config.fail": [0, f"{TOKEN}d"], "forward.config.level": [2]}}
        results = [
            workspace.solve(spec, "--json", "--resume", "--jobs", 1, *flags, out="out", exit_code=1)
            for flags in ([], [], ["--set", "forward.config.key=other"])
        ]
    runs = [json.loads(result.stdout)["runs"] for result in results]
    assert [run[0]["skipped"] for run in runs] == [False, True, False]
    assert runs[0][0]["run"] == "forward.config.fail=0,forward.config.level=2"
    assert "responded to Evaluate with status 500" in runs[0][1]["message"]
    stored = bayescli.load(f"out/{runs[0][0]['run']}").summary["spec"]["forward"]
    assert stored["url"].startswith(f"{url}/sha256-")
    assert stored["model"] == "forward"
    assert_token_is_absent(workspace.directory / "out", *results)


@pytest.mark.parametrize(
    "override",
    [
        f"forward={{type: umbridge, url: 'http://me:{TOKEN}@127.0.0.1'}}",
        f"forward={{type: umbridge, url: 'http://127.0.0.1', config: {TOKEN}}}",
        f"forward.command.0=./model.sh --key {TOKEN}",
        f"forward.command=[./model.sh, {TOKEN}",
    ],
)
def test_spec_error_leaks_nothing(workspace, override):
    assert TOKEN not in workspace.get_spec_error(SPEC | {"forward": COMMAND}, "--set", override)
