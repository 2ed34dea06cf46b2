"""Graph transformations: filling missing data, restricting to some elements, and smoothing nonsmooth operations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import elementwise, linear
from bayescli.graph.derivatives import compute_max_degree
from bayescli.graph.node import Node, make_constant, make_variable, rewrite_graph, sort_topologically


def fill_missing(output: Node) -> Node:
    """Return `output` with each NaN in its constants replaced by 1, or `output` itself if there is none."""
    return fill_all_missing([output])[0]


def fill_all_missing(outputs: Sequence[Node]) -> list[Node]:
    """Apply `fill_missing` to all `outputs` in one pass, so that their common nodes stay common."""

    def fill_constant(node: Node) -> Node:
        if node.value is None or not np.isnan(node.value.max(initial=0)):
            return node
        return make_constant(np.where(np.isnan(node.value), 1.0, node.value))

    return rewrite_graph(outputs, fill_constant)


def find_missing_mask(output: Node) -> Array:
    """Return a Boolean mask of the elements of `output` that depend on a NaN in one of its constants."""
    return find_missing_masks([output])[0]


def find_missing_masks(outputs: Sequence[Node]) -> list[Array]:
    """Apply `find_missing_mask` to all `outputs` in one pass."""
    # The markers of a node are NaN for its missing elements, and finite for the others.
    markers: dict[Node, Array] = {}
    for node in sort_topologically(*outputs):
        argument_markers = [markers[argument] for argument in node.args]
        if node.op is None:
            markers[node] = np.zeros(node.shape) if node.value is None else np.where(np.isnan(node.value), np.nan, 0.0)
        elif node.op is elementwise.where and node.args[0].value is not None:
            markers[node] = node.op.evaluate(node.args[0].value, *argument_markers[1:])
        elif isinstance(node.op, elementwise.Elementwise):
            markers[node] = np.asarray(sum(argument_markers))
        else:
            markers[node] = np.asarray(node.op.evaluate(*argument_markers))
        if node.kind == "complex":
            markers[node] = markers[node] * (1 + 1j)
    return [np.isnan(markers[output]) for output in outputs]


@dataclass(eq=False)
class _ElementRequest:
    """The elements of `node`, by flat `indices`, that one consumer needs, and the requests that those need in turn."""

    node: Node
    indices: Array
    argument_requests: list[_ElementRequest] = field(default_factory=list)


def restrict_to_indices(output: Node, indices: Array) -> Node:
    """Return `ravel(output)[indices]`.

    The selection is moved towards the leaves through elementwise operations and gathers, so that these never compute
    the other elements.
    """
    requests = _propagate_requests(output, indices)
    ranks = {node: rank for rank, node in enumerate(sort_topologically(output))}
    restricted: dict[_ElementRequest, Node] = {}
    for request in sorted(requests, key=lambda request: ranks[request.node]):
        node = request.node
        args = [restricted[argument_request] for argument_request in request.argument_requests]
        if args:
            restricted[request] = node.op(*args) if isinstance(node.op, elementwise.Elementwise) else args[0]
        elif node.size == 1:
            restricted[request] = linear.reshape(node, ())
        else:
            restricted[request] = linear.take(linear.flatten(node), request.indices)
    return linear.broadcast(restricted[requests[0]], indices.shape)


def _propagate_requests(output: Node, indices: Array) -> list[_ElementRequest]:
    """Return the request for `output`, followed by the distinct requests that it implies, in breadth-first order."""
    requests = [_ElementRequest(output, indices)]
    known_requests: dict[tuple[Node, bytes], _ElementRequest] = {}
    for request in requests:
        node = request.node
        if not isinstance(node.op, elementwise.Elementwise | linear.Gather) or node.size <= 1:
            continue
        for argument in node.args:
            argument_indices = request.indices
            if argument.shape != node.shape or isinstance(node.op, linear.Gather):
                source_indices = np.arange(argument.size).reshape(argument.shape)
                if isinstance(node.op, linear.Gather):
                    source_indices = node.op.evaluate(source_indices)
                argument_indices = np.broadcast_to(source_indices, node.shape).ravel()[request.indices]
            key = (argument, argument_indices.tobytes())
            if key not in known_requests:
                known_requests[key] = _ElementRequest(argument, argument_indices)
                requests.append(known_requests[key])
            request.argument_requests.append(known_requests[key])
    return requests


def _has_positive_constant_term(node: Node) -> bool:
    if node.value is not None:
        return bool(np.all(node.value > 0))
    return node.op is elementwise.add and any(map(_has_positive_constant_term, node.args))


def smooth_nonsmooth_ops(outputs: Sequence[Node], source: Node) -> tuple[list[Node], list[Node]]:
    """Replace each |d| in `outputs` by sqrt(d**2 + w**2). Return the new graphs and the new scalar variables w.

    The nonsmooth operations are abs, minimum, maximum, and the square root of a sum of squares in `source`. Each has
    its own smoothing width w.
    """
    widths: list[Node] = []

    def build_smooth_root(squares: Node) -> Node:
        widths.append(make_variable(()))
        return elementwise.sqrt(squares + widths[-1] ** 2)

    def smooth_node(node: Node) -> Node:
        if node.op is elementwise.real_abs:
            return build_smooth_root(node.args[0] ** 2)
        is_root_of_quadratic = node.op is elementwise.sqrt and compute_max_degree(node.args, [source]) == 2
        if is_root_of_quadratic and not _has_positive_constant_term(node.args[0]):
            return build_smooth_root(node.args[0])
        # With an infinite operand, as in clip(x, 0, inf), a minimum or maximum is smooth.
        is_extremum = node.op in (elementwise.maximum, elementwise.minimum)
        if is_extremum and all(argument.value is None or np.isfinite(argument.value).all() for argument in node.args):
            left, right = node.args
            sign = 1 if node.op is elementwise.maximum else -1
            return (left + right + sign * build_smooth_root((left - right) ** 2)) / 2
        return node

    return rewrite_graph(outputs, smooth_node), widths
