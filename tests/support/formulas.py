"""The names that the unit tests of formulas use: constant inputs, and unknowns that are parts of the vector `X`."""

import numpy as np
from hypothesis import strategies as st

from bayescli.graph import make_constant, make_variable
from bayescli.graph.linear import index, reshape

INPUTS = {
    "A": np.random.default_rng(5).normal(size=(4, 2)),
    "t": np.array([0.1, 0.5, 0.9]),
    "rows": np.array([1, 0, 1]),
}
X = make_variable((7,))
SCOPE = {
    **{name: make_constant(value) for name, value in INPUTS.items()},
    "f": reshape(index(X, (slice(6),)), (2, 3)),
    "a": index(X, (6,)),
}
# A Hypothesis strategy for infinitely differentiable formulas over `SCOPE`.
SMOOTH_FORMULAS = st.recursive(
    st.sampled_from(["f", "a", "t", "f[1]", "f[:, :1]", "1.5"]),
    lambda operand: st.one_of(
        st.builds("({} {} {})".format, operand, st.sampled_from("+-*"), operand),
        st.builds("{}({})".format, st.sampled_from(["sin", "tanh", "mean", "arctan"]), operand),
        st.builds("({} / (2 + cos({})))".format, operand, operand),
    ),
    max_leaves=8,
)
