"""The report shows draws from the prior, or gives the reason why it does not."""

import pytest
from support import make_gaussian
from support.reports import ML_SPEC, build_section, get_panels, get_text, solve_and_load

from bayescli.report import priors
from bayescli.report.draws import build_draws_section

BOUNDED_SMOOTHNESS = {"unknowns": {"f": {"shape": 300, "lower": 0}}, "prior": {"type": "smoothness", "std": 1}}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"prior": {"type": "total_variation", "scale": 1}, "estimator": "MAP"}, "slow at this size"),
        (BOUNDED_SMOOTHNESS, "slow at this size"),
        ({}, "the spec has no prior"),
    ],
)
def test_section_gives_the_reason_for_omitting_prior_draws(workspace, rng, changes, reason):
    results = solve_and_load(workspace, ML_SPEC | {"data": rng.normal(size=300)} | changes)
    assert reason in get_text(build_section(build_draws_section, results))


def test_prior_is_sampled_by_mcmc_within_the_timeout(workspace, monkeypatch):
    prior = [{"type": "uniform", "lower": -1, "upper": 7}, make_gaussian(std=1e3)]
    results = solve_and_load(workspace, ML_SPEC | {"prior": prior})
    monkeypatch.setattr(priors, "TIMEOUT_SECONDS", 600)
    counts, edges, _ = get_panels(build_section(build_draws_section, results), "draws")[0].patches[0].get_data()
    assert (counts.sum(), edges[0], edges[-1]) == pytest.approx((400, -1, 7), abs=0.2)
    monkeypatch.setattr(priors, "TIMEOUT_SECONDS", 0)
    assert "they took more than 0 seconds" in get_text(build_section(build_draws_section, results))
