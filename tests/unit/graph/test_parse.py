"""Names, syntax errors and hints of the formula parser."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.formulas import SCOPE, X

from bayescli.core.errors import SpecError
from bayescli.graph import Program, make_constant, parse_formula


@given(st.text("fat A01.e+-*/@()[],:<>&~j", max_size=14))
def test_arbitrary_text_gives_a_graph_or_a_spec_error(text):
    try:
        node = parse_formula(text, SCOPE)
    except SpecError as error:
        message = error.message
    else:
        with np.errstate(all="ignore"):
            assert Program([X], [node])(np.ones((2, 7)))[0].shape == (2, *node.shape)
        return
    assert message.endswith((".", "?"))


def test_keyword_non_ascii_and_function_names_can_be_variables():
    scope = {"lambda": make_constant(2), "\u00b5": make_constant(3), "sum": make_constant(4)}
    assert parse_formula("lambda * \u00b5 + sum([sum, 1])", scope).value == 11


def test_long_sum_does_not_exceed_the_recursion_limit():
    assert parse_formula(" + ".join(["lambda"] * 1500), {"lambda": make_constant(2)}).value == 3000


def test_letters_with_the_same_unicode_normal_form_are_distinct_names():
    assert parse_formula("\u03c6 - \u03d5", {"\u03c6": make_constant(5), "\u03d5": make_constant(3)}).value == 2


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("f^2", "**"),
        ("f .* t", "dot"),
        ("np.exp(f)", "bare names"),
        ("A.T", "transpose"),
        ("ln(f)", "'log'"),
        ("exp(tt)", "'t'"),
        ("2 a", "cannot read"),
        ("f(0)", "not a function"),
        ("max(a, 0)", "maximum"),
        ("a if a else 1", "where"),
        ("f + A", "2 x 3 array and a 4 x 2"),
        ("f @ A", "cannot multiply"),
        ("f[2]", "out of bounds"),
        ("t[a]", "cannot depend on an unknown"),
        ("t[0.5]", "must be an integer"),
        ("a > 0 & t", "brackets"),
        ("__import__('os')", "no function"),
        ("[x for x in t]", "not allowed"),
        ("A' * f", "transpose"),
        ("'text'", "not allowed"),
        ("arange(1e12)", "limit"),
        ("outer(ones(1e5), ones(1e5))", "limit"),
        ("(" * 300 + "1" + ")" * 300, "cannot read"),
        ("-" * 5000 + "1", "nested"),
        ("1+" * 20000 + "1", "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_formula_raises_an_error_that_explains_it(text, expected_text):
    with pytest.raises(SpecError) as caught:
        parse_formula(text, SCOPE)
    assert expected_text in caught.value.message


@pytest.mark.parametrize("name", ["arccosh", "sinc", "exp2", "erfi", "rfft", "argmax", "nansum", "logit", "gammaln"])
def test_function_with_a_different_meaning_is_not_suggested(name):
    with pytest.raises(SpecError) as caught:
        parse_formula(f"{name}(a)", SCOPE)
    assert "Did you mean" not in caught.value.message
