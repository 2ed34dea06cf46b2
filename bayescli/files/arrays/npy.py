"""Readers for NumPy's NPY and NPZ files. They never load a pickle."""

import io
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy_format

from bayescli.core.arrays import Array, Shape, iter_blocks
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.files.conversion import check_numeric, convert_array
from bayescli.files.keys import check_no_key, check_unique, select_name
from bayescli.files.selection import Index, get_selected_shape, read_selection, select_part
from bayescli.settings import FileArray

# `scipy.sparse.save_npz` writes these members for every sparse format.
_SPARSE_MEMBER_NAMES = {"format", "shape", "data"}


@dataclass(frozen=True)
class _NpyHeader:
    shape: Shape
    is_fortran_order: bool
    dtype: np.dtype[Any]
    data_offset: int


def read_npy(path: Path, source: FileArray) -> Array:
    """Return the part of the array that `source` selects, without reading the rest."""
    with path.open("rb") as stream:
        header = _read_header(stream)
        check_no_key(source.key)
        check_numeric(header.dtype)
        return read_selection(source, header.shape, partial(_read_index, stream, header))


def read_npz(path: Path, source: FileArray) -> Array:
    """Return the member that `source` selects, or the SciPy sparse matrix that the archive stores."""
    with ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        if source.key is None and members.keys() >= _SPARSE_MEMBER_NAMES:
            from scipy import sparse

            for member in members.values():
                with archive.open(member) as stream:
                    check_shape(_read_header(stream).shape)
            return select_part(source, convert_array(sparse.load_npz(path)))
        member = members[select_name(members, source.key)]
        check_unique(member, archive.namelist())
        with archive.open(member) as stream:
            header = _read_header(stream)
            check_numeric(header.dtype)
            check_shape(header.shape)
            array = npy_format.read_array(stream, allow_pickle=False)
            # The CRC is verified only at the end of the member, which is not reached if the header's shape is damaged.
            if stream.read(1):
                raise ValueError("it is damaged")
        return select_part(source, convert_array(array))


def _read_header(stream: IO[bytes]) -> _NpyHeader:
    """Return the header of the NPY file in `stream`, and rewind the stream."""
    if npy_format.read_magic(stream) == (1, 0):
        shape, is_fortran_order, dtype = npy_format.read_array_header_1_0(stream)
    else:
        shape, is_fortran_order, dtype = npy_format.read_array_header_2_0(stream)
    header = _NpyHeader(shape, is_fortran_order, dtype, stream.tell())
    stream.seek(0)
    return header


def _read_index(stream: IO[bytes], header: _NpyHeader, index: Index) -> Array:
    data_end = header.data_offset + math.prod(header.shape) * header.dtype.itemsize
    if stream.seek(0, io.SEEK_END) < data_end:
        raise EOFError("it is truncated")
    stream.seek(data_end)
    if stream.read(len(npy_format.MAGIC_PREFIX)) == npy_format.MAGIC_PREFIX:
        raise SpecError("several arrays were saved one after another. Concatenate them, or save them as .npz.")
    if get_selected_shape(index) == header.shape:
        stream.seek(0)
        return convert_array(npy_format.read_array(stream, allow_pickle=False))
    if header.is_fortran_order:
        return convert_array(_read_row_blocks(stream, header, header.shape[::-1], index[::-1]).T)
    return convert_array(_read_row_blocks(stream, header, header.shape, index))


def _read_row_blocks(stream: IO[bytes], header: _NpyHeader, shape: Shape, index: Index) -> Array:
    """Read `index` of a row-major array of `shape`, mapping one block of rows at a time to bound the address space."""
    row_size = math.prod(shape[1:])
    if isinstance(index[0], slice):
        row_slices = list(iter_blocks(index[0].stop, row_size))
    else:
        row_slices = [slice(row, row + 1) for row in index[0]]
    parts = []
    for rows in row_slices:
        offset = header.data_offset + rows.start * row_size * header.dtype.itemsize
        block = np.memmap(stream, header.dtype, "r", offset, (rows.stop - rows.start, *shape[1:]))
        parts.append(np.array(block[:, *index[1:]]))
    return np.concatenate(parts)
