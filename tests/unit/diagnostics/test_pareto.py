"""The Pareto k diagnostic."""

import numpy as np
import pytest
from scipy import stats

from bayescli.diagnostics.pareto import estimate_pareto_k


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.6, 1.5])
def test_shape_of_either_pareto_tail_is_recovered(rng, shape):
    draws = stats.genpareto(shape).rvs((1, 400_000), random_state=rng)
    estimate = estimate_pareto_k(np.sort(draws))
    assert estimate == pytest.approx(shape, abs=0.1)
    assert estimate_pareto_k(np.sort(-draws)) == estimate


def test_small_distant_mode_is_not_a_heavy_tail(rng):
    draws = rng.normal(size=(1, 10_000)) + np.where(rng.random((1, 10_000)) < 0.005, 40, 0)
    assert estimate_pareto_k(np.sort(draws)) < 0.5
