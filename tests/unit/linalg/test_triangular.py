"""Dense Cholesky solves, with NumPy for small matrices and with LAPACK for large ones."""

import numpy as np
import pytest
from support import make_covariance

from bayescli.linalg.triangular import build_cholesky_solver


@pytest.mark.parametrize("size", [20, 200])
def test_solver_requires_a_positive_definite_matrix(rng, size):
    matrix = make_covariance(rng, size)
    vector = rng.normal(size=size)
    np.testing.assert_allclose(build_cholesky_solver(matrix)(vector), np.linalg.solve(matrix, vector), rtol=1e-8)
    matrix[-1, -1] = -1
    with pytest.raises(np.linalg.LinAlgError):
        build_cholesky_solver(matrix)
