"""The discrete gradient of total variation."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close
from support.oracles import build_dense_matrix

from bayescli.linalg.bases import CosineBasis
from bayescli.linalg.gradient_operator import GradientOperator


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3).filter(lambda shape: max(shape) > 1))
def test_every_representation_matches_forward_differences(shape):
    steps = 1.0 + np.arange(len(shape))
    gradient = GradientOperator(tuple(shape), steps[:, None]).scale_by(3)
    identity = np.eye(np.prod(shape))

    def build_component(axis):
        return build_dense_matrix(lambda array: np.diff(array, axis=axis, append=array.take([-1], axis)), shape)

    expected = np.vstack([build_component(axis) * 3 / steps[axis] for axis in np.flatnonzero(np.array(shape) > 1)])
    assert_close(gradient.matvec(identity).T, expected)
    assert_close(gradient.rmatvec(np.eye(len(expected))), expected)
    assert_close(gradient.to_sparse().toarray(), expected)
    basis = CosineBasis(tuple(shape))
    assert_close(basis.synthesise(gradient.get_spectrum(basis) * basis.analyse(identity)), expected.T @ expected)
