"""`auto` scales of nonsmooth and heavy-tailed terms, which Stein's unbiased risk estimate selects."""

import numpy as np
import pytest
from scipy import stats
from support import POINT_MAP, make_formula_model, make_gaussian, make_matrix_model
from support.edge_problems import SYMMETRIC_PSF, make_deconvolution, make_piecewise_constant, make_total_variation
from support.oracles import convolve

STUDENT_NOISE = {"type": "student_t", "dof": 4, "scale": "auto"}
ROWS, COLUMNS = np.indices((48, 48)) / 48
IMAGES = {
    "piecewise_constant": make_piecewise_constant(48, 48),
    "smooth": np.sin(5 * ROWS) * np.cos(4 * COLUMNS),
    "textured": make_piecewise_constant(48, 48) + 0.2 * np.sin(40 * ROWS * COLUMNS),
}


@pytest.fixture
def three_perturbations(monkeypatch):
    """Average the degrees of freedom of a small problem over 3 solves instead of 8."""
    monkeypatch.setattr("bayescli.inference.stages.sure.MAX_PERTURBATION_COUNT", 3)


@pytest.mark.parametrize("truth", IMAGES.values(), ids=IMAGES.keys())
def test_auto_is_within_one_decibel_of_the_best_scale(workspace, rng, truth):
    spec = {
        "data": convolve(truth, SYMMETRIC_PSF, "reflect") + 0.05 * rng.normal(size=truth.shape),
        "estimator": POINT_MAP,
    }
    spec["forward"] = {"type": "convolution", "psf": SYMMETRIC_PSF}

    def solve(prior_scale, noise_std=0.05):
        return workspace.solve(
            spec | {"prior": make_total_variation(prior_scale), "noise": make_gaussian(std=noise_std)}
        )

    def compute_error_db(result):
        return 20 * np.log10(np.linalg.norm(result["f_MAP"] - truth))

    min_error_db = min(compute_error_db(solve(scale)) for scale in np.geomspace(0.03, 0.5, 8).tolist())
    assert compute_error_db(solve("auto")) < min_error_db + 1
    result = solve("auto", "auto")
    assert compute_error_db(result) < min_error_db + 1
    assert result.summary["tuned"]["noise.std"] == pytest.approx(0.05, rel=0.1)
    assert "predicting new data" in result.diagnostics["tuned_by"]


@pytest.mark.parametrize(
    ("noise", "distribution"),
    [({"type": "laplace"}, stats.laplace(0, 0.3)), ({"type": "student_t", "dof": 4}, stats.t(4, 0, 0.3))],
    ids=["laplace", "student_t"],
)
def test_heavy_tailed_noise_is_simulated_and_its_scale_is_recovered(workspace, noise, distribution):
    times = np.linspace(0, 1, 3000)
    spec = {"inputs": {"t": times}, "unknowns": ["a", "b"], "forward": make_formula_model("a + b * t")}
    spec["estimator"] = {"type": "ML", "spread": False}
    simulation = {"data": "simulated", "truth": {"a": 1, "b": 2}, "noise": noise | {"scale": 0.3}}
    data = workspace.solve(spec | simulation)["data"]
    assert stats.kstest(data - 1 - 2 * times, distribution.cdf).pvalue > 1e-3
    result = workspace.solve(spec | {"data": data, "noise": noise | {"scale": "auto"}})
    assert result.summary["tuned"]["noise.scale"] == pytest.approx(0.3, rel=0.06)


@pytest.mark.usefixtures("three_perturbations")
@pytest.mark.parametrize(
    "noise",
    [{"type": "poisson"}, {"type": "laplace", "scale": "auto"}, STUDENT_NOISE | {"dof": 3}],
    ids=lambda noise: noise["type"],
)
def test_auto_is_independent_of_units_and_offsets(workspace, rng, noise):
    matrix, spec = make_deconvolution(noise)
    spec["prior"] = make_total_variation("auto")
    spec["estimator"] = POINT_MAP
    truth = 40 * make_piecewise_constant(80) + 5
    is_poisson = noise["type"] == "poisson"
    data = rng.poisson(matrix @ truth).astype(float) if is_poisson else matrix @ truth + 2 * rng.standard_t(3, 80)
    for unit, offset in ((1, 0), (1e-7, 0), (1e5, 0 if is_poisson else 1e6)):
        result = workspace.solve(spec | {"forward": make_matrix_model(matrix / unit), "data": data + offset})
        assert np.sqrt(np.mean((result["f_MAP"] / unit - offset - truth) ** 2)) < 3.5


@pytest.mark.usefixtures("three_perturbations")
@pytest.mark.parametrize("noise_std", [0.002, 0.02])
def test_noise_is_estimated_under_a_prior_that_is_wide_enough_to_fit_it(workspace, rng, noise_std):
    spec = {"data": make_piecewise_constant(120) + noise_std * rng.normal(size=120), "forward": "identity"}
    spec |= {"noise": make_gaussian(std="auto"), "prior": make_total_variation(0.3), "estimator": POINT_MAP}
    assert workspace.solve(spec).summary["tuned"] == pytest.approx({"noise.std": noise_std}, rel=0.25)


@pytest.mark.usefixtures("three_perturbations")
@pytest.mark.parametrize(
    ("prior", "truth"),
    [
        (make_total_variation("auto"), np.repeat([0, 5, 0, 2], 30)),
        ({"type": "smoothness", "order": 2, "std": "auto"}, 3 * np.sin(np.arange(120) / 12)),
    ],
)
def test_auto_scales_do_not_fit_gross_outliers(workspace, rng, prior, truth):
    data = rng.normal(truth, 0.1) + np.where(rng.random(120) < 0.1, rng.uniform(-100, 100, 120), 0)
    spec = {"data": data, "forward": "identity", "noise": STUDENT_NOISE, "prior": prior, "estimator": POINT_MAP}
    errors = abs(workspace.solve(spec)["f_MAP"] - truth)
    assert np.median(errors) < 0.05
    assert np.count_nonzero(errors > 0.3) <= 1


def test_auto_noise_scale_converges_with_many_outliers(workspace, rng):
    matrix = rng.normal(size=(100, 25))
    truth = 30 * rng.normal(size=25)
    data = np.where(np.arange(100) < 10, 9999, rng.normal(matrix @ truth, 0.1))
    spec = {"data": data, "forward": make_matrix_model(matrix), "noise": STUDENT_NOISE | {"dof": 3}}
    result = workspace.solve(spec | {"estimator": {"type": "ML", "spread": False}})
    # Each outlier uses 4 of the 75 residual degrees of freedom, which increases the scale.
    assert 0.1 < result.summary["tuned"]["noise.scale"] < 0.2
    np.testing.assert_allclose(result["f_ML"], truth, atol=0.06)
