"""Expression graphs: the `Node` and `Op` types, and functions that build, traverse and rewrite graphs.

A node has a fixed `shape`. Its value at run time has shape `batch + shape`, where `batch` is any number of leading
axes (none for a constant), so every operation counts its axes from the right.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from bayescli.core.arrays import Array, Shape
from bayescli.core.limits import check_shape

# The element type of a node. A mask holds 1.0 and 0.0, or NaN where a comparison involved missing data.
type Kind = Literal["mask", "real", "complex"]


class Op(ABC):
    """An array operation, with the rules that build the graphs of its derivatives.

    Each implementation is a frozen dataclass whose fields determine the operation, so that a compiler can translate a
    graph by inspecting it. Operations compare by identity.
    """

    @property
    def cost_ns(self) -> float:
        """The cost for one point in nanoseconds, beyond one pass over the elements of the result."""
        return 0.0

    @property
    def call_count(self) -> float:
        """The overhead for a batch of any size, as an equivalent number of NumPy calls."""
        return 1.0

    # This signature lets an implementation declare one parameter for each of its arguments.
    @abstractmethod
    def evaluate(self, *args: Any, **kwargs: Any) -> Array:
        """Return the result for the values of the arguments, whose leading batch axes broadcast."""

    def get_evaluator(self) -> Callable[..., Array]:
        """Return the fastest callable that is equivalent to `evaluate`."""
        return self.evaluate

    @abstractmethod
    def jvp(self, node: Node, position: int, tangent: Node) -> Node | None:
        """Return the Jacobian of `node` with respect to its argument at `position`, times `tangent`.

        `node` is an application of this operation. None means that the product is zero.
        """

    @abstractmethod
    def vjp(self, node: Node, position: int, cotangent: Node) -> Node | None:
        """Return the adjoint of `jvp` under the real inner product, applied to `cotangent`. None means zero."""

    def get_degree(self, degrees: Sequence[float]) -> float:
        """Return the polynomial degree of the result from the `degrees` of the arguments; inf for no polynomial."""
        return math.inf


# The module `elementwise` fills this table, because its derivative rules use the operators of `Node` themselves.
ARITHMETIC_OPERATORS: dict[str, Callable[..., Node]] = {}


def _make_operator_method(name: str, is_reflected: bool = False) -> Callable[[Node, Node | ArrayLike], Node]:
    if is_reflected:
        return lambda node, other: ARITHMETIC_OPERATORS[name](other, node)
    return lambda node, other: ARITHMETIC_OPERATORS[name](node, other)


class Node:
    """A vertex of an expression graph.

    A constant has a `value`, an operation has an `op` and `args`, and a variable has neither. Nodes compare by
    identity.
    """

    __slots__ = ("args", "kind", "op", "shape", "value")
    # This makes NumPy defer to the reflected operators, so that `array * node` is a node.
    __array_ufunc__ = None

    def __init__(
        self, shape: Shape, kind: Kind, op: Op | None = None, args: Sequence[Node] = (), value: Array | None = None
    ) -> None:
        self.shape = shape
        self.kind: Kind = kind
        self.op = op
        self.args = tuple(args)
        self.value = value

    @property
    def ndim(self) -> int:
        """The number of axes, without batch axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, without batch axes."""
        return math.prod(self.shape)

    __add__ = _make_operator_method("add")
    __radd__ = _make_operator_method("add", is_reflected=True)
    __sub__ = _make_operator_method("subtract")
    __rsub__ = _make_operator_method("subtract", is_reflected=True)
    __mul__ = _make_operator_method("multiply")
    __rmul__ = _make_operator_method("multiply", is_reflected=True)
    __truediv__ = _make_operator_method("divide")
    __rtruediv__ = _make_operator_method("divide", is_reflected=True)
    __pow__ = _make_operator_method("power")

    def __neg__(self) -> Node:
        return ARITHMETIC_OPERATORS["negative"](self)


class SparseConstant(Node):
    """A constant sparse matrix.

    `apply_to` builds its product with a vector node. Any other operation reads `value`, which calls `to_dense` once.
    """

    def __init__(self, shape: Shape, apply_to: Callable[[Node], Node], to_dense: Callable[[], Array]) -> None:
        self.shape = shape
        self.kind = "real"
        self.op = None
        self.args = ()
        self.apply_to = apply_to
        self._to_dense = cache(to_dense)

    @property
    def value(self) -> Array:  # type: ignore[override]
        """The matrix as a dense array."""
        check_shape(self.shape)
        return self._to_dense()


def make_constant(value: Node | ArrayLike) -> Node:
    """Return a constant node for `value`, or `value` itself if it is a node. Booleans give a mask."""
    if isinstance(value, Node):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return Node(array.shape, "complex", value=np.asarray(array, complex))
    return Node(array.shape, "mask" if array.dtype.kind == "b" else "real", value=np.asarray(array, float))


def make_variable(shape: Shape) -> Node:
    """Return a new real variable."""
    return Node(shape, "real")


def promote_kinds(nodes: Iterable[Node]) -> Kind:
    """Return the kind of an arithmetic result of `nodes`."""
    return "complex" if any(node.kind == "complex" for node in nodes) else "real"


def apply_op(op: Op, args: Sequence[Node], shape: Shape, kind: Kind | None = None) -> Node:
    """Return the node that applies `op` to `args`. If all of them are constants, it is folded into a constant."""
    check_shape(shape)
    if kind is None:
        kind = promote_kinds(args)
    values = [argument.value for argument in args if argument.value is not None]
    if len(values) < len(args):
        return Node(shape, kind, op, args)
    with np.errstate(all="ignore"):
        return Node(shape, kind, value=np.asarray(op.evaluate(*values)))


def sort_topologically(*outputs: Node) -> list[Node]:
    """Return `outputs` and all nodes that they depend on, with each node after its arguments."""
    visited: dict[Node, None] = {}
    stack = list(reversed(outputs))
    while stack:
        unvisited = [argument for argument in stack[-1].args if argument not in visited]
        if unvisited:
            stack += reversed(unvisited)
        else:
            visited[stack.pop()] = None
    return list(visited)


def find_variables(*outputs: Node) -> set[Node]:
    """Return the variables that `outputs` depend on."""
    return {node for node in sort_topologically(*outputs) if node.op is None and node.value is None}


def rewrite_graph(outputs: Sequence[Node], transform: Callable[[Node], Node]) -> list[Node]:
    """Rebuild `outputs` from the leaves up, passing each node through `transform`, which must preserve its shape."""
    rebuilt: dict[Node, Node] = {}
    for node in sort_topologically(*outputs):
        args = tuple(rebuilt[argument] for argument in node.args)
        if node.op and args != node.args:
            rebuilt[node] = transform(apply_op(node.op, args, node.shape, node.kind))
        else:
            rebuilt[node] = transform(node)
    return [rebuilt[output] for output in outputs]


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Return `outputs` with each key of `replacements` replaced by its value."""
    return rewrite_graph(outputs, lambda node: replacements.get(node, node))
