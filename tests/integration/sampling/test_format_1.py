"""Results and checkpoints that commit 3470369 wrote can be opened and resumed, and lose no draw."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import bayescli
from bayescli.checkpoint.migration import FORMAT_1_CLASSES
from bayescli.checkpoint.store import FORMAT_VERSION
from bayescli.solvers.mcmc import SAMPLERS
from bayescli.solvers.mcmc.driver import ChainDriver

ARCHIVE_PATH = Path(__file__).parents[2] / "fixtures" / "format_1.tar.xz"
with tarfile.open(ARCHIVE_PATH) as fixture_archive:
    CASES = [name.removesuffix(".yaml") for name in fixture_archive.getnames() if name.endswith(".yaml")]
WARMUP_CASES = [case for case in CASES if case.startswith("warmup")]
SAMPLING_CASES = [case for case in CASES if case not in WARMUP_CASES]
RESUMED_DRAW_COUNT = 30


@pytest.fixture(autouse=True)
def _extract_fixtures(workspace):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(filter="data")


def read_checkpoint(case):
    """Read the tree of a checkpoint without the code under test."""
    with np.load(Path(case, ".checkpoint", "state.npz")) as archive:
        return json.loads(
            archive["tree"].tobytes(), object_hook=lambda item: archive[item["@"]] if "@" in item else item
        )


def read_stored_draws(case):
    """Return all draws of a checkpoint of format 1, shaped (chain, draw, element)."""
    accumulator = read_checkpoint(case)["state"]["tally"]
    draws = accumulator["kept"]
    if accumulator["sums"]:
        draws = np.fromfile(Path(case, ".checkpoint", "draws.bin"), "<f8").reshape(-1, *draws.shape[1:])
    assert len(draws) == accumulator["length"] > 0
    return draws.transpose(1, 0, 2)


def resume(workspace, case):
    arguments = f"{case}.yaml", "-o", case, "--resume", "--set", f"estimator.draws={RESUMED_DRAW_COUNT}"
    result = workspace.run_command("solve", *arguments, out=case)
    # The chains are too short to pass their checks.
    assert result.exit_code in (0, 3), result.stderr
    return result


def test_fixtures_cover_every_stored_class_and_sampler():
    trees = [read_checkpoint(case) for case in CASES]
    assert {tree["format"] for tree in trees} == {1}
    assert set(re.findall(r"'kind': '(\w+)'", str(trees))) == {*FORMAT_1_CLASSES, "Chains"}
    samplers = set(re.findall(r"'sampler': '(\w+)'", str(trees)))
    assert samplers == {"metropolis", "gibbs", "pcn", "hmc", "leapfrog", "billiards", "nuts", "tempering"}
    assert samplers <= SAMPLERS.keys()


@pytest.mark.parametrize("case", SAMPLING_CASES)
def test_resumed_run_keeps_every_stored_draw(workspace, case):
    expected = read_stored_draws(case)
    (samples,) = resume(workspace, case).samples.values()
    assert samples.shape[:2] == (2, RESUMED_DRAW_COUNT)
    draws = samples.reshape(2, RESUMED_DRAW_COUNT, -1)
    np.testing.assert_array_equal(draws[:, : expected.shape[1]], expected)
    # Exact draws are not extended, so their checkpoint is deleted.
    if case != "exact_draws":
        assert read_checkpoint(case)["format"] == FORMAT_VERSION


@pytest.mark.parametrize("case", WARMUP_CASES)
def test_resumed_warmup_replays_its_journal(workspace, monkeypatch, case):
    expected = read_checkpoint(case)["state"]["journal"][-1]["chains"]["fields"]
    initial_states = []
    advance_chunk = ChainDriver._advance_chunk

    def record_state(driver, kernel, state, *arguments):
        initial_states.append(state)
        return advance_chunk(driver, kernel, state, *arguments)

    monkeypatch.setattr(ChainDriver, "_advance_chunk", record_state)
    resume(workspace, case)
    assert initial_states[0].step_count == expected["steps"] > 0
    np.testing.assert_array_equal(initial_states[0].points, expected["points"])


def test_stored_note_and_checks_reach_the_resumed_result(workspace):
    setup = read_checkpoint("finished_with_note")["state"]["setup"]
    summary = resume(workspace, "finished_with_note").summary
    (note,) = setup["notes"]
    assert any(note in message for message in summary["notes"])
    assert {check["name"] for check in setup["checks"]} <= {check["name"] for check in summary["checks"]}


def test_changed_spec_is_still_detected(workspace):
    result = workspace.run_command("solve", "on_disk.yaml", "-o", "on_disk", "--resume", "--set", "noise.std=2")
    assert result.exit_code == 2
    assert "`noise` changed" in result.stderr


def test_stored_result_is_loaded_with_all_its_arrays(workspace):
    with pytest.warns(bayescli.UntrustedWarning):
        results = bayescli.load("finished")
    with np.load("finished/estimates.npz") as estimates:
        for key, expected in estimates.items():
            np.testing.assert_array_equal(results[key], expected)
    np.testing.assert_array_equal(results.samples["f"], read_stored_draws("finished"))
    result = workspace.run_command("report", "finished")
    assert result.exit_code in (0, 3), result.stderr
