"""The penalties of primal-dual splitting that are not potentials."""

import numpy as np
import pytest

from bayescli.solvers.optimize.penalties import BoxIndicator, QuadraticPenalty


@pytest.mark.parametrize("penalty", [QuadraticPenalty(np.arange(1.0, 7)), BoxIndicator(-np.ones(6), np.arange(6.0))])
def test_conjugate_prox_attains_the_fenchel_young_equality(rng, penalty):
    for step, point in zip(rng.lognormal(size=20), 2 * rng.normal(size=(20, 6)), strict=True):
        dual = penalty.apply_conjugate_prox(point.copy(), step)
        primal = (point - dual) / step
        assert penalty.evaluate(primal) + penalty.evaluate_conjugate(dual) == pytest.approx(dual @ primal, abs=1e-9)
