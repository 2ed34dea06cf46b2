"""The stable codes of notes and checks in summary.json, and results that were written without them."""

import json
from pathlib import Path

import pytest
from support.workflow_specs import DENOISING_SPEC

import bayescli
from bayescli.result import NoteCode

# The data are far outside the prior predictive distribution.
POOR_FIT_SPEC = DENOISING_SPEC | {"data": [200, 100], "estimator": ["MAP", "CM"]}


def test_summary_has_a_code_for_each_note_and_check(workspace):
    summary = workspace.solve(POOR_FIT_SPEC).summary
    (detail,) = summary["note_details"]
    assert detail["estimates"] == ["MAP", "CM"]
    assert detail["code"] == "poor_fit"
    assert summary["notes"] == [f"MAP, CM: {detail['message']}"]
    assert summary["checks"]
    assert all(check["code"] == check["name"] for check in summary["checks"])


def test_result_without_codes_is_resumed_loaded_compared_and_exported(workspace):
    def resume_sweep():
        result = workspace.solve(POOR_FIT_SPEC | {"sweep": {"seed": [1]}}, "--resume", "--json", "-j", 1, out="out")
        return json.loads(result.stdout)["runs"][0]

    assert resume_sweep()["notes"] == NoteCode.POOR_FIT.label
    directory = Path("out/seed=1")
    summary = json.loads((directory / "summary.json").read_text())
    del summary["note_details"]
    for check in summary["checks"]:
        del check["code"]
    (directory / "summary.json").write_text(json.dumps(summary))
    run = resume_sweep()
    assert run["skipped"]
    assert "summary.json" in run["notes"]
    assert bayescli.load(directory)["f_CM"] == pytest.approx([160, 80])
    assert workspace.run_command("compare", directory).exit_code == 0
    assert workspace.run_command("export", directory, "table.csv").exit_code == 0
