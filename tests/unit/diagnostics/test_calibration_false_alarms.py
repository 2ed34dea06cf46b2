"""The calibration test keeps its false-alarm rate for correlated elements."""

import numpy as np
import pytest
from scipy import stats

from bayescli.diagnostics.calibration import CalibrationScore, summarise_calibration


@pytest.mark.parametrize("correlation", [0, 0.7, 1])
def test_false_alarms_are_rare_at_any_correlation(rng, correlation):
    # The axes are the experiments, their simulations and the elements of the unknown.
    common_errors = rng.normal(size=(200, 20, 1))
    errors = correlation**0.5 * common_errors + (1 - correlation) ** 0.5 * rng.normal(size=(200, 20, 20))
    p_values = []
    for covered_masks, ranks in zip(abs(errors) < 1.959964, stats.norm.cdf(errors), strict=True):
        scores = [CalibrationScore.from_simulation(*pair, rng) for pair in zip(covered_masks, ranks, strict=True)]
        p_values.append(summarise_calibration(scores, 0.95)["p"])
    assert np.mean(np.less(p_values, 0.05)) < 0.075
