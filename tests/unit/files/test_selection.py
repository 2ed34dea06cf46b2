"""The settings `rows` and `column` select a part of an array without reading the rest."""

import tracemalloc

import h5py
import numpy as np
import pytest
from support.data_files import (
    MATRIX,
    assert_reads,
    get_read_error,
    write_classic_netcdf,
    write_hdf5,
    write_matlab_hdf5,
)

pytestmark = pytest.mark.usefixtures("workspace")


WRITERS = {
    "c.npy": np.save,
    "f.npy": lambda name, matrix: np.save(name, np.asfortranarray(matrix)),
    "a.h5": lambda name, matrix: write_hdf5(name, matrix),
    "matlab.h5": write_matlab_hdf5,
    "a.nc": lambda name, matrix: write_classic_netcdf(name, matrix),
    "a.npz": np.savez,
}


@pytest.mark.parametrize("name", WRITERS)
def test_selection_equals_numpy_indexing(name):
    WRITERS[name](name, MATRIX)
    assert_reads(name, MATRIX[:, 3], column=3)
    assert_reads(name, MATRIX[:4, [5, 0, 5]], column=[5, 0, 5], rows=4)
    assert_reads(name, MATRIX[:2], rows=2)
    assert "no column 7" in get_read_error(name, column=7)
    assert "fewer than 7 rows" in get_read_error(name, rows=7)
    WRITERS[name](name, MATRIX[:1])
    assert_reads(name, MATRIX[:1, :3].T, rows=3)
    WRITERS[name](name, MATRIX.reshape(3, 2, 7))
    assert_reads(name, MATRIX.reshape(3, 2, 7)[:2], rows=2)


def test_column_of_an_oversized_array_is_read_in_bounded_memory():
    shape = (30_000, 20_000)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", shape, "u1", chunks=(100, 100))[:3, 5] = 1, 2, 3
    np.lib.format.open_memmap("a.npy", "w+", "u1", shape)[:3, 5] = 1, 2, 3
    tracemalloc.start()
    try:
        for name in ("a.h5", "a.npy"):
            assert_reads(name, np.pad([1, 2, 3], (0, 997)), column=5, rows=1000)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
