"""The base class and field types of the blocks of a spec, and the context in which a block is built."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator
from pydantic_core import PydanticCustomError

from bayescli.core.arrays import Array, Order, Shape, describe_first_index, describe_shape
from bayescli.core.errors import SpecError, quote_value
from bayescli.core.suggestions import suggest_term
from bayescli.geometry.grid import Grid
from bayescli.graph import Node
from bayescli.linalg.operators import SparseArray

# The number of valid keys that an error message lists as examples.
_MAX_EXAMPLE_KEY_COUNT = 6


def build_validation_error(message: str, *key: str | int) -> PydanticCustomError:
    """Return an error for a validator to raise. It refers to the validated value, or to `key` within that value."""
    return PydanticCustomError("spec", "{message}", {"message": message, "key": key})


class Settings(BaseModel):
    """A mapping in the spec. No value is coerced, and an unknown key is an error that suggests the nearest key."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, mapping: object) -> object:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(mapping, dict):
            examples = ", ".join(keys[:_MAX_EXAMPLE_KEY_COUNT])
            raise build_validation_error(
                f"expected a mapping with keys such as {examples}, not {quote_value(mapping)}."
            )
        for key, value in mapping.items():
            if key not in keys:
                hint = _explain_syntax_error(key, value) or suggest_term(key, keys)
                raise build_validation_error(f"unknown key '{key}'. {hint}", key)
            if value is None:
                raise build_validation_error("this key has no value. Give it one, or remove it.", key)
        return mapping


def _explain_syntax_error(key: str, value: object) -> str | None:
    """Return a hint if `key` looks like a typo inside braces, which YAML reads as a key without a value."""
    if value is not None or key.isidentifier():
        return None
    if ":" in key:
        return "Put a space after the colon."
    return "Write decimals with a point, and put a formula that has commas in quotes."


def _convert_integral_float(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


NonNegativeInt = Annotated[int, BeforeValidator(_convert_integral_float), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_convert_integral_float), Field(ge=1)]
PositiveFloat = Annotated[float, Field(gt=0)]


def validate_item(key: str | int, validate: Callable[[object], Any], value: object) -> Any:
    """Return `validate(value)` for an item of a list or a mapping, and prefix `key` to the location of any error."""
    return _get_deferring_adapter().validate_python({key: partial(validate, value)})[key]


@cache
def _get_deferring_adapter() -> TypeAdapter[Any]:
    """Return the adapter that calls each value of a mapping, and prefixes its key to any error. It is slow to build."""
    return TypeAdapter(dict[Any, Annotated[Any, PlainValidator(lambda validate: validate())]])


def allow_list(validate: Callable[[object], Any]) -> Callable[[object], Any]:
    """Return a validator that applies `validate` to a single value, or to each item of a nonempty list."""

    def validate_items(value: object) -> Any:
        if isinstance(value, list) and value:
            return [validate_item(index, validate, item) for index, item in enumerate(value)]
        return validate(value)

    return validate_items


def build_type_validator(registry: Mapping[str, str]) -> Callable[[object], Any]:
    """Return a validator that selects a `Settings` class by the key `type`, or by a bare type name.

    `registry` maps each type name to "module:Class". Only the module of the selected class is imported.
    """

    def validate(value: object) -> Any:
        mapping = {"type": value} if isinstance(value, str) else value
        if not isinstance(mapping, dict) or "type" not in mapping:
            raise build_validation_error(f"expected a mapping with a type, one of: {', '.join(registry)}.")
        type_name = str(mapping["type"]).lower()
        if type_name not in registry:
            message = f"unknown type {quote_value(mapping['type'])}. {suggest_term(type_name, registry)}"
            raise build_validation_error(message, "type")
        return resolve_name(registry[type_name]).model_validate(mapping | {"type": type_name})

    return validate


def _convert_number_to_text(value: object) -> object:
    return repr(value) if type(value) in (int, float) else value


Formula = Annotated[str, BeforeValidator(_convert_number_to_text)]


class FormulaArray(Settings):
    """An array that is computed by a formula."""

    formula: Formula
    """A formula of the inputs. In a setting that may depend on unknowns, it may use the unknowns too."""


def _validate_columns(value: object) -> object:
    columns = value if isinstance(value, list) else [value]
    if not columns or not all(type(column) is str or (type(column) is int and column >= 0) for column in columns):
        raise build_validation_error(
            f"expected a name, a zero-based index, or a list of them, not {quote_value(value)}."
        )
    return value


def _normalise_separator(value: object) -> object:
    return {"\t": "tab", " ": "space"}.get(value, value) if isinstance(value, str) else value


class FileArray(Settings):
    """A part of a file: the array with a `key`, or columns of a text table or of a `sheet` of a workbook."""

    file: str
    """The path of the file, relative to the spec. Its extension determines the [format](files.md#formats)."""
    key: str | None = None
    """The name of the array in a file that holds several. Dots select members of structs, groups and objects."""
    sheet: str | NonNegativeInt | None = None
    """The sheet of a [workbook](tables.md#workbooks): a case-insensitive name, or a zero-based index. It may be omitted
    if only one visible sheet holds numbers.
    """
    column: Annotated[str | int | list[str | int] | None, PlainValidator(_validate_columns)] = None
    """The columns to read: a name, a zero-based index, or a list of them. By default all columns are read."""
    skip: NonNegativeInt | None = None
    """The number of leading lines to skip, including blank ones."""
    first_line: PositiveInt | None = None
    """The line of the table's first row, numbered from 1 as in messages. Column names are searched for above it. By
    default it is [inferred](tables.md#ambiguous-tables).
    """
    rows: PositiveInt | None = None
    """The number of rows to read. By default all rows are read."""
    comment: Literal["#", "%", "//", "none"] | None = None
    """The only prefix that starts a comment line in a table. By default all three prefixes do."""
    empty_rows: Literal["skip", "missing"] | None = None
    """Whether a row of empty cells is a separator to `skip`, or a row of `missing` values. `rows` does not count it. By
    default it is skipped, unless that [may shift the later rows](tables.md#ambiguous-tables).
    """
    separator: Annotated[Literal[",", ";", "|", "tab", "space"] | None, BeforeValidator(_normalise_separator)] = None
    """The delimiter between the cells of a [text table](tables.md#text-tables). By default it is the one that parses
    the file best.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a table. By default it is the one that is consistent with the numbers."""


def validate_array_source(value: object) -> object:
    """Return `value` as an `ArraySource`, converting a mapping to a `FormulaArray` or a `FileArray`."""
    if isinstance(value, dict):
        return (FormulaArray if "formula" in value else FileArray).model_validate(value)
    if isinstance(value, bool) or not isinstance(value, int | float | str | list):
        raise build_validation_error(
            f"expected a number, a list, an input's name, a file or a formula, not {quote_value(value)}."
        )
    return value


ArraySource = float | str | list[Any] | FileArray | FormulaArray
ArraySetting = Annotated[ArraySource, PlainValidator(validate_array_source)]


def require_positive(values: Array) -> Array:
    """Return `values`, or raise a `SpecError` if any of them is not positive."""
    if values.min() <= 0:
        is_invalid = values <= 0
        location = "" if is_invalid.all() else describe_first_index(is_invalid)
        raise SpecError(f"the value is {values[is_invalid][0]:g}{location}. Give a value above 0.")
    return values


def require_positive_scalar(values: Array) -> float:
    """Return the only element of `values`, or raise a `SpecError` if there are several or it is not positive."""
    if values.size != 1:
        raise SpecError(
            f"the value is {describe_shape(values.shape)}, but this setting scales all elements. Give a single number."
        )
    return require_positive(values).item()


def broadcast_to_axes(values: Array, axis_count: int, allow_zero: bool = False) -> Array:
    """Return one positive number for each axis, from `values` that hold one for all axes or one for each."""
    if values.ndim > 1 or values.size not in (1, axis_count):
        raise SpecError(
            f"the value is {describe_shape(values.shape)}. Give one number, or one for each of the {axis_count} axes."
        )
    if not (allow_zero and values.min() == 0):
        require_positive(values)
    return np.broadcast_to(values, axis_count)


class BuildContext(Protocol):
    """The inputs, unknowns and files of a spec, as forward models and distributions access them."""

    # The order in which the matrices of the spec flatten arrays.
    order: Order

    def read_array(self, source: ArraySource, squeeze: bool = True, allow_missing: bool = False) -> Array:
        """Return the values of `source`.

        With `squeeze`, a single row or column becomes a vector. With `allow_missing`, the values may include NaN.
        """

    def read_matrix(
        self, source: ArraySource, *operand_shapes: Shape, allow_missing: bool = False, require_real: bool = True
    ) -> Array | SparseArray:
        """Return a matrix that acts on flattened unknowns of the shapes `operand_shapes`."""

    def read_broadcast_array(
        self, source: ArraySource, shape: Shape, allow_missing: bool = False, allow_infinite: bool = False
    ) -> Array:
        """Return the values of `source`, broadcast to `shape`."""

    def build_dependent_node(self, source: ArraySource, prediction: Node | None) -> Node | None:
        """Return the graph of a setting that depends on an unknown or on `prediction` (as `h`), or else None."""

    def get_named_nodes(self) -> dict[str, Node]:
        """Return the graph of each input and each unknown, by name."""

    def get_trial_values(self, name: str) -> Array:
        """Return a few flattened values of an unknown within its bounds. The first is its start, if it has one."""

    def get_bounds(self, name: str) -> tuple[Array, Array]:
        """Return the lower and upper bounds of an unknown, in its shape."""

    @property
    def directory(self) -> Path:
        """The directory of the spec."""

    def resolve_file(self, name: str) -> Path:
        """Return the path of a file that the spec names, and record that the result depends on it."""

    def read_mesh(self, name: str) -> tuple[Array, Array]:
        """Return the nodes and the triangles of a mesh file."""

    def get_grid(self, unknown: Node) -> Grid:
        """Return the grid on which the elements of `unknown` lie."""

    def parse_formula(self, text: str, /, *shadowing_names: str, **extra_nodes: Node) -> Node:
        """Return the graph of a formula of the inputs, the unknowns and `extra_nodes`.

        Only the extra nodes in `shadowing_names` may have the name of an input.
        """

    def get_unknown(self, name: str | None) -> Node:
        """Return the variable of the unknown `name`, or of the first unknown if `name` is None."""

    def list_input_shapes(self) -> list[Shape]:
        """Return the shape of each input."""

    def require_order(self, reason: str) -> None:
        """Raise a `SpecError` that gives `reason`, unless the spec sets `flatten`."""
