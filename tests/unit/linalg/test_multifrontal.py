"""Sparse Cholesky factorisations and their ordering."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import assert_close

from bayescli.covariance.differences import DifferenceCovariance
from bayescli.linalg.banded import BandedCholesky
from bayescli.linalg.dissection import NestedDissection
from bayescli.linalg.multifrontal import MultifrontalCholesky


@given(
    size=st.integers(1, 150),
    bandwidth=st.integers(1, 40),
    factor_class=st.sampled_from([MultifrontalCholesky, BandedCholesky]),
    seed=st.integers(0, 999),
)
def test_sparse_cholesky_matches_dense_inverse(size, bandwidth, factor_class, seed):
    rng = np.random.default_rng(seed)
    entries = rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.15)
    lower = np.triu(np.tril(entries), -bandwidth)
    matrix = lower @ lower.T + np.diag(rng.uniform(0.01, 1, size))
    factor = factor_class(sparse.csr_array(matrix))
    inverse = np.linalg.inv(matrix)
    assert_close(factor.solve(np.eye(size)), inverse)
    assert_close(factor.variances, inverse.diagonal())
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_graph_dissection_of_a_grid_is_nearly_as_cheap_as_geometric_dissection():
    shape = (63, 105)
    pattern = DifferenceCovariance(shape, [np.ones(1)] * 2, 2, "free").build_sparse_precision().tocsr()
    coordinates = np.indices(shape).reshape(2, -1).T.astype(float)
    assert NestedDissection(pattern).cost_ns < 1.5 * NestedDissection(pattern, coordinates).cost_ns
