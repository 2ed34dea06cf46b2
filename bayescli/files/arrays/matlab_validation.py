"""A streaming parser that lists and validates the variables of a level 5 MAT-file before SciPy loads one.

SciPy allocates whatever size the fields of a struct declare, and crashes on a data element of the wrong type. Its
`whosmat` fails on any file that contains a string, a table or a date. The layout and the codes below are those of
MathWorks' "MAT-File Format": a variable is a sequence of data elements, each with a tag of its type and its length.
"""

import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from bayescli.core.limits import check_shape

_HEADER_BYTES = 128
_TAG_BYTES = 8
_WORD_BYTES = 4
# A small data element stores its length in the upper 16 bits of its type, and its data in the rest of the tag.
_SMALL_LENGTH_SHIFT = 16
_SMALL_TYPE_MASK = 0xFFFF

# The types of data elements.
_MATRIX_TYPE = 14
_COMPRESSED_TYPE = 15
_PRIMITIVE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}

# The array flags, whose lowest byte is the class of the array.
_CLASS_MASK = 0xFF
_COMPLEX_FLAG = 0x800
_LOGICAL_FLAG = 0x200
# These are the cell array, the struct and the object.
_CONTAINER_CLASSES = {1, 2, 3}
_SPARSE_CLASS = 5
_NUMERIC_CLASSES = {_SPARSE_CLASS, *range(6, 16)}
_OPAQUE_CLASS = 17

# The file is read and decompressed in blocks of this size.
_BLOCK_BYTES = 2**14
# Only this much of a data element is retained, which covers the flags, the dimensions and the name.
_MAX_RETAINED_BYTES = 2**12


def list_variables(path: Path) -> list[tuple[str, int]]:
    """Return the name and the file offset of every variable."""
    variables = []
    file_size = path.stat().st_size
    with path.open("rb") as file:
        byte_order = _read_byte_order(file)
        offset = _HEADER_BYTES
        while offset < file_size:
            stream = _VariableStream(file, byte_order, offset)
            variables.append((stream.read_name(), offset))
            offset = stream.end_offset
    return variables


def validate_variable(path: Path, offset: int) -> bool:
    """Check the element types and the declared shapes of the variable at `offset`, and raise if one is invalid.

    Return whether the variable contains a logical array.
    """
    with path.open("rb") as file:
        stream = _VariableStream(file, _read_byte_order(file), offset)
        stream.validate_array(stream.byte_count)
    return stream.has_logical


def _read_byte_order(file: io.BufferedReader) -> str:
    return "<" if file.read(_HEADER_BYTES).endswith(b"IM") else ">"


def _pad_length(byte_count: int) -> int:
    """Round `byte_count` up to the alignment of data elements."""
    return byte_count + -byte_count % _TAG_BYTES


class _VariableStream:
    """The bytes of one variable, decompressed only as far as they are read."""

    def __init__(self, file: io.BufferedReader, byte_order: str, offset: int) -> None:
        self._file = file
        self._byte_order = byte_order
        self._buffer = memoryview(b"")
        self.has_logical = False
        file.seek(offset)
        element_type, self.byte_count = self._unpack_words(file.read(_TAG_BYTES))
        self.end_offset = offset + _TAG_BYTES + self.byte_count
        self._decompressor = zlib.decompressobj() if element_type == _COMPRESSED_TYPE else None
        if self._decompressor:
            _, self.byte_count = self._unpack_words(self._consume(_TAG_BYTES))

    def read_name(self) -> str:
        """Read the name, which follows the flags and the dimensions. An opaque object has no dimensions."""
        flags, _ = self._unpack_words(self._read_element())
        if flags & _CLASS_MASK != _OPAQUE_CLASS:
            self._read_element()
        return self._read_element().decode("latin-1")

    def validate_array(self, byte_count: int, is_last: bool = True) -> None:
        """Validate the array in the next `byte_count` bytes. If it `is_last`, its final element is not decompressed."""
        flags = 0
        element_count = 0
        remaining_bytes = byte_count
        while remaining_bytes > 0:
            element_type, length = self._read_tag()
            remaining_bytes -= _TAG_BYTES + _pad_length(length)
            element_count += 1
            array_class = flags & _CLASS_MASK
            is_final_element = is_last and remaining_bytes <= 0
            if element_type == _MATRIX_TYPE and array_class not in _NUMERIC_CLASSES:
                self.validate_array(length, is_final_element)
                continue
            if element_type not in _PRIMITIVE_TYPES:
                raise ValueError("it is damaged")
            if is_final_element and element_count > 2:
                break
            words = self._read_words(length)
            if element_count == 1:
                flags = words[0]
                self.has_logical |= bool(flags & _LOGICAL_FLAG)
            elif element_count == 2 and array_class != _OPAQUE_CLASS:
                _check_dimensions(words, array_class, remaining_bytes)
        if flags & _CLASS_MASK in _NUMERIC_CLASSES and element_count < _count_required_elements(flags):
            raise ValueError("it is damaged")

    def _unpack_words(self, data: bytes) -> tuple[int, int]:
        return struct.unpack(f"{self._byte_order}II", data)

    def _read_tag(self) -> tuple[int, int]:
        """Return the type of the next data element and the number of data bytes after its tag."""
        element_type, length = self._unpack_words(self._consume(_TAG_BYTES))
        if element_type >> _SMALL_LENGTH_SHIFT:
            return element_type & _SMALL_TYPE_MASK, 0
        return element_type, length

    def _read_element(self) -> bytes:
        """Return the data of the next data element."""
        tag = self._consume(_TAG_BYTES)
        element_type, length = self._unpack_words(tag)
        small_length = element_type >> _SMALL_LENGTH_SHIFT
        if small_length:
            return tag[_WORD_BYTES : _WORD_BYTES + small_length]
        return self._consume(_pad_length(length))[:length]

    def _read_words(self, length: int) -> list[int]:
        """Consume element data of `length` bytes, and return their leading 32-bit words."""
        data = self._consume(_pad_length(length))[: length // _WORD_BYTES * _WORD_BYTES]
        return np.frombuffer(data, f"{self._byte_order}u4").tolist()

    def _consume(self, byte_count: int) -> bytes:
        """Advance by `byte_count` bytes, and return the first `_MAX_RETAINED_BYTES` of them."""
        retained = b""
        while byte_count:
            if not self._buffer:
                block = self._file.read(_BLOCK_BYTES)
                if not block:
                    raise EOFError("it is truncated")
                self._buffer = memoryview(self._decompressor.decompress(block) if self._decompressor else block)
            chunk = self._buffer[:byte_count]
            self._buffer = self._buffer[byte_count:]
            retained += chunk[: _MAX_RETAINED_BYTES - len(retained)]
            byte_count -= len(chunk)
        return retained


def _check_dimensions(dimensions: list[int], array_class: int, remaining_bytes: int) -> None:
    check_shape((max(dimensions),) if array_class == _SPARSE_CLASS else tuple(dimensions))
    if array_class in _CONTAINER_CLASSES and math.prod(dimensions) > remaining_bytes:
        raise ValueError("it is damaged")


def _count_required_elements(flags: int) -> int:
    """Return the number of data elements of a numeric array with `flags`."""
    elements = ["flags", "dimensions", "name", "real part"]
    if flags & _COMPLEX_FLAG:
        elements.append("imaginary part")
    if flags & _CLASS_MASK == _SPARSE_CLASS:
        elements += ["row indices", "column pointers"]
    return len(elements)
