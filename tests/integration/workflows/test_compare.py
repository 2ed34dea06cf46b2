"""`bayes compare` gives Bayes factors only between comparable results."""

import json

import numpy as np
import pytest
from scipy import stats
from support import make_gaussian
from support.workflow_specs import DENOISING_SPEC


def test_bayes_factor_requires_the_same_data_and_an_untuned_marginal_likelihood(workspace):
    wide_prior = {"prior": make_gaussian(std=3), "data": np.array([2.0, 1])}
    changes_by_reason = {
        "not those": {"data": [2, 1.5]},
        "maximised": {"prior": make_gaussian(std="auto")},
        "no marginal likelihood": {"estimator": "ML"},
    }
    all_changes = [{}, wide_prior, *changes_by_reason.values()]
    directories = [workspace.solve(DENOISING_SPEC | changes).directory for changes in all_changes]
    rows = json.loads(workspace.run_command("compare", *directories, "--json").stdout)["results"]
    baseline_row, wide_row, *incomparable_rows = rows
    log_evidences = [stats.norm.logpdf([2, 1], 0, np.hypot(std, 0.5)).sum() for std in (1, 3)]
    expected_log_factor = log_evidences[1] - log_evidences[0]
    assert baseline_row["log_bayes_factor"] == pytest.approx(0)
    assert wide_row["log_bayes_factor"] == pytest.approx(expected_log_factor)
    assert wide_row["quantities"]["f_CM"]["rms_from_first"] == pytest.approx((9 / 9.25 - 0.8) * 2.5**0.5)
    for row, reason in zip(incomparable_rows, changes_by_reason, strict=True):
        assert row["log_bayes_factor"] is None
        assert reason in row["no_factor_because"]
    assert f"{np.exp(expected_log_factor):.3g}" in workspace.run_command("compare", *directories).stdout
