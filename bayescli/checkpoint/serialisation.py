"""Conversion between typed records and the trees that a checkpoint stores.

A record is stored as `{"@type": tag, key: value, ...}`. Its tag and keys are string literals in its declaration, so
renaming a class or an attribute does not change the format:

    @serialisable("random_walk")
    @dataclass
    class RandomWalk(TargetKernel):
        scale: Annotated[float, Stored("scale")]

Changing a tag or a key needs a new `FORMAT_VERSION` and a step in `migration`. A new field with a default does not.
Only registered types are ever constructed from a file.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, get_type_hints

import numpy as np

# Nested dictionaries and lists of arrays and JSON scalars.
type Tree = Any
# Objects that are rebuilt from the spec, such as a target density, by the name that stands for each in a tree.
type References = Mapping[str, object]

NO_REFERENCES: References = {}
TYPE_KEY = "@type"
REFERENCE_KEY = "@reference"


@dataclasses.dataclass(frozen=True)
class Stored:
    """The annotation that gives a dataclass field its `key` in a checkpoint.

    With `is_encoded`, the field holds a tree that its owner encodes and decodes.
    """

    key: str
    is_encoded: bool = False


@dataclasses.dataclass(frozen=True)
class RecordCodec:
    """The conversion of one type to and from a dictionary of encoded fields."""

    tag: str
    record_type: type
    encode_fields: Callable[[Any, References], dict[str, Tree]]
    decode_fields: Callable[[dict[str, Tree], References], Any]


CODECS_BY_TAG: dict[str, RecordCodec] = {}
_CODECS_BY_TYPE: dict[type, RecordCodec] = {}


def serialisable[T: type](tag: str) -> Callable[[T], T]:  # naming: allow
    """Register the decorated dataclass under `tag`. Each constructor field must be annotated with `Stored`."""

    def decorator(record_type: T) -> T:
        def encode_fields(record: Any, references: References) -> dict[str, Tree]:
            fields = {}
            for name, stored in get_stored_fields(record_type).items():
                value = getattr(record, name)
                fields[stored.key] = value if stored.is_encoded else encode(value, references)
            return fields

        def decode_fields(fields: dict[str, Tree], references: References) -> Any:
            arguments = {}
            for name, stored in get_stored_fields(record_type).items():
                if stored.key in fields:
                    tree = fields[stored.key]
                    arguments[name] = tree if stored.is_encoded else decode(tree, references)
            return record_type(**arguments)

        _add_codec(RecordCodec(tag, record_type, encode_fields, decode_fields))
        return record_type

    return decorator


def register_type[T](
    tag: str, record_type: type[T], to_fields: Callable[[T], dict[str, Any]], from_fields: Callable[[dict[str, Any]], T]
) -> None:
    """Register under `tag` a type that cannot use `serialisable`, because a lower layer defines it."""
    _add_codec(
        RecordCodec(
            tag,
            record_type,
            lambda record, references: encode(to_fields(record), references),
            lambda fields, references: from_fields(decode(fields, references)),
        )
    )


def _add_codec(codec: RecordCodec) -> None:
    if codec.tag in CODECS_BY_TAG:
        raise ValueError(f"The checkpoint tag {codec.tag!r} is already registered.")
    CODECS_BY_TAG[codec.tag] = codec
    _CODECS_BY_TYPE[codec.record_type] = codec


@cache
def get_stored_fields(record_type: type) -> dict[str, Stored]:
    """Return the `Stored` annotation of each constructor field of a dataclass, by attribute name."""
    hints = get_type_hints(record_type, include_extras=True)
    stored_fields = {}
    for field in dataclasses.fields(record_type):
        if not field.init:
            continue
        annotations = [item for item in getattr(hints[field.name], "__metadata__", ()) if isinstance(item, Stored)]
        if not annotations:
            raise TypeError(f"The field {record_type.__name__}.{field.name} needs a `Stored` annotation.")
        stored_fields[field.name] = annotations[0]
    return stored_fields


def get_tag(record: object) -> str:
    """Return the tag under which the type of `record` is registered."""
    return _get_codec(record).tag


def _get_codec(record: object) -> RecordCodec:
    if type(record) not in _CODECS_BY_TYPE:
        raise TypeError(f"{type(record).__name__} cannot be stored in a checkpoint. Decorate it with `serialisable`.")
    return _CODECS_BY_TYPE[type(record)]


def encode(value: Any, references: References = NO_REFERENCES) -> Tree:
    """Convert `value` to a tree, with the names of `references` in place of those objects.

    Arrays are made C-contiguous, as they are after loading. Those that already are contiguous are not copied.
    """
    if value is None or isinstance(value, str | int | float | np.generic):
        return value
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    if isinstance(value, list | tuple):
        return [encode(item, references) for item in value]
    if isinstance(value, dict):
        return {key: encode(item, references) for key, item in value.items()}
    for name, referent in references.items():
        if value is referent:
            return {REFERENCE_KEY: name}
    codec = _get_codec(value)
    return {TYPE_KEY: codec.tag} | codec.encode_fields(value, references)


def decode(tree: Tree, references: References = NO_REFERENCES) -> Any:
    """Invert `encode`. The modules that register the types in `tree` must have been imported."""
    if isinstance(tree, list):
        return [decode(item, references) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if REFERENCE_KEY in tree:
        return references[tree[REFERENCE_KEY]]
    fields = {key: item for key, item in tree.items() if key != TYPE_KEY}
    if TYPE_KEY in tree:
        return CODECS_BY_TAG[tree[TYPE_KEY]].decode_fields(fields, references)
    return {key: decode(item, references) for key, item in fields.items()}
