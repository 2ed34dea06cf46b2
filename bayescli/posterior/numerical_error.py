"""The error that black-box models cause in an objective, through rounded output or an integrator's tolerance."""

from functools import cached_property

import numpy as np

from bayescli.core.arrays import EPSILON, Array
from bayescli.graph import Node, Program, make_variable, rewrite_graph
from bayescli.graph.black_box import BlackBox, ErrorNorm
from bayescli.graph.black_box_op import find_black_box_models

# Each pattern of random signs gives one sample of the error.
_PATTERN_COUNT = 4
# The rounding error of a second difference of the energy, relative to the energy.
_SECOND_DIFFERENCE_ERROR = 8 * EPSILON


class NumericalError:
    """Propagates the errors of the black boxes in the scalar graph `energy` of the vector `x`."""

    def __init__(self, energy: Node, x: Node) -> None:
        self._energy = energy
        self._x = x
        # Several terms may call one black box, but always with the same argument.
        self._calls = {black_box: node for node, black_box in find_black_box_models(energy).items()}
        self.black_boxes = list(self._calls)

    @property
    def spent_cost(self) -> float:
        """The cost that the black boxes have counted since `reset_spent_cost`, in nanoseconds."""
        return sum(black_box.total_cost_ns for black_box in self.black_boxes)

    def reset_spent_cost(self) -> None:
        """Set the counted cost of each black box to 0."""
        for black_box in self.black_boxes:
            black_box.total_cost_ns = 0

    def compute_arguments(self, points: Array) -> dict[BlackBox, Array]:
        """Return the argument of each black box at each row of `points`."""
        if not self.black_boxes:
            return {}
        return dict(zip(self.black_boxes, map(np.array, self._argument_program(points)), strict=True))

    def estimate_objective_error(self, points: Array) -> Array:
        """Return the rms change of the energy at each row of `points` under output errors of random signs."""
        if not len(points) or all(black_box.relative_error <= EPSILON for black_box in self.black_boxes):
            return np.zeros(len(points))
        rng = np.random.default_rng(0)
        perturbed_outputs = []
        for black_box, outputs in zip(self.black_boxes, self._output_program(points), strict=True):
            size = black_box.output_size
            # The first pattern leaves the outputs unchanged.
            signs = np.vstack([np.zeros(size), rng.choice([-1, 1], (_PATTERN_COUNT, size))])
            perturbed_outputs.append(outputs + signs[:, None] * black_box.estimate_output_errors(outputs))
        (energies,) = self._energy_program(points, *perturbed_outputs)
        return np.nan_to_num(np.sqrt(np.mean((energies[1:] - energies[0]) ** 2, axis=0)), posinf=0)

    def build_error_norm(self, point: Array, black_box: BlackBox) -> ErrorNorm:
        """Return the function that measures errors in the outputs of `black_box` at `point`, in units of the noise."""
        outputs = dict(zip(self.black_boxes, self._output_program(point), strict=True))

        def compute_norm(errors: Array) -> float:
            perturbed_outputs = outputs | {black_box: outputs[black_box] + np.outer([0, 1, -1], np.nan_to_num(errors))}
            centre, forward, backward = self._energy_program(point, *perturbed_outputs.values())[0]
            # For Gaussian noise the second difference is the squared norm. Nonsmooth noise may have only a first one.
            second_difference = max(abs(forward + backward - 2 * centre) - _SECOND_DIFFERENCE_ERROR * abs(centre), 0)
            first_order_norm = abs(forward - backward) / (2 * np.sqrt(black_box.output_size))
            return float(np.nan_to_num(max(np.sqrt(second_difference), first_order_norm), nan=np.inf))

        return compute_norm

    @cached_property
    def _argument_program(self) -> Program:
        return Program([self._x], [node.args[0] for node in self._calls.values()])

    @cached_property
    def _output_program(self) -> Program:
        return Program([self._x], list(self._calls.values()))

    @cached_property
    def _energy_program(self) -> Program:
        """The energy as a function of x and of the output of each black box."""
        placeholders = {black_box: make_variable((black_box.output_size,)) for black_box in self.black_boxes}

        def replace_call(node: Node) -> Node:
            return placeholders.get(getattr(node.op, "box", None), node)  # type: ignore[arg-type]

        return Program([self._x, *placeholders.values()], rewrite_graph([self._energy], replace_call))
