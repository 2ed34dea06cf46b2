"""Modes with total variation, Laplace, Student's t and Poisson terms, against dual problems and general optimisers."""

import numpy as np
import pytest
from scipy import linalg, optimize, special
from support import UNCORRECTED_MAP, assert_close, make_formula_model, make_gaussian, make_matrix_model
from support.edge_problems import SYMMETRIC_PSF, make_deconvolution, make_piecewise_constant, make_total_variation
from support.oracles import (
    build_dense_matrix,
    build_difference_matrix,
    build_grid_points,
    build_kernel_matrix,
    convolve,
)

from bayescli.linalg.gradient_operator import GradientOperator

ASYMMETRIC_PSF = np.array([[0.05, 0.2, 0.0], [0.1, 0.4, 0.15], [0.0, 0.0, 0.1]])
# Each noise has its block, and a function from the prediction h, the data g and a smoothing width to the energy of each
# datum and its derivative.
NOISES = {
    "gaussian": (make_gaussian(std=0.5), lambda h, g, width: (2 * (h - g) ** 2, 4 * (h - g))),
    "laplace": (
        {"type": "laplace", "scale": 0.5},
        lambda h, g, width: (2 * np.hypot(h - g, width), 2 * (h - g) / np.hypot(h - g, width)),
    ),
    "student_t": (
        {"type": "student_t", "dof": 9, "scale": 2},
        lambda h, g, width: (5 * np.log1p((h - g) ** 2 / 36), 10 * (h - g) / (36 + (h - g) ** 2)),
    ),
    "poisson": (
        {"type": "poisson", "background": 0.3},
        lambda h, g, width: (special.kl_div(g, h + 0.3), 1 - g / (h + 0.3)),
    ),
}


def solve_generalised_lasso(matrix, data, penalty_matrix):
    """Return the minimiser of |K f - g|² / 2 + |D f|₁ from its dual, which is least squares within a box."""
    factor = linalg.cholesky(matrix.T @ matrix, lower=True)
    dual_matrix = linalg.solve_triangular(factor, penalty_matrix.T, lower=True)
    dual_data = linalg.solve_triangular(factor, matrix.T @ data, lower=True)
    dual = optimize.lsq_linear(dual_matrix, dual_data, (-1, 1), "bvls", 1e-14, max_iter=9999).x
    return linalg.solve_triangular(factor.T, dual_data - dual_matrix @ dual)


def minimise_with_smoothing(objective, start, lower):
    """Return the minimum of `objective(f, width)`, which returns a value and a gradient, as `width` tends to 0."""
    options = {"maxiter": 4000, "maxfun": 8000, "ftol": 1e-13}
    bounds = optimize.Bounds(-np.inf if lower is None else lower, np.inf)
    point = start
    for width in (1e-1, 1e-2, 1e-3, 1e-4):
        point = optimize.minimize(objective, point, (width,), "L-BFGS-B", True, bounds=bounds, options=options).x
    return objective(point, 1e-12)[0]


@pytest.mark.parametrize("size", [8, 110])
@pytest.mark.parametrize("prior_type", ["total_variation", "laplace"])
def test_every_element_converges_in_any_unit(workspace, rng, prior_type, size):
    psf = np.array([0.1, 0.24, 0.3, 0.25, 0.11])
    matrix = build_dense_matrix(lambda signal: convolve(signal, psf, "zero"), (size,))
    data = matrix @ make_piecewise_constant(size) + 0.03 * rng.normal(size=size)
    penalty_matrix = np.eye(size) if prior_type == "laplace" else build_difference_matrix((size,))
    expected = solve_generalised_lasso(matrix / 0.03, data / 0.03, penalty_matrix / 0.1)
    for unit in (1e-7, 1e5):
        spec = {"data": unit * data, "forward": make_matrix_model(matrix), "noise": make_gaussian(std=0.03 * unit)}
        result = workspace.solve(
            spec | {"prior": {"type": prior_type, "scale": 0.1 * unit}, "estimator": UNCORRECTED_MAP}
        )
        assert_close(result["f_MAP"] / unit, expected, 1e-3)
        assert "f_MAP_std" not in result
        assert "no_std" in result.note_codes
        assert "CM" in result.notes


@pytest.mark.parametrize(
    ("noise_type", "psf", "boundary", "lower", "quadratic_coefficient"),
    [
        ("gaussian", SYMMETRIC_PSF, "reflect", None, 0),
        ("gaussian", ASYMMETRIC_PSF, "valid", 0, 0),
        ("gaussian", ASYMMETRIC_PSF, "periodic", None, 0.05),
        ("laplace", SYMMETRIC_PSF, "zero", None, 0),
        ("student_t", ASYMMETRIC_PSF, "reflect", 0, 0),
        ("poisson", ASYMMETRIC_PSF, "zero", 0, 0),
        ("poisson", SYMMETRIC_PSF, "reflect", 0, 0.05),
    ],
)
def test_image_objective_is_within_the_reported_gap(
    workspace, rng, monkeypatch, noise_type, psf, boundary, lower, quadratic_coefficient
):
    monkeypatch.setattr("bayescli.solvers.optimize.splitting_metrics.MAX_DENSE_METRIC_SIZE", 0)
    monkeypatch.setattr("bayescli.inference.modes.splitting.MAX_SMALL_PROBLEM_SIZE", 0)
    shape = (7, 8)
    noise, compute_energies = NOISES[noise_type]
    data = rng.poisson(convolve(8 * make_piecewise_constant(*shape), psf, boundary) + 0.3).astype(float)
    data[3, 4] = np.nan
    is_observed = ~np.isnan(data.ravel())
    observed_data = data.ravel()[is_observed]
    matrix = build_dense_matrix(lambda image: convolve(image, psf, boundary), shape)[is_observed]
    differences = GradientOperator(shape, np.ones((2, 1))).to_dense()

    def evaluate_objective(image, width):
        blurred = matrix @ image
        energies, derivatives = compute_energies(blurred + quadratic_coefficient * blurred**2, observed_data, width)
        image_gradient = (differences @ image).reshape(2, -1)
        norms = np.sqrt((image_gradient**2).sum(axis=0) + width**2)
        gradient = (derivatives * (1 + 2 * quadratic_coefficient * blurred)) @ matrix
        return energies.sum() + norms.sum() / 2, gradient + (image_gradient / norms).ravel() @ differences / 2

    forward = {"type": "convolution", "psf": psf, "boundary": boundary}
    if quadratic_coefficient:
        forward["then"] = f"h + {quadratic_coefficient} * h**2"
    unknown = {"shape": list(shape)} if lower is None else {"shape": list(shape), "lower": lower}
    spec = {"unknowns": {"f": unknown}, "data": data, "forward": forward, "noise": noise}
    result = workspace.solve(spec | {"prior": make_total_variation(2), "estimator": UNCORRECTED_MAP})
    mode = result["f_MAP"].ravel()
    value, _ = evaluate_objective(mode, 1e-12)
    assert result.diagnostics["objective"] == pytest.approx(value, rel=1e-9)
    assert value < minimise_with_smoothing(evaluate_objective, mode, lower) * (1 + 1e-4)
    assert lower is None or mode.min() >= lower


def test_anisotropic_total_variation_on_a_volume_with_unequal_steps(workspace, rng):
    steps = [1, 2, 0.5]
    data = make_piecewise_constant(4, 3, 5) + 0.2 * rng.normal(size=(4, 3, 5))
    components = [
        build_dense_matrix(lambda volume, axis=axis: np.diff(volume, axis=axis), data.shape) / step
        for axis, step in enumerate(steps)
    ]
    spec = {"data": data, "forward": "identity", "noise": make_gaussian(std=0.2), "estimator": UNCORRECTED_MAP}
    result = workspace.solve(spec | {"prior": make_total_variation(0.4, isotropic=False, spacing=steps)})
    expected = solve_generalised_lasso(np.eye(60) / 0.2, data.ravel() / 0.2, np.vstack(components) / 0.4)
    assert_close(result["f_MAP"].ravel(), expected, 1e-3)


def test_laplace_noise_gives_the_median(workspace, rng):
    data = rng.normal(size=(7, 20))
    spec = {"unknowns": {"f": {"shape": 20}}, "data": data, "forward": make_formula_model("f * ones([7, 1])")}
    result = workspace.solve(spec | {"noise": {"type": "laplace", "scale": 0.3}, "estimator": "ML"})
    assert_close(result["f_ML"], np.median(data, axis=0), 1e-4)


def test_mode_with_laplace_noise_is_independent_of_the_size_of_an_outlier(workspace, rng):
    matrix, spec = make_deconvolution({"type": "laplace", "scale": 0.02})
    spec |= {"prior": make_total_variation(0.02), "estimator": UNCORRECTED_MAP}
    data = matrix @ make_piecewise_constant(80) + rng.laplace(0, 0.02, 80)
    moderate, extreme = (workspace.solve(spec | {"data": data + size * np.eye(80)[30]}) for size in (20, 1e7))
    assert_close(extreme["f_MAP"], moderate["f_MAP"], 1e-3)


def test_undetermined_mean_level_fails_a_check(workspace, rng):
    spec = {"data": rng.normal(size=29), "forward": make_formula_model("diff(f)"), "unknowns": {"f": {"shape": 30}}}
    spec |= {"noise": make_gaussian(std=1), "prior": make_total_variation(1)}
    assert "unique" in workspace.solve(spec | {"estimator": UNCORRECTED_MAP}, exit_code=3).failed_checks
    assert "proper" in workspace.solve(spec | {"estimator": {"type": "CM", "ess": 100}}, exit_code=3).failed_checks


def test_mean_level_that_two_unknowns_have_in_common_fails_a_check(workspace, rng):
    spec = {"unknowns": {"f": {"shape": 30}, "b": {}}, "data": rng.normal(size=30), "noise": make_gaussian(std=1)}
    spec |= {"forward": make_formula_model("f + 3 * b"), "prior": {"f": make_total_variation(1), "b": "flat"}}
    assert "all of f, b" in workspace.solve(spec | {"estimator": UNCORRECTED_MAP}, exit_code=3).stderr


def test_splitting_that_max_time_stops_fails_a_check(workspace, rng, monkeypatch):
    monkeypatch.setattr("bayescli.core.deadline.MIN_GRACE_SECONDS", 600)
    spec = {"data": rng.normal(size=(60, 60)), "forward": {"type": "convolution", "psf": SYMMETRIC_PSF}}
    spec |= {"noise": make_gaussian(std=0.1), "prior": make_total_variation(0.1)}
    result = workspace.solve(spec | {"estimator": {"type": "MAP", "max_time": 1e-9}}, exit_code=3)
    assert result.failed_checks == {"converged", "max_time"}


@pytest.mark.parametrize(("shape", "kernel_type"), [((9, 14), "exponential"), ((60,), "squared_exponential")])
def test_periodic_embedding_gives_the_mode_of_a_bounded_kernel_field(workspace, rng, monkeypatch, shape, kernel_type):
    monkeypatch.setattr("bayescli.inference.applicability.MAX_FACTORISED_KERNEL_SIZE", 0)
    data = rng.normal(size=shape)
    spec = {"unknowns": {"f": {"shape": list(shape), "lower": 0}}, "data": data, "forward": "identity"}
    spec["noise"] = make_gaussian(std=0.5)
    spec["prior"] = make_gaussian(mean=0.3, std=2, kernel={"type": kernel_type, "length": 1.2})
    result = workspace.solve(spec | {"derived": {"total": "sum(f)"}, "estimator": UNCORRECTED_MAP})
    whitening = np.linalg.inv(linalg.sqrtm(4 * build_kernel_matrix(build_grid_points(shape), kernel_type, 1.2)).real)
    stacked_matrix = np.vstack([np.eye(data.size) / 0.5, whitening])
    expected, _ = optimize.nnls(stacked_matrix, np.append(data / 0.5, 0.3 * whitening.sum(axis=1)))
    assert result.diagnostics["method"] == "splitting"
    np.testing.assert_allclose(result["f_MAP"], expected.reshape(shape), atol=0.01)
    assert result["total_MAP"] == pytest.approx(result["f_MAP"].sum())
    assert_close(result["MAP_prediction"], result["f_MAP"])
