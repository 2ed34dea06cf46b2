"""The fast transforms of the spectral bases, against dense algebra and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft
from support import assert_close
from support.forward_models import GENERATORS, SMALL_SHAPES

from bayescli.linalg.bases import CosineBasis, FourierBasis, SineBasis


@given(SMALL_SHAPES, st.sampled_from([CosineBasis, SineBasis, FourierBasis]), GENERATORS)
def test_basis_is_orthonormal_and_gives_pointwise_variances(shape, basis_class, rng):
    basis = basis_class(shape)
    spectrum = rng.random(shape)
    if basis_class is FourierBasis:
        # A spectrum on a periodic grid is even.
        spectrum = spectrum + np.roll(np.flip(spectrum), 1, range(len(shape)))
    vectors = basis.synthesise(np.eye(basis.size))
    assert_close(vectors @ vectors.T, np.eye(basis.size))
    assert_close(basis.compute_variances(spectrum.ravel()), spectrum.ravel() @ vectors**2)


@pytest.mark.parametrize("shape", [(127, 211), (3, 128), (221, 5), (4, 67, 6)])
def test_cosine_transform_of_short_and_prime_axes_matches_scipy(rng, shape):
    fields = rng.normal(size=(2, *shape))
    expected = fft.dctn(fields, axes=range(1, fields.ndim), norm="ortho").reshape(2, -1)
    assert_close(CosineBasis(shape).analyse(fields.reshape(2, -1)), expected)
    assert_close(CosineBasis(shape).synthesise(expected), fields.reshape(2, -1))
