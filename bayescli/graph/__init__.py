"""Expression graphs of array operations, with a formula parser, a batch interpreter and automatic differentiation."""

from bayescli.graph.derivatives import build_gradient, build_jvp, build_vjp, compute_max_degree
from bayescli.graph.node import (
    Node,
    find_variables,
    make_constant,
    make_variable,
    rewrite_graph,
    sort_topologically,
    substitute,
)
from bayescli.graph.parse import parse_formula
from bayescli.graph.program import Program

__all__ = [
    "Node",
    "Program",
    "build_gradient",
    "build_jvp",
    "build_vjp",
    "compute_max_degree",
    "find_variables",
    "make_constant",
    "make_variable",
    "parse_formula",
    "rewrite_graph",
    "sort_topologically",
    "substitute",
]
