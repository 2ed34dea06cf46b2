"""Graph transformations preserve the values that they must."""

import numpy as np
from hypothesis import given
from support.formulas import SCOPE, SMOOTH_FORMULAS, X

from bayescli.graph import Program, parse_formula
from bayescli.graph.linear import flatten
from bayescli.graph.transforms import restrict_to_indices


@given(SMOOTH_FORMULAS)
def test_restriction_equals_indexing_the_full_result(text):
    node = parse_formula(f"{text} + f", SCOPE)
    indices = np.array([5, 0, 3])
    points = np.linspace(0.1, 0.9, 14).reshape(2, 7)
    full, restricted = Program([X], [flatten(node), restrict_to_indices(node, indices)])(points)
    np.testing.assert_allclose(restricted, full[:, indices], rtol=1e-13)
