"""The floating-point error of an objective, by first-order error analysis of its graph.

An offset in the data or in an unknown makes intermediate values far larger than the residuals. The objective is then
noisy at a level that its own size does not reveal, and tolerances must allow for that level.
"""

import numpy as np

from bayescli.core.arrays import EPSILON, Array
from bayescli.graph import Node, Program, make_variable, sort_topologically
from bayescli.graph.black_box_op import BlackBoxCall
from bayescli.graph.derivatives import build_jvps
from bayescli.graph.elementwise import Elementwise
from bayescli.graph.linear import Concatenate, Gather, Scatter

# Each pattern of random errors gives one sample of the total error.
_PATTERN_COUNT = 4
# The std of a relative rounding error, which is uniform within half a unit in the last place.
_RELATIVE_STD = EPSILON / np.sqrt(12)


class RoundingError:
    """Estimates the rounding error of the scalar graph `energy` of the vector `x`.

    Each operation's result is given a random relative error, and all of these are propagated together in forward mode.
    Operations that feed a black box are left out, because their errors would cost calls of the model to propagate.
    """

    def __init__(self, energy: Node, x: Node) -> None:
        self._factors: list[Node] = []
        nodes = sort_topologically(energy)
        excluded = set(sort_topologically(*(node.args[0] for node in nodes if isinstance(node.op, BlackBoxCall))))
        errors = {} if x in excluded else {x: self._perturb(x)}
        for node in nodes:
            is_exact = node.op is None or node.kind == "mask" or isinstance(node.op, Gather | Scatter | Concatenate)
            if not is_exact and node not in excluded:
                errors[node] = self._build_error(node)
        self._program = Program([x, *self._factors], build_jvps([energy], errors))

    def _perturb(self, node: Node) -> Node:
        self._factors.append(make_variable(node.shape))
        return node * self._factors[-1]

    def _build_error(self, node: Node) -> Node:
        """Return the graph of the error that `node` adds, in units of the relative rounding error."""
        assert node.op
        size = node
        if not isinstance(node.op, Elementwise | BlackBoxCall):
            # The terms of a sum or a matrix product may cancel. With random signs they show their own size.
            for position, argument in enumerate(node.args):
                if argument.value is None and argument.kind != "mask":
                    size = node.op.jvp(node, position, self._perturb(argument)) or size
        return self._perturb(size)

    def estimate(self, points: Array) -> Array:
        """Return the rms error of the energy at each row of `points`."""
        rng = np.random.default_rng(0)
        squares = np.zeros(len(points))
        for _ in range(_PATTERN_COUNT):
            factors = [rng.standard_normal(factor.shape) for factor in self._factors]
            squares += self._program(points, *factors)[0] ** 2
        return _RELATIVE_STD * np.nan_to_num(np.sqrt(squares / _PATTERN_COUNT), posinf=0)
