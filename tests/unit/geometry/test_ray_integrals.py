"""Exact ray integrals against numerical quadrature."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support.forward_models import GENERATORS, assert_adjoint_identity

from bayescli.geometry.ray_integrals import RayIntegralOperator


@given(st.sampled_from([(5, 7), (4, 3, 6)]), GENERATORS)
def test_integrals_match_dense_sampling(shape, rng):
    starts, ends = rng.uniform(-2, 8, (2, 6, len(shape)))
    lengths = np.linalg.norm(ends - starts, axis=1)
    operator = RayIntegralOperator(shape, starts, ends, lengths)
    field = rng.random(shape)
    points = starts + np.linspace(0, 1, 20_001)[:, None, None] * (ends - starts)
    samples = ndimage.map_coordinates(np.pad(field, 1), np.floor(points).T + 1, order=0, mode="nearest")
    np.testing.assert_allclose(operator.matvec(field.ravel()), samples.mean(axis=1) * lengths, atol=5e-3)
    assert_adjoint_identity(operator, rng)
