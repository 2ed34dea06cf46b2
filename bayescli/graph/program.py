"""The interpreter that evaluates graphs for a batch of points."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph.node import Node, sort_topologically

# An element of a computed array costs about 1 ns. BLAS reads this many elements of a constant matrix in that time.
_CONSTANT_ELEMENTS_PER_NS = 16


class Program:
    """A function from the values of `inputs` to those of `outputs`.

    Leading axes are batch axes and broadcast: points shaped (p, 1, n) with directions shaped (d, n) evaluate what
    depends only on the points p times, not p * d times. Results may be read-only views. Undefined values are NaN or
    inf, with NumPy's warnings, which the caller silences.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        nodes = sort_topologically(*inputs, *outputs)
        slots = {node: slot for slot, node in enumerate(nodes)}
        retained = set(outputs)
        last_consumers = {argument: node for node in nodes for argument in node.args if argument not in retained}
        self._inputs = [(slots[node], node.ndim) for node in inputs]
        self._outputs = [(slots[node], node.shape) for node in outputs]
        self._constants = [node.value for node in nodes]
        # Each instruction holds the slot of its result, its function, the slots of its arguments, and those to free.
        self._instructions = [
            (
                slots[node],
                node.op.get_evaluator(),
                [slots[argument] for argument in node.args],
                [slots[argument] for argument in node.args if last_consumers.get(argument) is node],
            )
            for node in nodes
            if node.op
        ]
        varying = [node for node in nodes if node.value is None]
        self._expensive_ops = [node.op for node in varying if node.op and (node.op.cost_ns or node.op.call_count > 1)]
        self._memory_cost_ns = sum(map(_estimate_memory_cost, varying))
        # The number of elements in the largest array, for one point.
        self.max_array_size = max(node.size for node in [*varying, *outputs])

    @property
    def call_count(self) -> float:
        """The overhead for a batch of any size, as an equivalent number of NumPy calls."""
        return len(self._instructions) + sum(op.call_count - 1 for op in self._expensive_ops)

    @property
    def cost_ns(self) -> float:
        """The cost for one point in nanoseconds. It changes when an integrator adapts its expected step count."""
        return self._memory_cost_ns + int(sum(op.cost_ns for op in self._expensive_ops))

    def __call__(self, *arrays: Array) -> list[Array]:
        """Return the value of each output, with the broadcast batch axes of all `arrays`."""
        batches = [array.shape[: array.ndim - ndim] for (_, ndim), array in zip(self._inputs, arrays, strict=True)]
        batch = batches[0] if len(batches) == 1 else np.broadcast_shapes(*batches)
        return [
            value if value.shape == batch + shape else np.broadcast_to(value, batch + shape)
            for value, (_, shape) in zip(self.evaluate_unbroadcast(arrays), self._outputs, strict=True)
        ]

    def evaluate_unbroadcast(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the value of each output, with only the batch axes of the inputs that it depends on."""
        values: list[Any] = self._constants.copy()
        for (slot, _), array in zip(self._inputs, arrays, strict=False):
            values[slot] = array
        for slot, evaluate, argument_slots, freed_slots in self._instructions:
            # The overhead of this loop dominates for small batches, so binary operations have a fast path.
            if len(argument_slots) == 2:
                values[slot] = evaluate(values[argument_slots[0]], values[argument_slots[1]])
            else:
                values[slot] = evaluate(*[values[argument_slot] for argument_slot in argument_slots])
            for freed_slot in freed_slots:
                values[freed_slot] = None
        return [values[slot] for slot, _ in self._outputs]


def _estimate_memory_cost(node: Node) -> int:
    """Return the nanoseconds that it takes to write the result of `node` and to read its constant arguments."""
    constants = (argument for argument in node.args if argument.value is not None)
    return node.size + sum(constant.size // _CONSTANT_ELEMENTS_PER_NS for constant in constants)
