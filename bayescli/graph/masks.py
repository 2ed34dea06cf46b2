"""NumPy's rules for Boolean arrays, applied to the operations in a formula.

A node of kind "mask" holds 1.0 and 0.0, or NaN for missing data. The kind decides how the node acts as an index.
"""

from collections.abc import Sequence

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.errors import SpecError
from bayescli.graph.node import Kind, Node

# Each operation whose result is Boolean in NumPy when its array operands are, with the positions of those operands.
_BOOLEAN_OPERANDS = {
    **dict.fromkeys(("+", "*", "@", "minimum", "maximum", "clip", "outer"), slice(None)),
    **dict.fromkeys(("abs", "floor", "ceil", "real", "imag", "min", "max", "diff", "diag", "take"), slice(1)),
    **dict.fromkeys(("reshape", "ravel", "transpose", "roll", "flip", "fftshift", "ifftshift"), slice(1)),
    "where": slice(1, None),
}
# NumPy saturates these operations at True, whereas arithmetic on 1.0 and 0.0 counts.
_SATURATING_OPERATION_HINTS = {
    "+": "Write a | b for the logical or, or 1 * a + b to count.",
    "@": "Write (1 * a) @ b to count, and compare that with 0 for the logical product.",
    "diff": "Write diff(1 * a) for the signed steps, and compare that with 0 for the changes.",
}
# The values of True in a mask that was saved as numbers, and in one that was saved as an 8-bit image.
_STORED_TRUE_VALUES = (1, 255)


class MaskCount(Node):
    """A count of true comparisons, where NumPy would give a mask. It is numeric, but ambiguous as an index."""

    __slots__ = ()


def apply_boolean_rules(operation: str, operands: Sequence[Node], result: Node, has_comparison: bool = False) -> Node:
    """Return `result` as a mask if NumPy's result of `operation` is Boolean, and as numbers otherwise.

    With `has_comparison`, the operands of + are written as comparisons, which count where NumPy would saturate.
    """
    array_operands = operands[_BOOLEAN_OPERANDS.get(operation, slice(0))]
    are_boolean = all(operand.kind == "mask" or isinstance(operand, MaskCount) for operand in array_operands)
    if not array_operands or not are_boolean:
        return _with_kind(result, "real") if result.kind == "mask" else result
    is_count = any(isinstance(operand, MaskCount) for operand in array_operands)
    can_saturate = operation in _SATURATING_OPERATION_HINTS
    if not is_count and can_saturate and (result.value is None or ((result.value < 0) | (result.value > 1)).any()):
        if not has_comparison:
            hint = _SATURATING_OPERATION_HINTS[operation]
            raise SpecError(f"{operation} on Boolean values is ambiguous: NumPy makes it a logical operation. {hint}")
        is_count = True
    if is_count:
        return MaskCount(result.shape, "real", result.op, result.args, result.value)
    return _with_kind(result, "mask")


def _with_kind(node: Node, kind: Kind) -> Node:
    return node if node.kind == kind else Node(node.shape, kind, node.op, node.args, node.value)


def to_numpy(node: Node) -> Array:
    """Return the value of a constant `node`, with dtype bool if it is a mask without missing data."""
    value = np.asarray(node.value)
    return value.astype(bool) if node.kind == "mask" and not np.isnan(value).any() else value


def could_be_mask(indices: Array, indexed_shape: Shape) -> bool:
    """Return whether integer `indices` would also be a valid mask for the leading axes of `indexed_shape`."""
    if indices.size < 2 or indices.shape != indexed_shape[: indices.ndim]:
        return False
    is_permutation = indices.shape == (2,) and indices[0] + indices[1] == 1
    return not is_permutation and any(np.isin(indices, (0, true_value)).all() for true_value in _STORED_TRUE_VALUES)
