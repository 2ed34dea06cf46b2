"""A result directory always holds a complete result, and no earlier result or unrelated file is lost."""

import errno
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import make_gaussian

OUTPUT = Path("out")
PREVIOUS = OUTPUT / "previous"


class SimulatedKill(BaseException):
    """Ends a run at a point where the process could be killed."""


class PickleProbe:
    """Creates the file `unpickled` if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def make_spec(datum, estimator="MCMC"):
    """Return a spec whose single `datum` identifies its result."""
    return {
        "data": [datum],
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": "flat",
        "estimator": estimator,
    }


def read_datum(directory):
    """Verify the archives of the result in `directory` and return its datum, or None if there is no result."""
    if not (directory / "summary.json").exists():
        return None
    summary = json.loads((directory / "summary.json").read_text())
    for name, digest in summary["outputs"].items():
        assert hashlib.sha256((directory / name).read_bytes()).hexdigest() == digest
    return summary["spec"]["data"][0]


def test_previous_result_is_retained_with_its_draws(workspace):
    for datum, estimator in [(1, "MCMC"), (2, "MCMC"), (3, "MAP")]:
        workspace.solve(make_spec(datum, estimator), out="out")
    assert read_datum(OUTPUT) == 3
    assert read_datum(PREVIOUS) == 2
    assert not (OUTPUT / "samples.npz").exists()
    workspace.solve(make_spec(4), out="out")
    assert not (PREVIOUS / "samples.npz").exists()


def test_replacing_the_result_of_another_spec_requires_force(workspace):
    workspace.solve(make_spec(1), out="out")
    assert "spec.yaml" in workspace.solve(make_spec(2), name="other.yaml", out="out", exit_code=2).stderr
    assert read_datum(OUTPUT) == 1
    workspace.solve(make_spec(2), "--force", name="other.yaml", out="out")
    assert read_datum(PREVIOUS) == 1


def test_project_directory_can_be_moved(workspace):
    Path("old").mkdir()
    summary = workspace.solve(make_spec(1), name="old/spec.yaml", out="old/out").summary
    assert str(workspace.directory) not in json.dumps(summary)
    Path("old").rename("new")
    workspace.solve(make_spec(2), name="new/spec.yaml", out="new/out")


@pytest.mark.parametrize(
    ("name", "exit_code"), [("summary.json", 2), ("estimates.npz", 2), ("previous/samples.npz", 0), ("notes.txt", 0)]
)
def test_unrelated_file_is_never_deleted(workspace, name, exit_code):
    unrelated_path = OUTPUT / name
    unrelated_path.parent.mkdir(parents=True)
    unrelated_path.write_text("unrelated")
    workspace.solve(make_spec(0), out="out", exit_code=exit_code)
    for datum in range(3):
        workspace.solve(make_spec(datum), "--force", out="out")
    contents = [path.read_bytes() for path in unrelated_path.parent.rglob("*.*") if path.is_file()]
    assert contents.count(b"unrelated") == 1


def test_full_disk_leaves_the_existing_result(workspace, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    workspace.solve(make_spec(1), out="out")
    monkeypatch.setattr("os.fsync", raise_no_space)
    assert "No space" in workspace.solve(make_spec(2), out="out", exit_code=1).stderr
    assert read_datum(OUTPUT) == 1
    assert not (OUTPUT / ".incoming").exists()


@pytest.mark.parametrize("operation_count", range(14))
def test_kill_between_any_two_file_operations_loses_no_result(workspace, monkeypatch, operation_count):
    permitted_operations = iter(range(operation_count))

    def make_killable(method):
        def call_or_kill(path, *arguments, **keywords):
            if path.name != ".lock" and next(permitted_operations, None) is None:
                raise SimulatedKill
            return method(path, *arguments, **keywords)

        return call_or_kill

    workspace.solve(make_spec(0), out="out")
    workspace.solve(make_spec(1), out="out")
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(Path, name, make_killable(getattr(Path, name)))
        with pytest.raises(SimulatedKill):
            workspace.solve(make_spec(2), out="out")
    assert {read_datum(OUTPUT), read_datum(PREVIOUS)} & {1, 2}
    workspace.solve(make_spec(3), out="out")
    assert read_datum(OUTPUT) == 3
    assert read_datum(PREVIOUS) == (2 if operation_count else 1)
    assert not list(OUTPUT.rglob("*kept*"))


def test_directory_that_cannot_be_created_is_rejected(workspace):
    Path("file").touch()
    assert "-o" in workspace.solve(make_spec(1), out="file/out", exit_code=2).stderr


def test_summary_is_strict_json_with_the_digests_of_the_inputs(workspace):
    workspace.write_file("1\nNA\n", "g.csv")
    result = workspace.solve(make_spec(0, "ML") | {"data": "g.csv"}, "--json", exit_code=3)
    summary = json.loads(result.stdout, parse_constant=pytest.fail)
    assert summary == result.summary
    assert summary["estimates"]["ML"]["values"]["f"]["std"] == [1, None]
    assert summary["files"] == {"g.csv": hashlib.sha256(b"1\nNA\n").hexdigest()}
    assert summary["format"] == 1
    assert summary["status"] == "untrusted"


def test_unknowns_named_like_parameters_of_savez_are_stored(workspace):
    spec = {"unknowns": ["file", "allow_pickle"], "prior": make_gaussian(mean=[1, 2], std=1e-9), "estimator": "MCMC"}
    samples = workspace.solve(spec).samples
    np.testing.assert_allclose([samples["file"].mean(), samples["allow_pickle"].mean()], [1, 2])


def test_concurrent_runs_into_one_directory_are_serialised(workspace):
    command = [sys.executable, "-m", "bayescli", "solve", workspace.write_file(make_spec(0)), "-o", "out", "--quiet"]
    processes = [subprocess.Popen([*command, "--set", f"data=[{datum}]"]) for datum in (1, 2, 3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len({read_datum(OUTPUT), read_datum(PREVIOUS)} & {1, 2, 3}) == 2


def test_no_pickle_is_loaded_from_a_result_or_a_checkpoint(workspace):
    workspace.solve(make_spec(1), out="out")
    np.savez(OUTPUT / "estimates.npz", f_MAP=np.array([PickleProbe()]))
    summary = json.loads((OUTPUT / "summary.json").read_text())
    summary["outputs"]["estimates.npz"] = hashlib.sha256((OUTPUT / "estimates.npz").read_bytes()).hexdigest()
    (OUTPUT / "summary.json").write_text(json.dumps(summary))
    assert "plain arrays" in workspace.run_command("compare", OUTPUT).stderr
    (OUTPUT / ".checkpoint").mkdir(exist_ok=True)
    np.savez(OUTPUT / ".checkpoint" / "state.npz", tree=np.array([PickleProbe()]))
    assert "damaged" in workspace.solve(make_spec(2), "--resume", out="out", exit_code=2).stderr
    assert not Path("unpickled").exists()
