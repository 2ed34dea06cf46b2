"""Batches of specs, sweeps, skipping of finished runs, and the make rule of the manual."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, make_gaussian
from support.workflow_specs import DENOISING_SPEC

UNIDENTIFIED_SPEC = DENOISING_SPEC | {"data": [2, "NA"], "estimator": "ML"}
PYTHON_MODEL_SPEC = DENOISING_SPEC | {
    "unknowns": {"f": {"shape": 2}},
    "forward": {"type": "python", "function": "model.py:h"},
}
# The bound rules out the closed form, so the posterior is sampled.
BOUNDED_SPEC = DENOISING_SPEC | {"unknowns": {"f": {"shape": 2, "lower": 0}}}


def read_outcomes(directory):
    """Return the rows of outcomes.csv by run name."""
    with (directory / "outcomes.csv").open(encoding="utf-8-sig", newline="") as stream:
        return {row["run"]: row for row in csv.DictReader(stream)}


def read_estimate(directory, key="f_CM"):
    """Return the array `key` of the result in `directory`."""
    with np.load(directory / "estimates.npz") as archive:
        return archive[key]


def test_failed_run_stops_no_other_and_the_most_severe_exit_code_is_returned(workspace):
    workspace.write_file("import os\ndef h(f):\n    os._exit(9)\n", "model.py")
    specs = {
        "crash": PYTHON_MODEL_SPEC,
        "valid": DENOISING_SPEC,
        "unidentified": UNIDENTIFIED_SPEC,
        "invalid": DENOISING_SPEC | {"noise": make_gaussian(std=-1)},
        "truncated": "a: [",
    }
    expected_codes = {"crash": 1, "valid": 0, "unidentified": 3, "invalid": 2, "truncated": 2}
    file_names = [workspace.write_file(spec, f"{name}.yaml") for name, spec in specs.items()]
    result = workspace.run_command("solve", *file_names, "-o", "out", "--jobs", 2, "--json")
    assert result.exit_code == 2
    assert {run["run"]: run["exit_code"] for run in json.loads(result.stdout)["runs"]} == expected_codes
    assert {name: int(row["exit_code"]) for name, row in read_outcomes(result.directory).items()} == expected_codes
    assert "invalid.yaml:" in result.stderr
    assert read_estimate(result.directory / "valid") == pytest.approx([1.6, 0.8])

    failing_command = {"type": "command", "command": ["false", "{input}", "{output}"]}
    workspace.write_file(PYTHON_MODEL_SPEC | {"forward": failing_command}, "crash.yaml")
    for selected_names, expected_code in ((file_names[:3], 1), (file_names[1:3], 3)):
        result = workspace.run_command("solve", *selected_names, "-o", "out", "-j", 1)
        assert result.exit_code == expected_code, result.stderr


def test_python_models_import_same_named_modules_from_their_directories(workspace):
    for factor in (1, 2):
        directory = f"times{factor}"
        Path(directory).mkdir()
        workspace.write_file(f"FACTOR = {factor}\n", f"{directory}/helper.py")
        workspace.write_file("from helper import FACTOR\ndef h(f):\n    return FACTOR * f\n", f"{directory}/model.py")
        workspace.write_file(PYTHON_MODEL_SPEC | {"estimator": "ML"}, f"{directory}/s{factor}.yaml")
    result = workspace.run_command("solve", "times1/s1.yaml", "times2/s2.yaml", "-o", "out", "-j", 1)
    assert [read_estimate(result.directory / name, "f_ML")[0] for name in ("s1", "s2")] == pytest.approx([2, 1])


def test_sweep_matches_the_closed_form(workspace):
    sweep = {
        "noise.std": [0.5, 1],
        "prior": [make_gaussian(std=2), make_gaussian(variance=9)],
        "title": ["=1+1", "../up"],
    }
    result = workspace.solve(DENOISING_SPEC | {"sweep": sweep, "derived": {"first": "f[0]"}}, "--jobs", 1)
    rows = read_outcomes(result.directory)
    assert sorted(path.parent.name for path in result.directory.glob("*/summary.json")) == sorted(rows)
    assert len(rows) == 8
    for name, row in rows.items():
        prior_variance = 4 if "std" in row["prior"] else 9
        expected = 2 * prior_variance / (prior_variance + float(row["noise.std"]) ** 2)
        assert read_estimate(result.directory / name)[0] == pytest.approx(expected)
        assert float(row["first_CM"]) == pytest.approx(expected)
    assert {row["title"] for row in rows.values()} == {"'=1+1", "../up"}
    overridden_result = workspace.solve(DENOISING_SPEC | {"sweep": sweep}, "--set", "noise.std=3", "-j", 1)
    assert len(read_outcomes(overridden_result.directory)) == 4


def test_workers_give_the_same_numbers_as_single_runs(workspace):
    batch = workspace.solve(BOUNDED_SPEC | {"sweep": {"seed": [1, 2]}}, "--jobs", 2)
    expected = workspace.solve(BOUNDED_SPEC | {"seed": 2})["f_CM"]
    np.testing.assert_array_equal(read_estimate(batch.directory / "seed=2"), expected)


def test_resume_skips_runs_that_are_finished_and_unchanged(workspace):
    def list_solved_values(prior_stds):
        spec = DENOISING_SPEC | {"data": "g.csv", "sweep": {"prior.std": prior_stds}}
        result = workspace.solve(spec, "--resume", "--json", "-j", 1, out="out")
        return [run["settings"]["prior.std"] for run in json.loads(result.stdout)["runs"] if not run["skipped"]]

    workspace.write_file("2\n1\n", "g.csv")
    assert list_solved_values([1, 2]) == [1, 2]
    assert list_solved_values([3, 1, 2]) == [3]
    workspace.write_file("damaged", "out/prior.std=2/estimates.npz")
    assert list_solved_values([3, 1, 2]) == [2]
    workspace.write_file("4\n1\n", "g.csv")
    assert list_solved_values([1, 2]) == [1, 2]
    assert read_estimate(Path("out/prior.std=1")) == pytest.approx([3.2, 0.8])


def test_resume_of_a_changed_spec_discards_finished_chains(workspace):
    workspace.solve(BOUNDED_SPEC, out="out")
    assert "Nothing has changed" in workspace.solve(BOUNDED_SPEC, "--resume", out="out").stderr
    changed_spec = BOUNDED_SPEC | {"data": [3, 1]}
    resumed_result = workspace.solve(changed_spec, "--resume", out="out")
    np.testing.assert_array_equal(resumed_result["f_CM"], workspace.solve(changed_spec)["f_CM"])


@pytest.mark.parametrize(
    ("sweep", "expected_text"),
    [
        ({"noise.std": 1}, "spec.yaml:13: sweep.noise.std: give a key"),
        ({"noise.std": [1, 1]}, "listed twice"),
        ({f"inputs.x{index}": list(range(10)) for index in range(400)}, "exceed the limit of 10,000"),
        ([1], "give a list of values for each key"),
    ],
)
def test_invalid_sweep_is_rejected(workspace, sweep, expected_text):
    assert expected_text in workspace.get_spec_error(DENOISING_SPEC | {"sweep": sweep})


def test_check_validates_every_run_of_a_sweep(workspace):
    def check_seeds(seeds):
        return workspace.run_command("check", workspace.write_file(DENOISING_SPEC | {"sweep": {"seed": seeds}}))

    assert "2 runs" in check_seeds([1, 2]).stdout
    result = check_seeds([1, -2])
    assert result.exit_code == 2
    assert "with the sweep of seed" in result.stderr


def test_unrelated_files_are_not_overwritten(workspace):
    Path("a").mkdir()
    same_stem_names = [workspace.write_file(DENOISING_SPEC, name) for name in ("spec.yaml", "a/spec.yaml")]
    assert "would share" in workspace.run_command("solve", *same_stem_names).stderr
    workspace.write_file("unrelated", "a/outcomes.csv")
    workspace.solve(DENOISING_SPEC | {"sweep": {"seed": [1]}}, out="a", exit_code=2)
    assert Path("a/outcomes.csv").read_text() == "unrelated"
    workspace.write_file("unrelated", "my.d")
    workspace.solve(DENOISING_SPEC, "--depfile", "my.d", exit_code=2)
    assert Path("my.d").read_text() == "unrelated"


def test_make_rule_of_the_manual_rebuilds_only_changed_results(workspace):
    def list_rebuilt_specs():
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        process = subprocess.run(["make", "-k", "-j2", "results"], capture_output=True, text=True, env=environment)
        return sorted(re.findall(r"solve 'specs/(\w+)", process.stdout))

    rule = re.search("```make\n(.*?)```", (ROOT / "docs" / "batches.md").read_text(), re.DOTALL)[1]
    workspace.write_file(rule, "Makefile")
    Path("specs").mkdir()
    for name, data_file in (("one", "my #1.csv"), ("two", "$(shell touch ran).csv")):
        workspace.write_file("2\n1\n", f"specs/{data_file}")
        workspace.write_file(DENOISING_SPEC | {"data": data_file}, f"specs/{name}.yaml")
    assert list_rebuilt_specs() == ["one", "two"]
    workspace.write_file("4\n1\n", "specs/my #1.csv")
    assert list_rebuilt_specs() == ["one"]
    assert read_estimate(Path("results/one")) == pytest.approx([3.2, 0.8])
    assert not Path("ran").exists()
