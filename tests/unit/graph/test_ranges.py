"""Interval arithmetic and the bounds on tail weights."""

import numpy as np
import pytest

from bayescli.graph import Program, make_variable
from bayescli.graph.elementwise import absolute, cos, exp, expit, greater, log, maximum, sqrt, where
from bayescli.graph.linear import cumsum
from bayescli.graph.ranges import Range, RangeAnalysis, TailWeight

UNARY_FUNCTIONS = [exp, log, sqrt, cos, expit, absolute, lambda a: -a, lambda a: a**2, lambda a: cumsum(a, 0)]
BINARY_FUNCTIONS = [
    maximum,
    greater,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: absolute(a) ** b,
    lambda a, b: where(greater(a, 0.5), a, b),
]


def analyse_range(node, lower, upper, weight=TailWeight.UNKNOWN):
    return RangeAnalysis(lambda _: Range(np.array(lower, float), np.array(upper, float), weight)).analyse(node)


def test_random_graphs_stay_within_their_ranges(rng):
    x = make_variable((3,))
    finite_count = 0
    for _ in range(150):
        nodes = [x]
        for _ in range(4):
            arity = rng.integers(1, 3)
            function = rng.choice(UNARY_FUNCTIONS if arity == 1 else BINARY_FUNCTIONS)
            nodes.append(function(*(nodes[index] for index in rng.integers(len(nodes), size=arity))))
        lower, upper = np.sort(rng.normal(1, 1, (2, 3)), axis=0)
        bounds = analyse_range(nodes[-1], lower, upper)
        with np.errstate(all="ignore"):
            (values,) = Program([x], [nodes[-1]])(rng.uniform(lower, upper, (50, 3)))
        assert not (values < bounds.lower).any()
        assert not (values > bounds.upper).any()
        finite_count += bounds.is_finite.all()
    assert finite_count > 75


@pytest.mark.parametrize(
    ("build_node", "expected"),
    [
        (lambda x: 3 * x + cos(1 / x), TailWeight.GAUSSIAN),
        (lambda x: x / (1 + x**2), TailWeight.GAUSSIAN),
        (lambda x: exp(2 * x) * x**3, TailWeight.ALL_MOMENTS),
        (lambda x: expit(1 / x), TailWeight.BOUNDED),
        (lambda x: 1 / x, TailWeight.UNKNOWN),
        (lambda x: absolute(x) ** -0.5, TailWeight.UNKNOWN),
        (lambda x: exp(x**2), TailWeight.UNKNOWN),
        (lambda x: exp(exp(x)), TailWeight.UNKNOWN),
    ],
)
def test_tail_weight_of_a_function_of_a_gaussian(build_node, expected):
    assert analyse_range(build_node(make_variable(())), -np.inf, np.inf, TailWeight.GAUSSIAN).weight == expected
