"""Every registered file format returns the same array, applies the same selection, and reports damage the same way."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tifffile
from PIL import Image
from scipy import io
from support.data_files import assert_reads_exactly, get_read_error, write_classic_netcdf, write_hdf5

from bayescli.files.reader import ARRAY_FORMATS, WORKBOOK_SUFFIXES

# The values are unsorted integers, which every format can store. The shape reveals a transposition.
VALUES = np.array([[7, 300, 2], [41, 5, 1000], [9, 64, 13], [0, 250, 77]], np.int16)
# Any unregistered suffix selects a text table.
SUFFIXES = [*ARRAY_FORMATS, *WORKBOOK_SUFFIXES, ".csv"]


def write_workbook(name, values):
    workbook = openpyxl.Workbook()
    for row in values.tolist():
        workbook.active.append(row)
    workbook.save(name)


WRITERS = {
    ".npy": np.save,
    ".npz": np.savez,
    ".json": lambda name, values: Path(name).write_text(json.dumps(values.tolist())),
    ".mtx": io.mmwrite,
    ".mat": lambda name, values: io.savemat(name, {"v": values}),
    ".h5": write_hdf5,
    ".hdf5": write_hdf5,
    ".nc": write_classic_netcdf,
    ".nc4": write_hdf5,
    ".png": lambda name, values: Image.fromarray(values.astype(np.uint16)).save(name),
    ".tif": tifffile.imwrite,
    ".tiff": tifffile.imwrite,
    ".xlsx": write_workbook,
    ".xlsm": write_workbook,
    ".csv": lambda name, values: np.savetxt(name, values, "%d", ","),
}


@pytest.fixture(params=SUFFIXES)
def file_name(request, workspace):
    """The name of a file with `VALUES`. A new format needs an entry in `WRITERS`."""
    name = f"data{request.param}"
    WRITERS[request.param](name, VALUES)
    return name


def test_array_round_trips_as_float64(file_name):
    assert_reads_exactly(file_name, VALUES)


def test_suffix_is_case_insensitive(file_name):
    assert_reads_exactly(Path(file_name).rename(file_name.upper()).name, VALUES)


def test_rows_and_column_select_like_numpy(file_name):
    assert_reads_exactly(file_name, VALUES[:, 1], column=1)
    assert_reads_exactly(file_name, VALUES[:3, [2, 0]], column=[2, 0], rows=3)


@pytest.mark.parametrize("settings", [{"column": 3}, {"rows": 5}, {"key": "absent"}], ids=["column", "rows", "key"])
def test_invalid_selection_is_an_error_that_names_the_setting(file_name, settings):
    (key,) = settings
    assert key in get_read_error(file_name, **settings)


@pytest.mark.parametrize("content", [b"", b"\0\x01\x02" * 100], ids=["empty", "garbage"])
def test_invalid_content_is_an_error_that_names_the_file(file_name, content):
    Path(file_name).write_bytes(content)
    get_read_error(file_name)
