"""The detection of separate modes in draws."""

import numpy as np
import pytest
from scipy import stats

from bayescli.inference.summaries.multimodality import check_unlisted_modes, report_separate_modes
from bayescli.result import Estimate


def summarise_draws(draws):
    estimate = Estimate({})
    size = draws.shape[2]
    report_separate_modes(estimate, draws, np.zeros(size), np.arange(size), "x[{}]".format)
    return estimate


@pytest.mark.parametrize("draw_count", [30, 300, 3000])
@pytest.mark.parametrize("distribution", [stats.lognorm(2), stats.gamma(0.3), stats.cauchy(), stats.uniform()])
def test_unimodal_draws_with_repeats_have_no_note(rng, distribution, draw_count):
    draws = distribution.rvs((4, draw_count, 20), random_state=rng)
    assert not summarise_draws(np.repeat(draws, rng.geometric(0.3, draw_count), axis=1)).notes


def test_modes_have_their_masses_and_means(rng):
    centres = np.array([[0.0, 0, 0], [10, 0, 0], [25, 10, 0]])
    draws = centres[rng.choice(3, (4, 2000), p=[0.6, 0.3, 0.1])] + rng.normal(size=(4, 2000, 3))
    estimate = summarise_draws(draws)
    modes = estimate.diagnostics["mode_summary"]["modes"]
    assert [mode["mass"] for mode in modes] == pytest.approx([0.6, 0.3, 0.1], abs=0.02)
    np.testing.assert_allclose([list(mode["mean"].values()) for mode in modes], centres[:, :2], atol=0.15)
    assert estimate.checks[0].passed


def test_chains_in_separate_modes_fail(rng):
    (check,) = summarise_draws(rng.normal(size=(4, 500, 1)) + 20 * (np.arange(4) % 2)[:, None, None]).checks
    assert (check.passed, check.code) == (False, "modes_not_crossed")


@pytest.mark.parametrize(("round_trip_count", "passed"), [(None, False), (3, False), (1000, True)])
def test_unlisted_modes_need_round_trips(round_trip_count, passed):
    assert check_unlisted_modes(round_trip_count).passed == passed
