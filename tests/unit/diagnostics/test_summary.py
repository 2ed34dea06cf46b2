"""The convergence diagnostics agree with ArviZ."""

import arviz
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from bayescli.diagnostics.summary import diagnose_chains


@given(
    chain_count=st.integers(2, 6),
    length=st.integers(40, 400),
    correlation=st.floats(-0.8, 0.99),
    offset=st.sampled_from([0, 0.3, 3]),
    transform=st.sampled_from([lambda values: values, np.exp, lambda values: np.round(8 * values) / 8]),
)
def test_diagnostics_match_arviz(chain_count, length, correlation, offset, transform):
    noise = np.random.default_rng(length).normal(size=(chain_count, length)) * np.sqrt(1 - correlation**2)
    chain_offsets = offset * np.arange(chain_count)[:, None] / chain_count
    draws = transform(signal.lfilter([1], [1, -correlation], noise) + chain_offsets)
    # With few bits, draws that are equally far from the median are also so in ArviZ's arithmetic.
    draws = np.round(draws * 2**26) / 2**26
    # A solve also runs under this error state, in which a constant tail indicator gives NaN silently.
    with np.errstate(all="ignore"):
        diagnostics = diagnose_chains(np.stack([draws, 3 - 2 * draws[::-1]], axis=-1))
    expected = {
        "rhat": arviz.rhat(draws),
        "ess_bulk": arviz.ess(draws, method="bulk"),
        "ess_tail": arviz.ess(draws, method="tail", prob=(0.05, 0.95)),
        "ess_mean": arviz.ess(draws, method="mean"),
        "ess_variance": arviz.ess(draws, method="sd"),
        "mcse": arviz.mcse(draws, method="mean"),
        "std_mcse": arviz.mcse(draws, method="sd"),
    }
    expected = {name: float(value) for name, value in expected.items()}
    # Between equal draws, ArviZ's quantile may round to below them, and so exclude them all.
    if np.unique(draws).size < draws.size:
        del expected["ess_tail"]
    assert {name: getattr(diagnostics, name)[0] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert diagnostics.ess_bulk[1] == pytest.approx(expected["ess_bulk"], rel=1e-5)
