"""Poisson noise: its uncertainty, its boundary at a mean of 0, and the specs that it rejects."""

import numpy as np
import pytest
from scipy import stats
from support import assert_close, make_formula_model, make_matrix_model
from support.edge_problems import make_total_variation


@pytest.mark.parametrize(("method", "covariance_tolerance"), [("gauss_newton", 1e-4), ("gauss_newton_cg", 0.2)])
def test_uncertainty_matches_a_log_linear_model(workspace, rng, method, covariance_tolerance):
    design = np.column_stack([np.ones(40), rng.normal(size=(40, 2))])
    counts = rng.poisson(np.exp(design @ [0.5, 0.8, -0.4])).astype(float)
    spec = {"inputs": {"X": design}, "unknowns": {"b": {"shape": 3}}, "forward": make_formula_model("exp(X @ b)")}
    spec |= {"data": counts, "noise": "poisson", "predict": {}}
    result = workspace.solve(spec | {"estimator": {"type": "ML", "method": method}})
    means = np.exp(design @ result["b_ML"])
    assert abs(design.T @ (counts - means)).max() < 0.01
    covariance = np.linalg.inv(design.T * means @ design)
    assert_close(result["ML_covariance"], covariance, covariance_tolerance)
    # A new count is a mixture of Poisson counts over the Gaussian uncertainty of its log mean.
    log_stds = np.sqrt(np.vecdot(design @ covariance, design))
    mixture_means = means * np.exp(np.outer(stats.norm.ppf((np.arange(50) + 0.5) / 50), log_stds))
    probabilities = stats.poisson.cdf(np.arange(100)[:, None, None], mixture_means).mean(axis=1)
    assert np.all(abs(result["predict_data_ML_upper"] - np.sum(probabilities < 0.975, axis=0)) <= 2)


@pytest.mark.parametrize("counts", [np.zeros(20), np.arange(20.0) % 4])
def test_mean_converges_to_zero_where_the_count_is_zero(workspace, counts):
    result = workspace.solve({"data": counts, "forward": "identity", "noise": "poisson", "estimator": "ML"})
    np.testing.assert_allclose(result["f_ML"], counts, atol=1e-3)


def test_fractional_counts_give_a_note(workspace):
    result = workspace.solve({"data": [1.5, 2, 3], "forward": "identity", "noise": "poisson", "estimator": "ML"})
    assert "suspicious_data" in result.note_codes


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"data": [3, -1, 2]}, "-1 at index [1], but a count cannot be negative"),
        ({"forward": make_matrix_model([[1, 1], [0, 0], [1, 2]])}, "count at index [1] cannot be positive"),
        ({"forward": make_matrix_model([[1, 1], [1, 0], [-1, -2]])}, "count at index [2] cannot be positive"),
        ({"noise": {"type": "poisson", "background": -1}}, "Give a mean count of at least 0"),
        ({"unknowns": {"f": {"shape": 2}, "c": {}}}, "applies to one unknown with several elements"),
        (
            {
                "unknowns": {"f": {"shape": 2, "lower": 0, "upper": 9}, "s": {}},
                "prior": {"f": make_total_variation("s"), "s": "flat"},
            },
            "cannot depend on an unknown",
        ),
    ],
)
def test_invalid_counts_and_priors_are_rejected_with_their_cause(workspace, changes, expected):
    spec = {
        "unknowns": {"f": {"shape": 2, "lower": 0}},
        "data": [3, 1, 2],
        "forward": make_matrix_model([[1, 1], [1, 0], [1, 2]]),
        "noise": "poisson",
        "prior": make_total_variation(1),
        "estimator": "MAP",
    }
    assert expected in workspace.get_spec_error(spec | changes)
