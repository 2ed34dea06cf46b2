"""`ConvolutionOperator` against SciPy's convolution and against its own adjoint."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, signal
from support import assert_close
from support.forward_models import GENERATORS, SMALL_SHAPES, assert_adjoint_identity

from bayescli.forward.convolution import ConvolutionOperator

BOUNDARIES = ["reflect", "zero", "periodic", "valid"]
NDIMAGE_MODES = {"reflect": "reflect", "zero": "constant", "periodic": "wrap"}


def convolve_with_scipy(image, psf, boundary):
    """Return the flattened convolution of `image` with `psf`."""
    if boundary == "valid":
        return signal.convolve(image, psf, "valid").ravel()
    return ndimage.convolve(image, psf, mode=NDIMAGE_MODES[boundary]).ravel()


@given(SMALL_SHAPES, st.sampled_from(BOUNDARIES), GENERATORS)
def test_products_and_sparse_matrix_match_scipy(shape, boundary, rng):
    psf = rng.normal(size=[rng.integers(1, length + 1) for length in shape])
    operator = ConvolutionOperator(shape, psf, boundary)
    identity = np.eye(operator.shape[1])
    expected = np.column_stack([convolve_with_scipy(row.reshape(shape), psf, boundary) for row in identity])
    assert_close(operator.matvec(identity).T, expected)
    assert_close(operator.to_sparse().toarray(), expected)
    assert_adjoint_identity(operator, rng)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("shape", [(150, 331), (9, 1009), (211,)])
def test_separable_psf_on_long_axes_matches_scipy(rng, shape, boundary):
    psf = rng.random(9) if len(shape) == 1 else np.outer(rng.random(4), rng.random(9))
    image = rng.normal(size=shape)
    operator = ConvolutionOperator(shape, psf, boundary)
    assert_close(operator.matvec(image.ravel()), convolve_with_scipy(image, psf, boundary))
    assert_adjoint_identity(operator, rng)
