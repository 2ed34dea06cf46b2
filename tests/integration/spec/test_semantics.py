"""The meaning of a spec: YAML features, flattening, broadcasting, missing values and simulated data."""

import numpy as np
import pytest
from scipy import io
from support import assert_close, make_covariance, make_energy, make_formula_model, make_gaussian, make_matrix_model
from support.workflow_specs import LINE_FIT_YAML

UNIT_NOISE_ML = {"noise": make_gaussian(std=1), "estimator": "ML"}


def test_merge_key_can_be_overridden_and_set_does_not_modify_the_anchor(workspace):
    spec = "data: 3\nforward: identity\nnoise: &g {type: gaussian, std: 1}\nprior: {<<: *g, std: 2}\nestimator: cm\n"
    assert_close(workspace.solve(spec)["f_CM"], 3 * 4 / 5)
    aliased_spec = spec.replace("{<<: *g, std: 2}", "*g")
    result = workspace.solve(aliased_spec, "--set", "noise.std=2", "--set", "estimator.level=0.5")
    assert_close(result["f_CM"], 3 / 5)
    expected_options = {"type": "CM", "method": "auto", "level": 0.5, "ess": 1000, "std_error": 0.02}
    assert result.summary["spec"]["estimator"] == expected_options


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_encodings_line_endings_and_paths_are_read(workspace, encoding):
    (workspace.directory / "lab").mkdir()
    workspace.write_file("1\n3\n5\n", "lab/g.csv")
    text = "title: 5 \u00b5m\n" + LINE_FIT_YAML.replace("[1, 3, 5]", r"lab\g.csv")
    (workspace.directory / "spec.yaml").write_text(text, encoding, newline="\r\n")
    result = workspace.run_command("solve", "spec.yaml", "-o", "out")
    assert result.summary["title"] == "5 \u00b5m"
    assert result["b_MAP"] == workspace.solve(LINE_FIT_YAML)["b_MAP"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_flatten_sets_the_order_of_every_matrix(workspace, rng, order):
    matrix = rng.normal(size=(8, 6))
    noise_covariance = make_covariance(rng, 8)
    prior_covariance = make_covariance(rng, 6)
    data = rng.normal(size=(2, 4))
    prior_mean = rng.normal(size=(3, 2))
    covariance = np.linalg.inv(matrix.T @ np.linalg.solve(noise_covariance, matrix) + np.linalg.inv(prior_covariance))
    data_term = matrix.T @ np.linalg.solve(noise_covariance, data.ravel(order))
    mean = covariance @ (data_term + np.linalg.solve(prior_covariance, prior_mean.ravel(order)))
    spec = {
        "unknowns": {"f": {"shape": [3, 2]}},
        "data": data,
        "forward": make_matrix_model(matrix),
        "noise": make_gaussian(covariance=noise_covariance),
        "prior": make_gaussian(mean=prior_mean, covariance=prior_covariance),
        "derived": {"twice": "2 * f"},
        "estimator": ["MAP", "MCMC"],
    }
    assert "flatten" in workspace.get_spec_error(spec)
    result = workspace.solve(spec | {"flatten": order})
    assert_close(result["f_MAP"], mean.reshape(3, 2, order=order))
    assert_close(result["f_MAP_std"], np.sqrt(np.diag(covariance)).reshape(3, 2, order=order))
    assert_close(result["MAP_prediction"], (matrix @ mean).reshape(2, 4, order=order))
    assert_close(result["twice_MAP_covariance"], 4 * covariance)
    assert_close(result.samples["f"].mean(axis=(0, 1)), result["f_CM"])
    assert np.all(abs(result["f_CM"] - result["f_MAP"]) < 4 * result["f_CM_mcse"])


def test_matrix_on_an_image_requires_flatten_unless_it_is_from_numpy(workspace):
    io.savemat(workspace.directory / "K.mat", {"K": np.eye(4)})
    spec = {"unknowns": {"f": {"shape": [2, 2]}}, "data": [1, 2, 3, 4]} | UNIT_NOISE_ML
    assert_close(workspace.solve(spec | {"forward": make_matrix_model(np.eye(4))})["f_ML"], [[1, 2], [3, 4]])
    matlab_model = {"inputs": {"K": "K.mat"}, "forward": make_matrix_model({"formula": "2 * K"})}
    assert "flatten" in workspace.get_spec_error(spec | matlab_model)


def test_settings_broadcast_unless_the_axis_is_ambiguous(workspace):
    def make_spec(shape, std):
        return {"data": np.ones(shape), "forward": "identity", "noise": make_gaussian(std=std), "estimator": "ML"}

    assert_close(workspace.solve(make_spec((2, 3), [1, 2, 3]))["f_ML_std"], [[1, 2, 3]] * 2)
    assert_close(workspace.solve(make_spec((2, 3), [1, 2]))["f_ML_std"], [[1] * 3, [2] * 3])
    assert_close(workspace.solve(make_spec((2, 2), [[1], [2]]))["f_ML_std"], [[1, 1], [2, 2]])
    assert "more than one axis" in workspace.get_spec_error(make_spec((2, 2), [1, 2]))


@pytest.mark.parametrize(
    "forward",
    [
        make_formula_model("f[0] + f[1] * t"),
        make_formula_model("f[0] + abs(f[1]) * where(t > 0, t, 0)"),
        make_formula_model("stack([t**0, t], axis=1) @ f"),
        make_matrix_model({"formula": "t[:, None]**[0, 1]"}),
    ],
)
def test_inputs_and_std_may_be_missing_where_data_are_missing(workspace, forward):
    workspace.write_file("t,y,s\n0,1,0.1\n1,3,0.1\n,NA,\n2,5,0.1\n", "g.csv")
    result = workspace.solve(
        {
            "inputs": {name: {"file": "g.csv", "column": name} for name in "tys"},
            "unknowns": {"f": {"shape": 2, "start": 1}},
            "data": {"formula": "y + 1"},
            "forward": forward,
            "noise": make_gaussian(std="s"),
            "derived": {"line": "f[1] * t"},
            "estimator": "ML",
        }
    )
    assert_close(result["f_ML"], [2, 2])
    assert_close(result["f_ML_std"][1], 0.1 / 2**0.5)
    np.testing.assert_allclose(result["ML_prediction"], [2, 4, np.nan, 6])
    np.testing.assert_allclose(result["line_ML"], [0, 2, np.nan, 4])


@pytest.mark.parametrize("energy", ["sum(diff(r)**2)", "sqrt(sum(r**2))", "sum((r - mean(r))**2)"])
def test_energy_that_couples_residuals_rejects_missing_data(workspace, energy):
    spec = {
        "data": [1, "NA", 3],
        "forward": make_matrix_model(np.ones((3, 1))),
        "noise": make_energy(energy),
        "estimator": "ML",
    }
    assert "one summand for each residual" in workspace.get_spec_error(spec)


def test_shape_of_the_default_unknown_is_inferred_unless_it_is_ambiguous(workspace):
    spec = {"inputs": {"A": [[1, 0], [0, 2], [1, 1]], "t": [1, 2, 3]}, "data": [1, 4, 3]} | UNIT_NOISE_ML
    assert_close(workspace.solve(spec | {"forward": make_formula_model("A @ f")})["f_ML"], [1, 2])
    assert "could be" in workspace.get_spec_error(spec | {"forward": make_formula_model("f * t")})


def test_simulated_data_have_the_specified_noise_and_the_intervals_cover_the_truth(workspace):
    size = 4000
    spec = {
        "data": "simulated",
        "truth": {"f": {"formula": f"sin(arange({size}))"}},
        "forward": make_formula_model("2 * f"),
        "noise": make_gaussian(mean=0.3, std=0.2),
        "derived": {"level": "mean(f)"},
        "estimator": "ML",
    }
    result = workspace.solve(spec)
    noise = result["data"] - 2 * np.sin(np.arange(size))
    assert abs(noise.mean() - 0.3) < 4 * 0.2 / np.sqrt(size)
    assert abs(noise.std() - 0.2) < 4 * 0.2 / np.sqrt(2 * size)
    errors = result.diagnostics["truth"]
    assert errors["f"]["rms_error"] == pytest.approx(np.sqrt(np.mean((noise - 0.3) ** 2)) / 2)
    assert errors["f"]["coverage"] == pytest.approx(0.95, abs=0.014)
    assert errors["level"]["rms_error"] == pytest.approx(abs(noise.mean() - 0.3) / 2)
    assert workspace.solve(spec)["data"][0] == result["data"][0]
    assert workspace.solve(spec | {"seed": 1})["data"][0] != result["data"][0]


@pytest.mark.parametrize(("options", "has_std"), [({}, False), ({"spread": True}, True)])
def test_std_of_a_large_map_estimate_is_computed_on_request(workspace, options, has_std):
    spec = {
        "data": np.ones(5001),
        "forward": "identity",
        "noise": make_gaussian(std=1),
        "prior": make_gaussian(std=1),
        "estimator": {"type": "MAP"} | options,
    }
    assert ("f_MAP_std" in workspace.solve(spec)) == has_std
