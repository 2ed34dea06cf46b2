"""`bayes export` writes files that SciPy, pandas and ArviZ read back correctly."""

import csv
import json

import arviz
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import io
from support import ROOT, assert_close, make_formula_model, make_gaussian

from bayescli.output.export import export_results, matlab
from bayescli.output.stored_result import Results, load_results

CM_SPEC = {
    "data": [2, 1],
    "forward": {"type": "identity"},
    "noise": make_gaussian(std=0.5),
    "prior": make_gaussian(std=1),
    "estimator": "CM",
}
MCMC_SPEC = CM_SPEC | {"estimator": {"type": "MCMC", "chains": 4, "draws": 400}, "derived": {"z": "f[0] + 1j * f[1]"}}
EXTENSIONS = ("csv", "mat", "nc")


def solve_and_export(workspace, spec, name, exit_code=0):
    result = workspace.solve(spec, exit_code=exit_code)
    export = workspace.run_command("export", result.directory, name)
    assert (export.exit_code, export.stdout) == (0, "")
    return result, export.stderr


def test_mat_file_has_every_array_in_its_shape(workspace, rng):
    image = rng.normal(size=(2, 3))
    spec = CM_SPEC | {"data": image, "derived": {"row": "f[0]", "z": "f[0, 0] + 1j * f[1, 2]"}}
    result, _ = solve_and_export(workspace, spec, "a.mat")
    exported = io.loadmat("a.mat")
    assert_close(exported["f_CM"], 0.8 * image)
    assert_close(exported["row_CM"], 0.8 * image[0][:, None])
    assert exported["z_CM"].item() == pytest.approx(0.8 * (image[0, 0] + 1j * image[1, 2]))
    assert {name for name in exported if name[0] != "_"} == {*result.arrays, "status", "summary"}
    assert exported["status"].item() == "ok"
    assert json.loads(exported["summary"].item()) == result.summary


def test_mat_file_has_valid_unique_names(workspace):
    long_name = "n" * 70
    derived = {"\u03bb": "f[0]", "lambda": "f[1]", "_low": "2 * f[0]", "end": "3 * f[0]", long_name: "4 * f[0]"}
    result, stderr = solve_and_export(workspace, MCMC_SPEC | {"derived": derived}, "a.mat")
    exported = io.loadmat("a.mat", simplify_cells=True)
    new_names = {"\u03bb": "x2_lambda", "lambda": "lambda", "_low": "x__low", "end": "end", long_name: "n" * 60}
    for name, new_name in new_names.items():
        assert exported[f"{new_name}_CM"] == result[f"{name}_CM"]
    assert len(exported) == len(result.arrays) + 6
    np.testing.assert_array_equal(exported["samples"]["x_end"], result.samples["end"])
    np.testing.assert_array_equal(exported["samples"]["f"], result.samples["f"])
    assert "_low_CM is x__low_CM" in stderr


def test_oversized_matlab_variable_is_omitted(workspace, monkeypatch):
    monkeypatch.setattr(matlab, "MAX_VARIABLE_BYTES", 1000)
    _, stderr = solve_and_export(workspace, MCMC_SPEC, "a.mat")
    assert "2 GB: samples." in stderr
    assert {"f_CM", "samples"} & io.loadmat("a.mat").keys() == {"f_CM"}


def test_csv_has_one_row_for_each_element(workspace):
    spec = CM_SPEC | {"data": [[2, 1, 4], [3, 5, 6]], "derived": {"NA": "f[0, 0] + 1j * f[1, 0]"}, "truth": {"f": 1}}
    result, stderr = solve_and_export(workspace, spec | {"estimator": ["MAP", "CM"]}, "a.csv")
    table = pd.read_csv("a.csv")
    assert set(table.name) == {"f_MAP", "f_CM", "NA_MAP", "NA_CM", "MAP_prediction", "CM_prediction"}
    rows = table[table.name == "f_CM"]
    for column, key in {"value": "f_CM", "std": "f_CM_std", "upper": "f_CM_upper", "truth": "f_truth"}.items():
        assert_close(rows.pivot(index="index_0", columns="index_1", values=column), result[key], 1e-15)
    parts = table[table.name == "NA_CM"].set_index("part")
    assert parts.value.to_dict() == pytest.approx({"real": 1.6, "imag": 2.4})
    assert parts.index_0.isna().all()
    assert set(table.bayescli_status) == {"ok"}
    assert "MAP_covariance" in stderr


def test_csv_names_are_not_spreadsheet_formulas(workspace):
    results = load_results(workspace.solve(CM_SPEC | {"title": "=1+1", "derived": {"\u03bb": "f[0]"}}).directory)
    results.estimates["=1+1"] = np.array(3.0)
    path = workspace.directory / "a.csv"
    export_results(results, path)
    assert path.read_bytes().startswith(b"\xef\xbb\xbfname,")
    names = {row[0] for row in csv.reader(path.read_text("utf-8-sig").splitlines())}
    assert names == {"name", "f_CM", "\u03bb_CM", "CM_prediction", "'=1+1"}
    export_results(results, path)


def test_arviz_reads_the_netcdf_file(workspace):
    result, _ = solve_and_export(workspace, MCMC_SPEC | {"derived": MCMC_SPEC["derived"] | {"draw": "sum(f)"}}, "a.nc")
    exported = arviz.from_netcdf("a.nc")
    assert exported.posterior["f"].dims == ("chain", "draw", "f_dim_0")
    np.testing.assert_array_equal(exported.posterior["f"], result.samples["f"])
    np.testing.assert_array_equal(exported.posterior["z"].sel(part="imag"), result.samples["z"].imag)
    np.testing.assert_array_equal(exported.posterior["draw_"], result.samples["draw"])
    assert arviz.summary(exported, round_to="none")["mean"]["f[0]"] == pytest.approx(result["f_CM"][0])
    assert set(exported.estimates.data_vars) == set(result.arrays)
    assert exported.estimates["f_CM_std"].dims == ("f_dim_0",)
    np.testing.assert_array_equal(exported.estimates["CM_covariance"], result["CM_covariance"])
    assert exported.attrs["status"] == exported.posterior.attrs["status"] == "ok"


def test_netcdf_without_samples_has_only_the_estimates_group(workspace):
    _, stderr = solve_and_export(workspace, CM_SPEC, "a.nc")
    exported = arviz.from_netcdf("a.nc")
    assert list(exported.children) == ["estimates"]
    assert_close(exported.estimates["f_CM"], [1.6, 0.8])
    assert "no samples" in stderr


def test_every_format_records_a_failed_check(workspace):
    spec = (ROOT / "specs" / "pitfalls" / "undetermined.yaml").read_text()
    for extension in EXTENSIONS:
        assert "UNTRUSTED" in solve_and_export(workspace, spec, f"a.{extension}", exit_code=3)[1]
    table = pd.read_csv("a.csv")
    assert set(table.bayescli_status) == {"untrusted"}
    assert table[table.name == "f_ML"][["std", "lower"]].iloc[1].tolist() == [np.inf, -np.inf]
    assert io.loadmat("a.mat")["status"].item() == arviz.from_netcdf("a.nc").attrs["status"] == "untrusted"


def test_status_is_exported_per_problem(workspace):
    summary = workspace.solve(CM_SPEC).summary | {"status": "untrusted"}
    summary["spec"]["each"] = ["data"]
    values = np.arange(6.0).reshape(3, 2)
    trusted_mask = np.array([True, False, True])
    arrays = {"f_CM": values, "f_extent": np.array([[0.0, 1]]), "trusted": trusted_mask}
    for extension in EXTENSIONS:
        export_results(
            Results(None, summary, arrays, {"f": np.tile(values, (2, 5, 1, 1))}, {}),
            workspace.directory / f"a.{extension}",
        )
    rows = pd.read_csv("a.csv").query("name == 'f_CM' and index_0 == 1")
    assert rows[["problem", "value", "bayescli_status"]].to_numpy().tolist() == [
        [0, 1, "ok"],
        [1, 3, "untrusted"],
        [2, 5, "ok"],
    ]
    exported = arviz.from_netcdf("a.nc")
    assert exported.posterior["f"].dims == ("chain", "draw", "problem", "f_dim_0")
    assert_close(exported.estimates["f_CM"].where(exported.estimates["trusted"], drop=True), values[trusted_mask])
    assert io.loadmat("a.mat")["trusted"].ravel().tolist() == [1, 0, 1]


def test_observation_indices_are_exported(workspace):
    observations = [
        {"data": value, "forward": make_formula_model("a"), "noise": make_gaussian(std=1)} for value in (1, 3)
    ]
    solve_and_export(
        workspace, {"unknowns": ["a"], "observations": observations, "predict": {}, "estimator": "ML"}, "a.csv"
    )
    table = pd.read_csv("a.csv").set_index("name")
    assert table.value["ML_prediction_1"] == pytest.approx(2)
    assert table["std"]["predict_data_1_ML"] == pytest.approx(1.5**0.5)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_user_file_is_overwritten_only_with_force(workspace, extension):
    directory = workspace.solve(CM_SPEC).directory
    path = workspace.directory / f"user_data.{extension}"
    for content in (b"", b"name,value,status\r\nf_CM,1,ok\r\n" * 20):
        path.write_bytes(content)
        rejection = workspace.run_command("export", directory, path)
        assert (rejection.exit_code, path.read_bytes()) == (2, content)
        assert "--force" in rejection.stderr
    assert workspace.run_command("export", directory, path, "--force").exit_code == 0
    first_content = path.read_bytes()
    assert workspace.run_command("export", workspace.solve(CM_SPEC | {"data": [5, 6]}).directory, path).exit_code == 0
    assert path.read_bytes() != first_content


def test_edited_export_is_not_overwritten(workspace):
    directory = workspace.solve(CM_SPEC).directory
    assert [workspace.run_command("export", directory, f"a.{extension}").exit_code for extension in EXTENSIONS] == [
        0,
        0,
        0,
    ]
    pd.read_csv("a.csv").assign(user_data=1).to_csv("a.csv", index=False)
    with open("a.mat", "ab") as stream:
        io.savemat(stream, {"user_data": 1})
    with h5py.File("a.nc", "a") as file:
        file["user_data"] = 1
    assert [workspace.run_command("export", directory, f"a.{extension}").exit_code for extension in EXTENSIONS] == [
        2,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("a.xlsx", ".csv, .mat, .nc"), ("directory.csv", "is a directory"), ("spec.yaml/a.csv", "is not a directory")],
)
def test_invalid_path_is_rejected(workspace, name, expected_text):
    (workspace.directory / "directory.csv").mkdir()
    rejection = workspace.run_command("export", workspace.solve(CM_SPEC).directory, name, "--force")
    assert rejection.exit_code == 2
    assert expected_text in rejection.stderr
