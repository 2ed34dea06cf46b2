"""Problems with complex data, against the equivalent problems in real and imaginary parts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import io
from support import assert_close, make_covariance, make_energy, make_formula_model, make_gaussian, make_matrix_model

from bayescli.files.tables.cells import parse_number

COMPLEX_SOURCES = {
    "numpy": "numpy.txt",
    "matlab text": {"file": "matlab.csv", "column": "Z"},
    "decimal commas": {"file": "german.csv", "column": "Z"},
    "mat": "g.mat",
    "inline": ["1.5-2e-3j", "-3+4j", "0+.25j"],
}


@pytest.fixture
def linear_problem(rng):
    """A complex matrix and noisy complex data."""
    matrix = rng.normal(size=(6, 3)) + 1j * rng.normal(size=(6, 3))
    return matrix, matrix @ [1, -2, 0.5] + 0.3 * (rng.normal(size=6) + 1j * rng.normal(size=6))


def stack_parts(array):
    return np.concatenate([array.real, array.imag])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("case", ["std", "covariance", "missing value"])
def test_complex_datum_counts_as_two_real_observations(workspace, rng, linear_problem, case, order):
    matrix, data = linear_problem
    if case == "std":
        noise_covariance = np.diag(rng.uniform(0.1, 1, 6))
        noise = make_gaussian(std=noise_covariance.diagonal() ** 0.5)
    else:
        noise_covariance = make_covariance(rng, 6)
        noise = make_gaussian(covariance=noise_covariance)
    is_observed = np.arange(6) != (2 if case == "missing value" else -1)
    spec = {
        "data": np.where(is_observed, data, np.nan),
        "forward": make_matrix_model(matrix),
        "noise": noise,
        "flatten": order,
        "prior": make_gaussian(mean=0.2, std=2),
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    noise_precision = np.kron(np.eye(2), np.linalg.inv(noise_covariance[is_observed][:, is_observed]))
    real_matrix = stack_parts(matrix[is_observed])
    covariance = np.linalg.inv(real_matrix.T @ noise_precision @ real_matrix + np.eye(3) / 4)
    assert_close(result["f_CM"], covariance @ (real_matrix.T @ noise_precision @ stack_parts(data[is_observed]) + 0.05))
    assert_close(result["CM_covariance"], covariance)
    np.testing.assert_allclose(result["CM_prediction"], matrix @ result["f_CM"])
    assert result.summary["problem"]["observations"] == 2 * is_observed.sum()


def test_additive_noise_models_accept_complex_data(workspace, linear_problem):
    matrix, data = linear_problem
    spec = {"data": data, "forward": make_matrix_model(matrix), "estimator": "ML"}
    expected, (squared_residual,), *_ = np.linalg.lstsq(stack_parts(matrix), stack_parts(data))
    assert_close(workspace.solve(spec | {"noise": make_energy("sum(real(r * conj(r)))")})["f_ML"], expected, 1e-6)
    hyperparameters = workspace.solve(spec | {"noise": make_gaussian(std="auto")}).summary["tuned"]
    assert hyperparameters["noise.std"] == pytest.approx((squared_residual / 9) ** 0.5)
    spec["noise"] = {"type": "student_t", "dof": 3, "scale": 0.2}
    real_result = workspace.solve(spec | {"data": stack_parts(data), "forward": make_matrix_model(stack_parts(matrix))})
    assert_close(workspace.solve(spec)["f_ML"], real_result["f_ML"], 1e-6)


def test_simulated_data_derived_quantities_and_predictions_are_complex(workspace):
    frequencies = np.array([1.0, 2, 3, 4])
    spec = {
        "inputs": {"w": frequencies},
        "unknowns": ["a", "b"],
        "truth": {"a": 2, "b": -1},
        "data": "simulated",
        "forward": make_formula_model("a + 1j * b * w"),
        "noise": make_gaussian(std=0.1),
        "prior": "flat",
        "derived": {"z": "a - 3j * b"},
        "predict": {"w": [10]},
        "estimator": ["MAP", "MCMC"],
    }
    result = workspace.solve(spec)
    assert abs(result["data"] - (2 - 1j * frequencies)).max() < 0.5
    assert result["z_truth"] == 2 + 3j
    assert result["z_MAP_std"] == pytest.approx(0.05 + 0.3j / 30**0.5)
    assert result["predict_data_MAP_std"][0] == pytest.approx(np.hypot(0.05, 0.1) + 1j * np.hypot(30**-0.5, 0.1))
    np.testing.assert_allclose(result.samples["z"], result.samples["a"] - 3j * result.samples["b"])


@pytest.mark.parametrize("source", COMPLEX_SOURCES.values(), ids=COMPLEX_SOURCES)
def test_complex_data_are_read_from_each_source(workspace, source):
    expected = np.array([1.5 - 2e-3j, -3 + 4j, 0.25j])
    np.savetxt(workspace.directory / "numpy.txt", expected)
    io.savemat(workspace.directory / "g.mat", {"g": expected})
    (workspace.directory / "matlab.csv").write_text("n,Z\n1,1.5-0.002i\n2,-3 + 4i\n3,0+0.25i\n")
    (workspace.directory / "german.csv").write_text("n;Z\n1;1,5-0,002i\n2;-3+4i\n3;0+0,25i\n")
    spec = {
        "unknowns": {"a": {"shape": 3}, "b": {"shape": 3}},
        "data": source,
        "forward": make_formula_model("a + 1j * b"),
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    np.testing.assert_allclose(workspace.solve(spec)["ML_prediction"], expected)


@given(st.complex_numbers(allow_nan=False, allow_infinity=False))
def test_complex_table_cell_round_trips(value):
    assert parse_number(f"({value.real:.17e}{value.imag:+.17e}j)", ".") == value


@pytest.mark.parametrize(("formula", "is_diagonalised"), [("fft2(f)[rows]", True), ("fft2(f * coil)[rows]", False)])
def test_fourier_data_match_a_dense_solve(workspace, rng, formula, is_diagonalised):
    rows = [0, 1, 4, 9]
    coil = rng.uniform(1, 2, (12, 10)) if "coil" in formula else np.ones((12, 10))
    data = rng.normal(size=(4, 10)) + 1j * rng.normal(size=(4, 10))
    spec = {
        "inputs": {"rows": rows, "coil": coil},
        "unknowns": {"f": {"shape": [12, 10]}},
        "data": data,
        "forward": make_formula_model(formula),
        "noise": make_gaussian(std=0.2),
        "prior": make_gaussian(std=0.7),
        "estimator": "CM",
    }
    result = workspace.solve(spec)
    unit_responses = np.fft.fft2(np.eye(120).reshape(-1, 12, 10) * coil, norm="ortho")[:, rows]
    matrix = stack_parts(unit_responses.reshape(120, -1).T)
    covariance = np.linalg.inv(matrix.T @ matrix / 0.04 + np.eye(120) / 0.49)
    assert (result.diagnostics["method"] == "transform") == is_diagonalised
    assert_close(result["f_CM"].ravel(), covariance @ matrix.T @ stack_parts(data.ravel()) / 0.04)
    assert_close(result["f_CM_std"].ravel(), covariance.diagonal() ** 0.5)


def test_conjugate_gradients_converge_quickly_for_fourier_data_with_a_kernel_prior(workspace, rng):
    spec = {
        "inputs": {"rows": [0, 1, 2, 3, 7, 12, 30, 33, 34, 35]},
        "unknowns": {"f": {"shape": [36, 31]}},
        "data": "simulated",
        "truth": {"f": rng.normal(size=(36, 31)).cumsum(axis=0).cumsum(axis=1) / 30},
        "forward": make_formula_model("fft2(f)[rows]"),
        "noise": make_gaussian(std=0.003),
        "prior": make_gaussian(std=0.5, kernel={"type": "matern", "nu": 1.5, "length": [5, 3]}),
    }
    expected = workspace.solve(spec | {"estimator": {"type": "MAP", "method": "data_space"}})
    result = workspace.solve(spec | {"estimator": {"type": "MAP", "method": "cg", "spread": False}})
    assert np.all(abs(result["f_MAP"] - expected["f_MAP"]) < 0.01 * expected["f_MAP_std"])
    (convergence_check,) = (check for check in result.summary["checks"] if check["name"] == "solves")
    assert convergence_check["figures"]["iterations"] < 120


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"data": [1, 2]}, "are real, and the forward model is complex"),
        ({"forward": make_formula_model("f")}, "are complex, and the forward model is real"),
        ({"noise": "poisson"}, "poisson noise is for real data"),
        ({"noise": make_gaussian(std="1+2j", mean=0)}, "1+2j"),
        ({"noise": make_gaussian(kernel={"type": "exponential", "length": 1})}, "a kernel applies only to real data"),
    ],
)
def test_invalid_complex_problem_is_rejected(workspace, overrides, expected_text):
    spec = {
        "unknowns": {"f": {"shape": 2}},
        "data": ["1+1j", "2+0j"],
        "forward": make_formula_model("f * (1 + 1j)"),
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    assert expected_text in workspace.get_spec_error(spec | overrides)
