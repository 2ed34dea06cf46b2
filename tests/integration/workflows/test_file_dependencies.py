"""`--resume` and `--depfile` detect a change to any file that a result was computed from."""

from pathlib import Path

import numpy as np
import pytest
from support import make_gaussian

IDENTITY_SPEC = {"forward": "identity", "noise": make_gaussian(std=1), "estimator": "ML"}
PYTHON_MODEL_SPEC = IDENTITY_SPEC | {"unknowns": ["f"], "forward": {"type": "python", "function": "model.py:predict"}}


def test_only_the_selected_part_of_a_large_file_is_hashed(workspace, monkeypatch):
    def solve_first_column(matrix):
        np.save("a.npy", matrix)
        spec = IDENTITY_SPEC | {"data": {"file": "a.npy", "column": 0}}
        return workspace.solve(spec, "--resume", "--depfile", "a.d", out="out")

    monkeypatch.setattr("bayescli.files.LARGE_FILE_BYTES", 0)
    monkeypatch.delattr("bayescli.files.hash_file")
    solve_first_column([[1, 2], [3, 4]])
    assert "a.done: spec.yaml a.npy\n" in Path("a.d").read_text()
    assert "Nothing has changed" in solve_first_column([[1, 0], [3, 0]]).stderr
    assert solve_first_column([[1, 0], [5, 0]])["f_ML"] == pytest.approx([1, 5])


def test_python_model_depends_on_the_files_that_it_imports_and_reads(workspace):
    def resume():
        return workspace.solve(PYTHON_MODEL_SPEC | {"data": [8]}, "--resume", name="specs/a.yaml", out="out")

    for directory in ("specs/physics", "lib"):
        Path(directory).mkdir(parents=True)
    Path("specs/physics/constants.py").write_text("GAIN = 2\n")
    Path("lib/shared.py").write_text("GAIN = 1\n")
    Path("specs/gain.txt").write_text("1\n")
    Path("specs/model.py").write_text(
        "import sys, pathlib, numpy\n"
        "HERE = pathlib.Path(__file__).parent\n"
        "sys.path.append(str(HERE.parent / 'lib'))\n"
        "import shared\n"
        "(HERE / 'log.txt').write_text('loaded')\n"
        "(HERE / 'log.txt').read_text()\n"
        "GAIN = numpy.loadtxt(HERE / 'gain.txt')\n"
        "def predict(f):\n"
        "    from physics import constants\n"
        "    return GAIN * shared.GAIN * constants.GAIN * f\n"
    )
    assert set(resume().summary["files"]) == {"model.py", "gain.txt", "physics/constants.py", "../lib/shared.py"}
    assert "Nothing has changed" in resume().stderr
    Path("specs/gain.txt").write_text("4\n")
    assert resume()["f_ML"] == pytest.approx(1)


def test_command_depends_on_a_file_in_the_value_of_an_option(workspace):
    Path("mesh.dat").touch()
    command = ["sh", "-c", 'cp "$0" "$1"', "{input}", "{output}", "--mesh={spec_dir}/mesh.dat"]
    spec = IDENTITY_SPEC | {"data": [1], "unknowns": ["f"], "forward": {"type": "command", "command": command}}
    assert list(workspace.solve(spec).summary["files"]) == ["mesh.dat"]


@pytest.mark.parametrize("changes", [{"data": [80]}, {"data": [[1], [80]], "each": ["data"]}])
def test_python_model_depends_on_files_that_later_calls_read(workspace, changes):
    Path("gain.txt").write_text("1\n")
    Path("late.py").write_text("GAIN = 1\n")
    Path("model.py").write_text(
        "import os, pathlib\n"
        "HERE = pathlib.Path(__file__).parent\n"
        "def predict(f):\n"
        "    if not 79 < f < 81:\n"
        "        return f\n"
        "    import late\n"
        "    if not (HERE / 'output.txt').exists():\n"
        "        os.system(f'sleep 0.02; echo 1 > {HERE}/output.txt')\n"
        "    return f * late.GAIN * float((HERE / 'gain.txt').read_text()) * float((HERE / 'output.txt').read_text())\n"
    )
    result = workspace.solve(PYTHON_MODEL_SPEC | changes, "--depfile", "a.d")
    assert {name for name in result.summary["files"] if Path(name).exists()} == {"model.py", "gain.txt", "late.py"}
    assert "gain.txt" in Path("a.d").read_text()
