"""Forward-mode and reverse-mode automatic differentiation, and polynomial degree analysis.

The derivative of a graph is a graph, so derivatives nest: a Hessian-vector product is `build_jvp` of `build_gradient`.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from bayescli.graph.linear import real
from bayescli.graph.node import Node, make_constant, sort_topologically


def build_jvp(output: Node, source: Node, tangent: Node) -> Node:
    """Return the Jacobian of `output` with respect to `source`, times `tangent`."""
    return build_jvps([output], {source: tangent})[0]


def build_jvps(outputs: Sequence[Node], source_tangents: Mapping[Node, Node]) -> list[Node]:
    """Return the tangent of each output when all sources in `source_tangents` are perturbed at once."""
    tangents = dict(source_tangents)
    for node in sort_topologically(*outputs):
        for position, argument in enumerate(node.args):
            if node.op and argument in tangents:
                _accumulate(tangents, node, node.op.jvp(node, position, tangents[argument]))
    return [_get_or_zeros(tangents, output) for output in outputs]


def build_vjp(output: Node, source: Node, cotangent: Node) -> Node:
    """Return the transposed Jacobian of `output` with respect to `source`, times `cotangent`."""
    nodes = sort_topologically(output)
    dependents = _select_dependents(nodes, [source])
    cotangents = {output: cotangent}
    for node in reversed(nodes):
        for position, argument in enumerate(node.args):
            if node.op and node in cotangents and argument in dependents:
                contribution = node.op.vjp(node, position, cotangents[node])
                if contribution is not None and argument.kind != "complex":
                    contribution = real(contribution)
                _accumulate(cotangents, argument, contribution)
    return _get_or_zeros(cotangents, source)


def build_gradient(scalar: Node, source: Node) -> Node:
    """Return the gradient of `scalar` with respect to `source`, shaped like `source`."""
    return build_vjp(scalar, source, make_constant(1.0))


def find_dependents(outputs: Sequence[Node], *sources: Node) -> set[Node]:
    """Return `sources` and each node in the graph of `outputs` that depends on one of them."""
    return _select_dependents(sort_topologically(*outputs), sources)


def _select_dependents(sorted_nodes: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    dependents = set(sources)
    for node in sorted_nodes:
        if not dependents.isdisjoint(node.args):
            dependents.add(node)
    return dependents


def compute_max_degree(outputs: Sequence[Node], sources: Collection[Node]) -> float:
    """Return an upper bound on the degree of `outputs` as polynomials in `sources`.

    0 means constant, 1 means affine, and inf means that some output is not a polynomial.
    """
    return max(compute_degrees(outputs, sources), default=0)


def compute_degrees(outputs: Sequence[Node], sources: Collection[Node]) -> list[float]:
    """Return an upper bound on the polynomial degree of each of `outputs` in `sources`, in one pass."""
    degrees: dict[Node, float] = {}
    for node in sort_topologically(*outputs):
        argument_degrees = [degrees[argument] for argument in node.args]
        if node.op and any(argument_degrees):
            degrees[node] = node.op.get_degree(argument_degrees)
        else:
            degrees[node] = float(node in sources)
    return [degrees[output] for output in outputs]


def _accumulate(totals: dict[Node, Node], node: Node, contribution: Node | None) -> None:
    """Add `contribution` to `totals[node]`, unless it is None or a constant zero."""
    if contribution is not None and (contribution.value is None or contribution.value.any()):
        totals[node] = totals[node] + contribution if node in totals else contribution


def _get_or_zeros(totals: Mapping[Node, Node], node: Node) -> Node:
    return totals[node] if node in totals else make_constant(np.broadcast_to(0.0, node.shape))
