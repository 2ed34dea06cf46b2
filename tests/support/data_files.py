"""Read and write data files in the working directory."""

import struct
import zlib
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy import io

from bayescli.core.errors import SpecError
from bayescli.files import FileStore
from bayescli.settings import FileArray

MATRIX = np.arange(42.0).reshape(6, 7)
SMALL_MATRIX = np.array([[0.5, -2.25, 0], [1.5, 400, 0.006]])
# Shape (rows, columns, channels), or (pages, rows, columns).
PIXELS_16_BIT = np.random.default_rng(5).integers(0, 2**16, (5, 6, 4), np.uint16)
PIXELS_8_BIT = (PIXELS_16_BIT >> 8).astype(np.uint8)
GREY_PIXELS = np.arange(30, dtype=np.uint8).reshape(5, 6)
COLOUR_PIXELS = np.dstack([GREY_PIXELS, GREY_PIXELS + 50, GREY_PIXELS + 100])


def read_array(name, **settings):
    """Return the array that `settings` select from the file `name`."""
    return FileStore(Path()).read_array(FileArray(file=name, **settings))


def assert_reads(name, expected, **settings):
    """Assert that the dense or sparse array in the file `name` equals `expected`, up to rounding errors."""
    actual = read_array(name, **settings)
    if hasattr(actual, "toarray"):
        actual = actual.toarray()
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def assert_reads_exactly(name, expected, **settings):
    """Assert that the array in the file `name` equals `expected`, and is bool, float64 or complex128 accordingly."""
    expected = np.asarray(expected)
    if expected.dtype != bool:
        expected = expected.astype(np.result_type(expected, np.float64))
    np.testing.assert_array_equal(read_array(name, **settings), expected, strict=True)


def get_read_error(name, **settings):
    """Assert that reading the file `name` raises a SpecError which names it, and return the message."""
    with pytest.raises(SpecError, match=name) as error_info:
        read_array(name, **settings)
    return error_info.value.message


def write_hdf5(name, values, attributes=()):
    """Write an HDF5 file with the single dataset `v`."""
    with h5py.File(name, "w") as file:
        file.create_dataset("v", data=values).attrs.update(attributes)


def write_matlab_hdf5(name, matrix, matlab_class="double"):
    """Write an HDF5 file whose dataset `v` has MATLAB's attributes and axis order."""
    write_hdf5(name, matrix.T, {"MATLAB_class": np.bytes_(matlab_class)})


def write_classic_netcdf(name, values, attributes=()):
    """Write a classic NetCDF file with the single variable `v`."""
    with io.netcdf_file(name, "w") as file:
        for axis, length in enumerate(values.shape):
            file.createDimension(f"axis{axis}", length)
        variable = file.createVariable("v", values.dtype, list(file.dimensions))
        variable[:] = values
        for attribute, value in dict(attributes).items():
            setattr(variable, attribute, np.float64(value) if isinstance(value, float) else value)


@contextmanager
def create_matlab_73(name):
    """Yield an open HDF5 file, and write the header of a version 7.3 MAT-file when it is closed."""
    with h5py.File(name, "w", userblock_size=512) as file:
        yield file
    with open(name, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")


def add_matlab_variable(group, name, values, matlab_class="double", **attributes):
    """Add a version 7.3 variable to `group` and return it. If `values` is None, the variable is a group."""
    node = group.create_group(name) if values is None else group.create_dataset(name, data=np.transpose(values))
    node.attrs.update({"MATLAB_class": np.bytes_(matlab_class)} | attributes)
    return node


def write_png(name, rows, shape, bit_depth, colour_type, palette=b"", is_interlaced=False):
    """Write the unfiltered scanlines `rows` as a PNG image of `shape`. Pillow writes only some pixel formats."""
    height, width = shape[:2]
    chunks = {b"IHDR": struct.pack(">IIBB2xB", width, height, bit_depth, colour_type, is_interlaced)}
    if palette:
        chunks[b"PLTE"] = palette
    chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks[b"IEND"] = b""
    with open(name, "wb") as stream:
        stream.write(b"\x89PNG\r\n\x1a\n")
        for chunk_type, data in chunks.items():
            stream.write(len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4))
