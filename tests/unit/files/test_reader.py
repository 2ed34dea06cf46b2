"""The reader dispatches by extension, and reports damaged, oversized and ambiguous files."""

import json
import struct
import subprocess
import sys
import tracemalloc
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import h5py
import numpy as np
import openpyxl
import pytest
import tifffile
from PIL import Image
from scipy import io, sparse
from support.data_files import (
    MATRIX,
    PIXELS_8_BIT,
    PIXELS_16_BIT,
    SMALL_MATRIX,
    add_matlab_variable,
    assert_reads,
    create_matlab_73,
    get_read_error,
    read_array,
    write_png,
)

from bayescli.core.errors import SpecError

pytestmark = pytest.mark.usefixtures("workspace")


VALUES = np.array([[0.5, -2.25], [1.5, 400], [2.5, 0.006]])
OVERSIZED_SHAPE = (40_000, 40_000)


def build_oversized_npy_header():
    stream = BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": OVERSIZED_SHAPE})
    return stream.getvalue()


def write_oversized_files():
    Path("a.npy").write_bytes(build_oversized_npy_header())
    for name, members in {"a.npz": ["a"], "members.npz": ["format", "shape", "data"]}.items():
        with ZipFile(name, "w") as archive:
            for member in members:
                archive.writestr(f"{member}.npy", build_oversized_npy_header())
    sparse.save_npz("sparse.npz", sparse.coo_array(([1.0], ([0], [0])), shape=(10**10, 10**10)))
    cells = np.full((3, 7), 1.0, object)
    for name, value in {"a.mat": cells * 1, "field.mat": {"g": np.ones((3, 7))}, "cells.mat": {"g": cells}}.items():
        io.savemat(name, {"a": value})
        Path(name).write_bytes(
            Path(name).read_bytes().replace(struct.pack("ii", 3, 7), struct.pack("ii", *OVERSIZED_SHAPE))
        )
    for context in (create_matlab_73("new.mat"), h5py.File("a.h5", "w")):
        with context as file:
            file.create_dataset("a", OVERSIZED_SHAPE, float, chunks=(10, 10))
    write_png("a.png", PIXELS_8_BIT[0], OVERSIZED_SHAPE, 8, 0)
    tifffile.imwrite("a.tif", PIXELS_8_BIT[0], metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(OVERSIZED_SHAPE[0])
    return sorted(path.name for path in Path().iterdir())


def write_valid_files():
    values = PIXELS_16_BIT.reshape(10, 12)
    io.savemat("a.mat", {"a": {"g": values * 1j}})
    with create_matlab_73("new.mat") as file:
        add_matlab_variable(file, "a", values)
    with h5py.File("a.h5", "w") as file:
        file["a"] = values
    Image.fromarray(values).save("a.png")
    tifffile.imwrite("a.tif", values, compression="zlib")
    workbook = openpyxl.Workbook()
    workbook.active.append(values[0].tolist())
    workbook.save("a.xlsx")
    return sorted(Path().iterdir())


def test_key_selects_an_array_in_each_container_format():
    np.save("a.npy", VALUES.astype(">f4"))
    np.savez("a.npz", a=VALUES, b=[1])
    sparse.save_npz("sparse.npz", sparse.csr_array(VALUES))
    io.savemat("a.mat", {"run": {"scan": {"g": VALUES}, "name": "x"}, "small": np.uint8([[200, 100]])})
    Path("a.json").write_text(json.dumps({"run": {"g": VALUES.tolist(), "missing": [1, None]}}), "utf-8-sig")
    np.testing.assert_allclose(read_array("a.npy"), VALUES, rtol=1e-7)
    for name, key in {"a.npz": "a", "a.mat": "run.scan.g", "a.json": "run.g"}.items():
        np.testing.assert_allclose(read_array(name, key=key), VALUES, rtol=1e-7)
    io.mmwrite("sparse.mtx", sparse.csr_array(VALUES))
    for name in ("sparse.npz", "sparse.mtx"):
        np.testing.assert_allclose(read_array(name).toarray(), VALUES)
    assert (2 * read_array("a.mat", key="small")).tolist() == [[400, 200]]
    np.testing.assert_array_equal(read_array("a.json", key="run.missing"), [1, np.nan])
    np.testing.assert_array_equal(read_array("a.npz", key="a", column=1, rows=2), VALUES[:2, 1])
    with pytest.raises(SpecError, match=r"a, b\). Select one with key"):
        read_array("a.npz")
    with pytest.raises(SpecError, match="Did you mean 'scan'"):
        read_array("a.mat", key="run.scam.g")
    with pytest.raises(SpecError, match="contains text"):
        read_array("a.mat", key="run.name")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat", "a.json"])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.9])
def test_error_for_a_truncated_file_names_it(name, fraction):
    np.save("a.npy", np.ones(500))
    np.savez_compressed("a.npz", a=np.ones(500))
    io.savemat("a.mat", {"a": np.arange(500.0)}, do_compression=True)
    Path("a.json").write_text("[1, 2, 3, 4]")
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(SpecError, match=name):
        read_array(name)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_truncated_or_misnamed_binary_file_is_rejected_with_a_hint(fraction):
    for path in write_valid_files():
        content = path.read_bytes()
        assert read_array(path.name).size in (12, 120)
        path.write_bytes(content[: int(fraction * len(content))] if fraction else b"t,y\n1,2\n")
        assert "again" in get_read_error(path.name)


def test_corruption_that_the_libraries_ignore_is_detected():
    write_valid_files()
    for name, old, new in [
        ("a.mat", struct.pack("ii", 9, 960), struct.pack("ii", 99, 960)),
        ("a.png", b"x\x9c", b"x\x01"),
    ]:
        Path(name).write_bytes(Path(name).read_bytes().replace(old, new))
        assert "again" in get_read_error(name)


def test_pickled_and_oversized_npy_files_are_rejected():
    np.save("objects.npy", np.array([{}], object))
    with pytest.raises(SpecError, match="objects"):
        read_array("objects.npy")
    with Path("oversized.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(SpecError, match="limit"):
        read_array("oversized.npy")


def test_oversized_declared_shape_is_rejected_before_allocation():
    names = write_oversized_files()
    assert len(names) == 11
    tracemalloc.start()
    try:
        assert [name for name in names if "limit of" not in get_read_error(name)] == []
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_appended_arrays_are_not_dropped():
    with open("a.npy", "wb") as npy_stream, open("a.mat", "wb") as mat_stream:
        for matrix in (MATRIX, -MATRIX):
            np.save(npy_stream, matrix)
            io.savemat(mat_stream, {"v": matrix})
    Path("a.json").write_text('{"v": [1], "v": [2], "w": [3]}')
    assert "one after another" in get_read_error("a.npy")
    assert "2 arrays named 'v'" in get_read_error("a.mat")
    assert "2 arrays named 'v'" in get_read_error("a.json", key="v")
    assert_reads("a.json", [3], key="w")


def test_inapplicable_setting_is_rejected():
    Path("a.csv").write_text("1.5\n")
    np.save("a.npy", SMALL_MATRIX)
    write_valid_files()
    for name in ("a.csv", "a.npy", "a.mat", "a.h5", "a.png", "a.tif"):
        assert "Remove sheet" in get_read_error(name, sheet=0)
    assert "no separator" in get_read_error("a.xlsx", separator=";")
    assert "no keys" in get_read_error("a.xlsx", key="a")
    assert "remove the key" in get_read_error("a.png", key="a")


def test_reading_a_table_imports_no_library_of_another_format():
    Path("a.csv").write_text("1.5\n")
    script = """
import pathlib, sys
from bayescli.files import FileArray, FileStore
FileStore(pathlib.Path()).read_array(FileArray(file="a.csv"))
assert not {"h5py", "openpyxl", "PIL", "tifffile", "scipy.io"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
