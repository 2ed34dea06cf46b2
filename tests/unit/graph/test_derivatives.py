"""Polynomial degrees, and derivatives at points where intermediate derivatives are infinite or undefined."""

import numpy as np
import pytest
from support.formulas import SCOPE, X

from bayescli.graph import (
    Program,
    build_gradient,
    build_jvp,
    compute_max_degree,
    make_constant,
    make_variable,
    parse_formula,
)
from bayescli.graph.singularities import stop_singular_gradients

SCALAR = make_variable(())


def differentiate_in_both_modes(node):
    return [build_gradient(node, SCALAR), build_jvp(node, SCALAR, make_constant(1))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t * 3", 0),
        ("A @ f / 2 + t - a", 1),
        ("where(t > 0.3, cumsum(f[0]), a)", 1),
        ("real(fft2(f))", 1),
        ("a * f", 2),
        ("sum(diff(f)**2)", 2),
        ("t / a", np.inf),
        ("abs(f)", np.inf),
        ("where(f > 0, f, 0)", np.inf),
    ],
)
def test_polynomial_degree(text, expected):
    assert compute_max_degree([parse_formula(text, SCOPE)], [X]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("where(a > 0, sqrt(a), 2 * a)", 2),
        ("sum(sqrt(a * [0, -4]))", -1),
        ("sum([0, 1]**-a * a)", 1),
        ("1 / (1 + exp(-900 * a))", 0),
    ],
)
def test_singular_term_with_zero_weight_does_not_affect_the_derivative(text, expected):
    derivatives = differentiate_in_both_modes(parse_formula(text, {"a": SCALAR}))
    with np.errstate(all="ignore"):
        assert Program([SCALAR], derivatives)(np.array(-1.0)) == [expected, expected]


@pytest.mark.parametrize(
    ("text", "point", "expected_first", "expected_second"),
    [
        ("abs(a)**2", 0, 0, 2),
        ("exp(-hypot(a, 2 * a)**2)", 0, 0, -10),
        ("abs(a * (1 + 1j))**2", 0, 0, 4),
        ("sum(sqrt([[0, 0], [1, 3]] @ [a, a]))", 1, 1, -0.5),
        ("sum(where([False, True], [[inf, 1], [1, 2]] @ [a, a**2], 0))", 1, 5, 4),
        ("sum((a * [0, 1])**(a / 2))", 1, 0.5, 0.75),
        ("sum(1 / (1 + (a / [0, 1])**1.5))", 1, -0.375, 0.375),
        ("sum(sqrt(a - a * [1, 0]))", 1, 0.5, -0.25),
        ("sum(([a, 2 * a] - a)**0.25)", 1, 0.25, -0.1875),
        ("sum(a**[0, 1, 2])", 0, 1, 2),
        ("tanh(a) + 1 / (1 + exp(a)) + expit(a) + logaddexp(0, a)", 800, 1, 0),
    ],
)
def test_derivatives_at_singular_points(text, point, expected_first, expected_second):
    (node,) = stop_singular_gradients([parse_formula(text, {"a": SCALAR})])
    first_derivatives = differentiate_in_both_modes(node)
    second_derivatives = [second for first in first_derivatives for second in differentiate_in_both_modes(first)]
    with np.errstate(all="ignore"):
        actual = Program([SCALAR], first_derivatives + second_derivatives)(np.array(float(point)))
    np.testing.assert_allclose(actual, [expected_first] * 2 + [expected_second] * 4, atol=1e-12)


def test_derivative_of_arcsinh_does_not_overflow():
    node = parse_formula("arcsinh(a)", {"a": SCALAR})
    (derivative,) = Program([SCALAR], [build_gradient(node, SCALAR)])(np.array(1e200))
    assert derivative * 1e200 == pytest.approx(1)
