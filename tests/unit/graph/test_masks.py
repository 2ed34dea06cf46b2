"""Boolean masks, integer indices and special values in formulas."""

import re

import numpy as np
import pytest

from bayescli.core.errors import SpecError
from bayescli.graph import make_constant, make_variable, parse_formula

VALUES = np.array([10.0, 20, 30, 40, 50])
MASK = VALUES > 25
SCOPE = {
    "f": make_constant(VALUES),
    "mask": make_constant(MASK),
    "flags": make_constant(MASK.astype(int)),
    "a": make_variable(()),
}


def test_sum_of_comparisons_counts_the_true_ones():
    np.testing.assert_array_equal(parse_formula("(f > 15) + (f > 25) + mask", SCOPE).value, [0, 1, 3, 3, 3])


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("f[flags]", "flags != 0"),
        ("outer(f[:2], f)[..., 255 * flags]", "take("),
        ("mask + flip(mask)", "1 * a + b"),
        ("f[(f > 15) + (f > 25) + (f > 35)]", "with | for a mask"),
        ("mask @ mask", "to count"),
        ("diff(~mask)", "1 * a"),
        ("f[f > a]", "where("),
        ("f[flags:]", "single integers"),
        ("sum(f, axis=0, axis=0)", "repeated"),
        ("hypot(1j, a)", "real values"),
    ],
)
def test_ambiguous_formula_is_rejected_with_a_hint(text, hint):
    with pytest.raises(SpecError, match=re.escape(hint)):
        parse_formula(text, SCOPE)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f[flags != 0]", [30, 40, 50]),
        ("take(f, flags)", [10, 10, 20, 20, 20]),
        ("f[:2][flags]", [10, 10, 20, 20, 20]),
        ("1 * mask + (f > 35)", [0, 0, 1, 2, 2]),
        ("f[(f < 15) + (f > 45)]", [10, 50]),
        ("where(log(f - 25) > 2, 1, 2)", [2, 2, 2, 1, 1]),
        ("diag([inf, 1])", [[np.inf, 0], [0, 1]]),
        ("hypot(3e200, 4e200)", 5e200),
    ],
)
def test_constant_formula_has_the_expected_value(text, expected):
    np.testing.assert_allclose(parse_formula(text, SCOPE).value, expected)


def test_missing_value_propagates_through_a_comparison():
    scope = {"y": make_constant([1, np.nan, -1])}
    np.testing.assert_equal(parse_formula("where(y > 0, y, 0)", scope).value, [1, np.nan, 0])
