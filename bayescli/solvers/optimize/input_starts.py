"""Starting values from the inputs that each unknown is compared with or multiplied by in a formula.

A formula responds to an unknown where the argument of a function such as `exp` is about 1, and where the two operands
of a sum or a comparison inside a nonlinear function are about equal. Each such ratio that is a power of one element
is solved for that element. So in `exp(-((t - c) / w)**2)`, c is drawn from t, and w from the spacings of t and the
distances t - c. No unit or origin is assumed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Node, Program, elementwise, sort_topologically
from bayescli.graph.black_box_op import has_black_box
from bayescli.graph.linear import Gather

# The functions that change their behaviour where their first argument is about 1.
_UNIT_SCALE_FUNCTIONS = frozenset(
    ["exp", "expm1", "log1p", "expit", "erf", "erfc", "sin", "cos", "tan", "arctan", "sinh", "cosh", "tanh", "**"]
)
# Each element is multiplied by these factors to measure the power, which must agree to this tolerance.
_PROBE_FACTORS = np.array([2.0, 4.0])
_POWER_TOLERANCE = 1e-9
# A ratio involves an input if it has at least this many distinct values.
_MIN_DISTINCT_COUNT = 3
# The probability of a negative value for an element whose sign the ratio does not determine.
_NEGATIVE_PROBABILITY = 0.25


@dataclass(frozen=True)
class _Balance:
    """The `entries` of `ratio`, which are proportional to element `index` to the given `power`."""

    ratio: Node
    entries: Array
    index: int
    power: float
    # The number of elements that those entries depend on.
    dependency_count: int
    # Whether the ratio is 1 where a difference is 0, so that the element is a position among the inputs.
    is_location: bool


class InputScales:
    """The values of the vector `x` at which the graphs `outputs` respond to each element.

    `mask` marks the elements that have such values. `location_ranges` maps the index of each position to the range of
    the inputs that it is compared with.
    """

    def __init__(self, outputs: Sequence[Node], x: Node) -> None:
        self._x = x
        # Distinct values, so that no difference of elements vanishes.
        self._probe = 1 + np.sqrt(np.arange(1, x.size + 1) / (x.size + 1))
        self._balances = self._select_balances(_list_ratios(outputs))
        self.mask = np.isin(np.arange(x.size), [balance.index for balance in self._balances])
        self.location_ranges: dict[int, Array] = {}
        for balance in self._balances:
            if balance.is_location and balance.dependency_count == 1:
                roots = self._probe[balance.index] * self._evaluate(balance, self._probe[None]) ** (-1 / balance.power)
                self.location_ranges[balance.index] = np.array([np.nanmin(roots), np.nanmax(roots)])

    def draw_elements(self, points: Array, rng: np.random.Generator) -> Array:
        """Return `points`, shaped (count, size), with the elements in `mask` drawn from the inputs."""
        points = points.copy()
        for balance in self._balances:
            previous_values = points[:, balance.index].copy()
            points[:, balance.index] = self._probe[balance.index]
            ratios = self._evaluate(balance, points)
            if balance.is_location:
                factors = _draw_entries(ratios, rng) ** (-1 / balance.power)
            else:
                magnitudes = _draw_magnitudes(abs(ratios) ** (1 / abs(balance.power)), rng)
                signs = np.where(rng.random(len(points)) < _NEGATIVE_PROBABILITY, -1, 1)
                factors = signs * magnitudes ** -np.sign(balance.power)
            values = factors * self._probe[balance.index]
            points[:, balance.index] = np.where(np.isfinite(values), values, previous_values)
        return points

    def _evaluate(self, balance: _Balance, points: Array) -> Array:
        return Program([self._x], [balance.ratio])(points)[0].reshape(len(points), -1)[:, balance.entries]

    def _select_balances(self, ratios: dict[Node, bool]) -> list[_Balance]:
        """Return for each element the ratio that depends on the fewest others, in the order in which to solve them."""
        size = self._x.size
        factors = np.where(np.eye(size, dtype=bool), _PROBE_FACTORS[:, None, None], 1).reshape(-1, size)
        points = np.vstack([self._probe, self._probe * factors])
        balances: list[_Balance] = []
        outputs = Program([self._x], list(ratios))(points) if ratios else []
        for (ratio, is_difference), output in zip(ratios.items(), outputs, strict=True):
            magnitudes = abs(output.reshape(len(points), -1))
            log_changes = np.log(magnitudes[1:] / magnitudes[0]).reshape(_PROBE_FACTORS.size, size, -1)
            powers, repeated_powers = log_changes / np.log(_PROBE_FACTORS)[:, None, None]
            is_dependent = abs(powers) > 0
            is_monomial = (abs(powers - repeated_powers) < _POWER_TOLERANCE) & (abs(powers) > _POWER_TOLERANCE**0.5)
            for index in np.flatnonzero(is_monomial.any(axis=1)):
                entries = np.flatnonzero(is_monomial[index])
                if np.count_nonzero(np.diff(np.sort(magnitudes[0, entries]))) + 1 < _MIN_DISTINCT_COUNT:
                    continue
                power = round(float(powers[index, entries[0]]), 6)
                dependency_count = int(is_dependent[:, entries[0]].sum())
                is_location = is_difference and abs(power) == 1 and ratio.kind != "complex"
                balances.append(_Balance(ratio, entries, int(index), power, dependency_count, is_location))
        selected: dict[int, _Balance] = {}
        for balance in sorted(balances, key=lambda balance: (balance.dependency_count, not balance.is_location)):
            selected.setdefault(balance.index, balance)
        return list(selected.values())


def _list_ratios(outputs: Sequence[Node]) -> dict[Node, bool]:
    """Return the ratios that are about 1 where `outputs` respond, each with whether it comes from a difference."""
    ratios: dict[Node, bool] = {}
    # The nodes that enter a nonlinear function, and those among them whose natural magnitude is 1.
    nonlinear_nodes: set[Node] = set()
    unit_nodes: set[Node] = set()
    for node in reversed(sort_topologically(*outputs)):
        op = node.op
        is_sum = op is elementwise.add or op is elementwise.subtract
        if node in nonlinear_nodes:
            nonlinear_nodes.update(node.args)
        if node in unit_nodes and (is_sum or op is elementwise.negative or isinstance(op, Gather)):
            unit_nodes.update(node.args)
        elif node in unit_nodes and node.value is None:
            ratios[node] = False
        if not isinstance(op, elementwise.Elementwise):
            continue
        if op.degree_rule is None or op is elementwise.square:
            nonlinear_nodes.update(node.args)
        elif op is elementwise.divide:
            nonlinear_nodes.add(node.args[1])
        if op.name in _UNIT_SCALE_FUNCTIONS:
            unit_nodes.add(node.args[0])
        is_comparison = op.arity == 2 and (op.kind == "mask" or op in (elementwise.maximum, elementwise.minimum))
        if is_comparison or (is_sum and node in nonlinear_nodes):
            ratios[node.args[0] / node.args[1]] = op is not elementwise.add
    return {
        ratio: is_difference
        for ratio, is_difference in ratios.items()
        if ratio.size >= _MIN_DISTINCT_COUNT and not has_black_box(ratio)
    }


def _draw_entries(rows: Array, rng: np.random.Generator) -> Array:
    return rows[np.arange(len(rows)), rng.integers(rows.shape[1], size=len(rows))]


def _draw_magnitudes(rows: Array, rng: np.random.Generator) -> Array:
    """Return for each row one of its entries, or a value that is log-uniform between their spacing and their span."""
    spans = np.ptp(rows, axis=1)
    scattered = spans / rows.shape[1] ** rng.random(len(rows))
    return np.where(rng.random(len(rows)) < 0.5, _draw_entries(rows, rng), scattered)
