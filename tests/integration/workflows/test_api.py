"""`bayescli.solve` and `bayescli.load`."""

import os
import re

import numpy as np
import pandas
import pytest
from scipy import sparse
from support import ROOT, make_gaussian, make_matrix_model
from support.workflow_specs import DENOISING_SPEC

import bayescli

pytestmark = pytest.mark.usefixtures("workspace")


def test_mapping_with_arrays_gives_the_same_numbers_as_the_command(workspace, rng):
    spec = DENOISING_SPEC | {
        "unknowns": {"f": {"shape": 3, "lower": -10}},
        "forward": make_matrix_model(rng.normal(size=(5, 3))),
        "data": rng.normal(size=5),
        "estimator": "MCMC",
    }
    mapping_result = bayescli.solve(spec | {"unknowns": {"f": {"shape": (np.int64(3),), "lower": np.float32(-10)}}})
    assert os.listdir() == []
    expected = workspace.solve(spec)
    for result in (mapping_result, bayescli.solve("spec.yaml"), bayescli.load(expected.directory)):
        assert result.trusted
        assert result.summary["outputs"]["estimates.npz"] == expected.summary["outputs"]["estimates.npz"]
        np.testing.assert_array_equal(result.samples["f"], expected.samples["f"])
        np.testing.assert_array_equal(result["f_CM"], expected["f_CM"])


@pytest.mark.parametrize(
    "changes",
    [
        {"data": np.ma.array([2, 1, 99], mask=[0, 0, 1])},
        {"data": np.array([2, 1], np.uint8)},
        {"data": pandas.DataFrame({"g": [2, 1, None]}, dtype="Float64").assign(h=1)[["g"]]},
        {"inputs": pandas.DataFrame({"g": [2, 1]}), "data": "g"},
        {"forward": make_matrix_model(sparse.eye_array(2))},
        {"forward": make_matrix_model([np.array([1, 0]), np.array([0, 1])])},
    ],
)
def test_other_array_types_are_accepted(changes):
    assert bayescli.solve(DENOISING_SPEC | changes)["f_CM"][:2] == pytest.approx([1.6, 0.8])


def test_resume_detects_a_mutated_array():
    data = np.array([2.0, 1])
    spec = DENOISING_SPEC | {"data": data}
    bayescli.solve(spec, "out")
    data[0] = 4
    assert bayescli.solve(spec, "out", resume=True)["f_CM"][0] == pytest.approx(3.2)
    assert bayescli.load("out/previous")["f_CM"][0] == pytest.approx(1.6)


def test_sweep_returns_a_result_for_each_run_name():
    results = bayescli.solve(DENOISING_SPEC | {"sweep": {"prior.std": np.array([0.5, 1])}}, jobs=1)
    means = {name: result["f_CM"][0] for name, result in results.items()}
    assert means == pytest.approx({"prior.std=0.5": 1, "prior.std=1.0": 1.6})


def test_changes_can_add_each():
    data = np.arange(8.0).reshape(4, 2)
    result = bayescli.solve(DENOISING_SPEC, changes={"data": data, "each": "data"})
    np.testing.assert_allclose(result["f_CM"], 0.8 * data, atol=1e-12)


def test_failed_check_warns_and_invalid_input_raises():
    with pytest.warns(bayescli.UntrustedWarning, match="unique") as warnings:
        assert not bayescli.solve(DENOISING_SPEC | {"data": [2, None], "estimator": "ML"}).trusted
    assert warnings[0].filename == __file__
    with pytest.raises(bayescli.SpecError, match=r"^noise\.std: the value is -1"):
        bayescli.solve(DENOISING_SPEC | {"noise": make_gaussian(std=-1)})
    with pytest.raises(bayescli.SpecError, match="forward: the value is a function"):
        bayescli.solve(DENOISING_SPEC | {"forward": lambda f: f})


def test_load_rejects_a_modified_or_absent_result(workspace):
    directory = workspace.solve(DENOISING_SPEC).directory
    np.savez(directory / "estimates.npz", f_CM=np.array([None]))
    with pytest.raises(bayescli.SpecError, match="has changed"):
        bayescli.load(directory)
    with pytest.raises(bayescli.SpecError, match="no result"):
        bayescli.load(workspace.directory)


def test_example_of_the_manual_runs():
    source = re.search("```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    namespace = {}
    exec(source, namespace)
    assert namespace["result"]["rate_MAP"] == pytest.approx(0.4, abs=0.03)
