"""The assembly of the conditional precision matrix."""

import numpy as np
from scipy import sparse

from bayescli.solvers.mcmc.conditional_gaussian import WeightedDiagonals


def test_weighted_diagonals_of_dense_and_sparse_rows_match_the_gram_matrix(rng):
    matrix = np.vstack([rng.normal(size=(7, 40)), np.diff(np.eye(40), axis=0)])
    weights = rng.random((3, 46))
    offsets = np.array([0, 1, 5, 39])
    diagonals = WeightedDiagonals(sparse.csr_array(matrix), offsets)(weights)
    for actual, gram in zip(diagonals, np.einsum("ri,cr,rj->cij", matrix, weights, matrix), strict=True):
        expected = [np.pad(gram.diagonal(-offset), (0, offset)) for offset in offsets]
        np.testing.assert_allclose(actual, expected, atol=1e-12)
