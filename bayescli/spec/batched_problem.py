"""Construction of one `ProblemStack` for all problems of `each`, where their differences fit into the graphs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Order
from bayescli.core.errors import SpecError
from bayescli.files import FileStore
from bayescli.graph import Node, find_variables, make_constant, make_variable, sort_topologically
from bayescli.graph.linear import broadcast
from bayescli.graph.node import Op, apply_op
from bayescli.graph.parse import strip_comments
from bayescli.problem import ProblemStack
from bayescli.settings import ArraySource, FileArray, FormulaArray
from bayescli.spec.build import build_problem
from bayescli.spec.loaded_array import LoadedArray
from bayescli.spec.schema import Spec
from bayescli.spec.scope import Scope


class _NotBatchableError(Exception):
    """An array that differs between the problems is needed as numbers, as for a matrix or a bound."""


@dataclass(frozen=True, eq=False)
class _Lookup(Op):
    """The row of `table` at the problem index. The index is not an unknown, so there is no derivative."""

    table: Array

    @override
    def evaluate(self, *values: Array) -> Array:
        # An optimiser stores the index as a fixed coordinate, which is NaN in a step that it will reject.
        return self.table[np.nan_to_num(values[0]).astype(int)]

    @override
    def jvp(self, node: Node, position: int, tangent: Node) -> None:
        return None

    @override
    def vjp(self, node: Node, position: int, cotangent: Node) -> None:
        return None


def _has_missing_values(node: Node) -> bool:
    values = node.op.table if isinstance(node.op, _Lookup) else node.value
    return values is not None and bool(np.isnan(values).any())


class _PerProblemArray(LoadedArray):
    """An array that depends on the problem index, and therefore exists only as a graph node."""

    is_sparse = False

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    @override
    def stored(self) -> Array:  # type: ignore[override]
        raise _NotBatchableError


class _BatchedScope(Scope):
    """A scope in which each file that `tables` names is replaced by the table's row at the variable `problem_index`."""

    def __init__(
        self, files: FileStore, flatten: Order | None, tables: Mapping[str, Array], problem_index: Node
    ) -> None:
        super().__init__(files, flatten)
        self._problem_index = problem_index
        self._tables = {name: _PerProblemArray(_build_lookup(table, problem_index)) for name, table in tables.items()}

    @override
    def add_input(self, name: str, source: ArraySource) -> None:
        super().add_input(name, source)
        loaded = self._inputs[name]
        if isinstance(loaded, _PerProblemArray) and any(map(_has_missing_values, sort_topologically(loaded.node))):
            self._nullable_inputs.add(name)

    @override
    def build_per_problem_node(self, source: ArraySource | None) -> Node | None:
        if isinstance(source, FormulaArray):
            mentions_h = re.search(r"\bh\b", strip_comments(source.formula))
            if mentions_h and "h" not in self._inputs and "h" not in self.unknowns:
                # The formula depends on the prediction.
                return None
            node = self.parse_formula(source.formula)
        elif isinstance(source, str) and source in self._inputs:
            node = self._inputs[source].node
        else:
            return None
        return node if find_variables(node) == {self._problem_index} else None

    @override
    def build_dependent_node(self, source: ArraySource, prediction: Node | None) -> Node | None:
        node = super().build_dependent_node(source, prediction)
        return self.build_per_problem_node(source) if node is None else node

    @override
    def read_data(self, source: ArraySource) -> Array:
        """Return a placeholder of the right shape and dtype for data that differ between the problems."""
        node = self.build_per_problem_node(source)
        if node is None:
            return super().read_data(source)
        return np.ones(node.shape, complex if node.kind == "complex" else float)

    @override
    def _load(self, source: ArraySource) -> LoadedArray:
        if isinstance(source, FileArray) and source.file in self._tables:
            return self._tables[source.file]
        node = self.build_per_problem_node(source) if isinstance(source, FormulaArray) else None
        return super()._load(source) if node is None else _PerProblemArray(node)


def _build_lookup(table: Array, problem_index: Node) -> Node:
    """Return the node of `table[problem_index]`, with a single row or column converted to a vector."""
    if table.ndim == 3 and 1 in table.shape[1:]:
        table = table.reshape(len(table), -1)
    table_node = make_constant(table)
    return apply_op(_Lookup(np.asarray(table_node.value)), [problem_index], table.shape[1:], table_node.kind)


def build_batched_problem(spec: Spec, files: FileStore, tables: Mapping[str, Array]) -> ProblemStack | None:
    """Return all problems as one, or None if they differ in a setting that must be constant.

    `spec` is known to be valid for one of the problems. Each of `tables` has a first axis for the problems, and
    replaces the file of the same name.
    """
    problem_index = make_variable(())
    scope = _BatchedScope(files, spec.flatten, tables, problem_index)
    try:
        starts, truths = _find_per_problem_values(spec, scope.without_inputs())
        # The true value of an `auto` setting is no quantity, and so cannot differ within a stack.
        if any("." in name for name in truths):
            return None
        unknowns = {
            name: settings.model_copy(update={"start": None}) if name in starts else settings
            for name, settings in spec.unknowns.items()
        }
        common_truth = {name: source for name, source in spec.truth.items() if name not in truths}
        problem = build_problem(spec.model_copy(update={"unknowns": unknowns, "truth": common_truth}), scope)
        quantities = problem.quantities
        starts = {name: broadcast(node, quantities[name].node.shape) for name, node in starts.items()}
        truths = {name: broadcast(node, quantities[name].node.shape) for name, node in truths.items()}
    except _NotBatchableError, SpecError:
        return None
    truths |= {name: make_constant(problem.truth[name]) for name in common_truth if name in problem.truth}
    return ProblemStack(problem, problem_index, starts, truths)


def _find_per_problem_values(spec: Spec, scope: Scope) -> tuple[dict[str, Node], dict[str, Node]]:
    """Return the starts and the true values that differ between the problems. The inputs are added to `scope`."""
    for name, source in spec.inputs.items():
        scope.add_input(name, source)

    def build_nodes(sources: Mapping[str, ArraySource | None]) -> dict[str, Node]:
        nodes = {name: scope.build_per_problem_node(source) for name, source in sources.items()}
        return {name: node for name, node in nodes.items() if node is not None}

    return build_nodes({name: settings.start for name, settings in spec.unknowns.items()}), build_nodes(spec.truth)
