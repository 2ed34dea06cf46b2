"""The names and files of one spec, and the rules that convert its settings to arrays and graph nodes."""

import keyword
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from itertools import chain
from pathlib import Path
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Order, Shape, describe_first_index, describe_shape, squeeze_shape
from bayescli.core.errors import SpecError, suggest_name
from bayescli.files import FileStore
from bayescli.files.conversion import convert_nested_lists
from bayescli.geometry.grid import Grid
from bayescli.graph import Node, make_variable, parse_formula
from bayescli.graph.masks import to_numpy
from bayescli.graph.parse import strip_comments
from bayescli.graph.singularities import stop_singular_gradients
from bayescli.linalg.operators import SparseArray
from bayescli.problem import Unknown
from bayescli.settings import ArraySource, BuildContext, FileArray, FormulaArray
from bayescli.spec.loaded_array import LoadedArray, check_values

_RESERVED_NAMES = {"pi", "inf", "auto", "simulated", "type", "predict", "predict_data"}
_NUMBERED_PREDICTION_NAME = re.compile(r"predict(_data)?_\d+")
# The prediction and the residual, which are NaN where a forward model fails.
_MODEL_OUTPUT_NAMES = {"h", "r"}
# Files with these suffixes are known to be in row-major order.
_NUMPY_SUFFIXES = (".npy", ".npz")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
# A number that was quoted, or written with a decimal comma, digit separators or Fortran's exponent.
_NUMBER_AS_TEXT = re.compile(r"[-+]?\d[\d.,_ ]*([eEdD][-+]?\d+)?")
# The trial values of an unknown without a start lie at these fractions of the interval between its bounds.
_TRIAL_FRACTIONS = np.array([[0.5], [0.3], [0.8]])
# The fraction increases by this much from the first element to the last, so that no two elements are equal.
_TRIAL_FRACTION_RAMP = 0.05
# The trial values of an unknown with a start, or with a prior centre, are these multiples of it.
_TRIAL_FACTORS = np.array([[1], [1.01], [0.98]])


class _Namespace(Mapping[str, Node]):
    """The names that a formula may use, resolved on demand so that parsing does not visit every input.

    The first of `layers` that defines a name takes precedence, and `inputs` are searched last.
    """

    def __init__(self, inputs: Mapping[str, LoadedArray], *layers: Mapping[str, Node]) -> None:
        self._inputs = inputs
        self._layers = layers

    @override
    def __getitem__(self, name: str) -> Node:
        for layer in self._layers:
            if name in layer:
                return layer[name]
        return self._inputs[name].node

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(chain(self._inputs, *self._layers)))

    @override
    def __len__(self) -> int:
        return sum(1 for _ in self)


class Scope(BuildContext):
    """The inputs, unknowns and files of a spec, in which its forward models and distributions are built."""

    def __init__(self, files: FileStore, flatten: Order | None) -> None:
        self.files = files
        self.order: Order = flatten or "C"
        # The variable of each unknown. It exists before the unknown's bounds are known.
        self.unknowns: dict[str, Node] = {}
        # The same unknowns with their bounds and start.
        self.declarations: dict[str, Unknown] = {}
        # The grid of each variable that has an extent.
        self.grids: dict[Node, Grid] = {}
        # The names of the inputs that a setting or formula has referred to.
        self.used_inputs: set[str] = set()
        self._is_order_specified = flatten is not None
        self._inputs: dict[str, LoadedArray] = {}
        # The inputs that are not constants and may have missing values.
        self._nullable_inputs: set[str] = set()
        # A model reads its matrix twice: to infer the unknown's shape, and to apply it.
        self._cached_matrix: tuple[ArraySource, LoadedArray] | None = None

    def check_new_name(self, name: str) -> None:
        """Raise `SpecError` unless `name` is available for a new input, unknown or derived quantity."""
        is_keyword = keyword.iskeyword(name) and name != "lambda"
        if name in _RESERVED_NAMES or _NUMBERED_PREDICTION_NAME.fullmatch(name) or is_keyword:
            raise SpecError(f"the name '{name}' is reserved. Choose another.")
        if not name.isidentifier():
            raise SpecError(f"'{name}' cannot be a name. Use letters, digits and _, and begin with a letter.")
        if name in self._inputs or name in self.unknowns:
            raise SpecError(f"'{name}' is already an {'input' if name in self._inputs else 'unknown'}. Rename one.")

    def add_input(self, name: str, source: ArraySource) -> None:
        """Load `source` as the input `name`."""
        self.check_new_name(name)
        self._inputs[name] = self._load(source)

    def replace_input(self, name: str, source: ArraySource, original: Scope) -> None:
        """Set the input `name` to `source`, which refers to the inputs of the scope `original`."""
        self._inputs[name] = original._load(source)

    def without_inputs(self) -> Scope:
        """Return a copy that has the same unknowns and files, and no inputs."""
        scope = copy(self)
        scope._inputs = {}
        scope.used_inputs = set()
        scope._cached_matrix = None
        return scope

    def refine_grids(self, factors_by_name: dict[str, Shape]) -> Scope:
        """Return a copy in which each cell of the named unknowns is subdivided by one factor for each axis."""
        scope = copy(self)
        scope.unknowns = dict(self.unknowns)
        scope.declarations = dict(self.declarations)
        scope.grids = dict(self.grids)
        for name, factors in factors_by_name.items():
            coarse = self.declarations[name]
            grid = self.get_grid(self.unknowns[name])
            node = make_variable(tuple(np.multiply(grid.shape, factors).tolist()))
            scope.unknowns[name] = node
            scope.grids[node] = Grid(node.shape, grid.extent, grid)
            # For each fine cell, the index of the coarse cell that contains it.
            parents = np.kron(np.arange(coarse.node.size).reshape(grid.shape), np.ones(factors, int)).ravel()
            start = None if coarse.start is None else coarse.start[parents]
            centre = None if coarse.prior_centre is None else coarse.prior_centre[parents]
            scope.declarations[name] = Unknown(name, node, coarse.lower[parents], coarse.upper[parents], start, centre)
        return scope

    def get_vector_inputs(self) -> dict[str, Array]:
        """Return the inputs that are real vectors."""
        arrays = {name: loaded.squeezed for name, loaded in self._inputs.items() if not loaded.is_sparse}
        return {name: values for name, values in arrays.items() if values.ndim == 1 and not np.iscomplexobj(values)}

    @override
    def list_input_shapes(self) -> list[Shape]:
        return [loaded.node.shape for loaded in self._inputs.values()]

    @override
    def get_named_nodes(self) -> dict[str, Node]:
        return {name: loaded.node for name, loaded in self._inputs.items()} | self.unknowns

    @override
    def get_unknown(self, name: str | None) -> Node:
        if name is None:
            return next(iter(self.unknowns.values()))
        if name not in self.unknowns:
            raise SpecError(f"there is no unknown '{name}'. {suggest_name(name, self.unknowns)}")
        return self.unknowns[name]

    @override
    def get_trial_values(self, name: str) -> Array:
        unknown = self.declarations[name]
        lower = unknown.lower
        upper = unknown.upper
        centre = unknown.prior_centre if unknown.start is None else unknown.start
        if centre is not None:
            return np.clip(centre * _TRIAL_FACTORS, lower, upper)
        fractions = _TRIAL_FRACTIONS + np.linspace(0, _TRIAL_FRACTION_RAMP, unknown.node.size)
        unbounded_values = np.where(
            np.isinf(lower), np.minimum(2 * fractions, upper - fractions), lower + 2 * fractions
        )
        return np.where(np.isfinite(upper - lower), lower + fractions * (upper - lower), unbounded_values)

    @override
    def get_bounds(self, name: str) -> tuple[Array, Array]:
        unknown = self.declarations[name]
        return unknown.lower.reshape(unknown.node.shape), unknown.upper.reshape(unknown.node.shape)

    @override
    def get_grid(self, unknown: Node) -> Grid:
        return self.grids[unknown] if unknown in self.grids else Grid.with_unit_cells(unknown.shape)

    @override
    def parse_formula(self, text: str, /, *shadowing_names: str, **extra_nodes: Node) -> Node:
        node = self.parse_unguarded(text, extra_nodes, shadowing_names, _MODEL_OUTPUT_NAMES & extra_nodes.keys())
        return stop_singular_gradients([node])[0]

    def parse_unguarded(
        self,
        text: str,
        local_nodes: Mapping[str, Node],
        shadowing_names: Collection[str] = (),
        nullable_names: Collection[str] = (),
    ) -> Node:
        """Return the graph of the formula `text`, to which the caller must apply `stop_singular_gradients`.

        Of `local_nodes`, only `shadowing_names` may shadow an input or an unknown, and `nullable_names` may be NaN.
        """
        used_names: set[str] = set()
        namespace = _Namespace(self._inputs, local_nodes, self.unknowns)
        node = parse_formula(text, namespace, used_names, {*self._nullable_inputs, *nullable_names})
        for name in sorted(used_names):
            if name not in local_nodes:
                if name in self._inputs:
                    self.used_inputs.add(name)
            elif name not in shadowing_names and (name in self._inputs or name in self.unknowns):
                raise SpecError(
                    f"'{name}' has a special meaning here, and is also an input or unknown. Rename the latter."
                )
        return node

    @override
    def build_dependent_node(self, source: ArraySource, prediction: Node | None) -> Node | None:
        if isinstance(source, str):
            return self.unknowns.get(source)
        if not isinstance(source, FormulaArray):
            return None
        words = set(re.findall(r"\w+", strip_comments(source.formula)))
        extra_nodes = {"h": prediction} if prediction and "h" in words else {}
        if not extra_nodes and words.isdisjoint(self.unknowns):
            return None
        node = self.parse_formula(source.formula, **extra_nodes)
        return node if node.value is None else None

    def build_per_problem_node(self, source: ArraySource | None) -> Node | None:
        """Return the graph of `source` if it differs between the problems of a `ProblemStack`, and otherwise None."""
        return None

    @override
    def read_array(
        self, source: ArraySource, squeeze: bool = True, allow_missing: bool = False, require_real: bool = True
    ) -> Array:
        loaded = self._load(source)
        values = loaded.squeezed if squeeze else loaded.dense
        check_values(values, allow_missing, require_real=require_real)
        return values

    def read_data(self, source: ArraySource) -> Array:
        """Return measured data, which may be complex and may have missing values."""
        return self.read_array(source, allow_missing=True, require_real=False)

    def load_unconverted(self, source: ArraySource) -> tuple[Array, bool]:
        """Return a dense array with its stored shape and dtype, and whether its flattening order is ambiguous."""
        loaded = self._load(source)
        values = loaded.dense if loaded.is_sparse else np.asarray(loaded.stored)
        return values, loaded.has_ambiguous_order

    @override
    def read_matrix(
        self, source: ArraySource, *operand_shapes: Shape, allow_missing: bool = False, require_real: bool = True
    ) -> Array | SparseArray:
        if self._cached_matrix and self._cached_matrix[0] is source:
            loaded = self._cached_matrix[1]
        else:
            loaded = self._load(source)
        # Only the matrix of a forward model may have missing values.
        if allow_missing:
            self._cached_matrix = (source, loaded)
        matrix = loaded.dense.reshape(1, 1) if math.prod(loaded.stored.shape) == 1 else loaded.floats
        if matrix.ndim != 2:
            raise SpecError(
                f"the value is {describe_shape(matrix.shape)}, not a matrix. Give rows, as in [[1, 0], [0, 1]]."
            )
        image_shapes = [shape for shape in operand_shapes if len(squeeze_shape(shape)) > 1]
        if loaded.has_ambiguous_order and image_shapes:
            self.require_order(f"this matrix acts on an unknown that is {describe_shape(image_shapes[0])}")
        if not loaded.is_sparse:
            check_values(matrix, allow_missing, require_real=require_real)
        return matrix

    @override
    def read_broadcast_array(
        self, source: ArraySource, shape: Shape, allow_missing: bool = False, allow_infinite: bool = False
    ) -> Array:
        values = self._load(source).dense
        check_values(values, allow_missing, allow_infinite)
        return self._broadcast(values, shape)

    @property
    @override
    def directory(self) -> Path:
        return self.files.resolve_path(".").resolve()

    @override
    def resolve_file(self, name: str) -> Path:
        return self.files.track_file(name)

    @override
    def read_mesh(self, name: str) -> tuple[Array, Array]:
        return self.files.read_triangles(name)

    @override
    def require_order(self, reason: str) -> None:
        if not self._is_order_specified:
            raise SpecError(
                f"{reason}, whose flattening order is ambiguous. "
                "Add `flatten: C` (row-major) or `flatten: F` (column-major, as in MATLAB)."
            )

    def _broadcast(self, values: Array, shape: Shape) -> Array:
        """Broadcast `values` to `shape`. A vector may also match any one axis, or be the flattened array."""
        if values.size == 1:
            return np.broadcast_to(values.reshape(()), shape)
        has_full_size = values.size == math.prod(shape)
        if has_full_size and squeeze_shape(values.shape) == squeeze_shape(shape):
            return np.broadcast_to(values.reshape(shape), shape)
        if values.ndim == 1 and shape.count(values.size) > 1:
            raise SpecError(
                f"a vector of {values.size} fits more than one axis of {describe_shape(shape)}. "
                "Give it as a row [[1, 2]] or a column [[1], [2]]."
            )
        if values.ndim == 1 and values.size in shape:
            values = values.reshape([length if length == values.size else 1 for length in shape])
        elif has_full_size and len(squeeze_shape(values.shape)) == 1:
            self.require_order(f"this vector stands for {describe_shape(shape)}")
            return values.reshape(shape, order=self.order)
        try:
            return np.broadcast_to(values, shape)
        except ValueError:
            raise SpecError(
                f"the value is {describe_shape(values.shape)}, which does not fit {describe_shape(shape)}. "
                "Give one number, or one for each element."
            ) from None

    def _load(self, source: ArraySource) -> LoadedArray:
        if isinstance(source, str) and source in self._inputs:
            self.used_inputs.add(source)
            return self._inputs[source]
        if isinstance(source, str):
            self._check_file_name(source)
            source = FileArray.model_construct(file=source)
        if isinstance(source, FileArray):
            is_numpy_file = source.file.lower().endswith(_NUMPY_SUFFIXES)
            loaded = LoadedArray(self.files.read_array(source), has_ambiguous_order=not is_numpy_file)
        elif isinstance(source, FormulaArray):
            loaded = self._evaluate_formula(source.formula)
        else:
            loaded = LoadedArray(convert_nested_lists(source))
        if 0 in loaded.stored.shape:
            raise SpecError("the array is empty. Give at least one number.")
        return loaded

    def _check_file_name(self, text: str) -> None:
        """Raise `SpecError` if `text`, which is not the name of an input, is evidently not a file name either."""
        if os.path.exists(self.files.resolve_path(text)) or _FILE_SUFFIX.search(text):
            return
        if text in self.unknowns:
            raise SpecError(f"'{text}' is an unknown, but this setting must be known. Give a number or an input.")
        if text == "auto":
            raise SpecError("this setting cannot be auto. Give a number. Only a std, a scale or a length can be auto.")
        if _NUMBER_AS_TEXT.fullmatch(text):
            raise SpecError(
                f"'{text}' is text. Write a number as in 0.5 or 1e-3, without quotes, and a list as [1, 2]."
            )
        fallback_hint = 'Define inputs before they are used, and write arithmetic as {formula: "..."}.'
        hint = suggest_name(text, [*self._inputs, "auto", "simulated"], fallback_hint)
        raise SpecError(f"'{text}' is neither an input nor a file. {hint}")

    def _evaluate_formula(self, text: str) -> LoadedArray:
        """Return the value of a formula that must depend on inputs only."""
        used_names: set[str] = set()
        node = parse_formula(text, _Namespace(self._inputs, self.unknowns), used_names)
        if node.value is None:
            raise SpecError("the formula uses an unknown, but this setting must be known. Use only inputs.")
        inputs = {name: self._inputs[name] for name in used_names if name in self._inputs}
        self.used_inputs.update(inputs)
        self._check_nan_origin(text, np.isnan(node.value), inputs)
        # A vector, such as a list of coordinates, has no flattening order to pass on.
        has_ambiguous_order = any(loaded.has_ambiguous_order and loaded.node.ndim > 1 for loaded in inputs.values())
        return LoadedArray(to_numpy(node), has_ambiguous_order, is_computed=True, is_mask=node.kind == "mask")

    def _check_nan_origin(self, text: str, nan_mask: Array, inputs: Mapping[str, LoadedArray]) -> None:
        """Raise `SpecError` if the formula `text` creates NaN, as opposed to propagating missing values of `inputs`."""
        if not nan_mask.any():
            return
        filled_inputs = {name: loaded.fill_missing() for name, loaded in inputs.items()}
        remaining_mask = np.isnan(np.asarray(parse_formula(text, _Namespace({}, filled_inputs, self.unknowns)).value))
        if remaining_mask.shape == nan_mask.shape:
            nan_mask = nan_mask & remaining_mask
        if nan_mask.any():
            raise SpecError(
                f"the formula gives NaN{describe_first_index(nan_mask)}. Keep each function within its domain."
            )
