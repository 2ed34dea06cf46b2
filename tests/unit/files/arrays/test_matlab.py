"""MAT-files of every version give the arrays that MATLAB saved."""

import struct
from pathlib import Path

import numpy as np
import pytest
from scipy import io
from support.data_files import (
    MATRIX,
    PIXELS_16_BIT,
    SMALL_MATRIX,
    add_matlab_variable,
    assert_reads,
    assert_reads_exactly,
    create_matlab_73,
    get_read_error,
    read_array,
    write_matlab_hdf5,
)

pytestmark = pytest.mark.usefixtures("workspace")


def test_version_7_3_gives_numeric_classes_and_rejects_others():
    with create_matlab_73("a.mat") as file:
        file.create_group("#refs#")
        run = add_matlab_variable(file, "run", None, "struct")
        add_matlab_variable(run, "cube", PIXELS_16_BIT, "uint16")
        add_matlab_variable(run, "z", np.rec.fromarrays([SMALL_MATRIX, -2 * SMALL_MATRIX], names="real,imag"))
        add_matlab_variable(run, "mask", np.uint8(SMALL_MATRIX > 0), "logical")
        add_matlab_variable(run, "name", np.uint16([[104, 105]]), "char")
        add_matlab_variable(run, "when", np.uint32([[3707764736, 2, 1]]), "datetime")
        add_matlab_variable(run, "none", np.uint64([0, 3]), MATLAB_empty=1)
        matrix = add_matlab_variable(run, "K", None, MATLAB_sparse=np.uint64(3))
        matrix.update({"data": [7.0, 8], "ir": np.uint64([2, 0]), "jc": np.uint64([0, 1, 2])})
        add_matlab_variable(run, "zeros", None, MATLAB_sparse=np.uint64(1))["jc"] = np.uint64([0, 0, 0])
    assert_reads_exactly("a.mat", PIXELS_16_BIT, key="run.cube")
    assert_reads_exactly("a.mat", SMALL_MATRIX * (1 - 2j), key="run.z")
    assert_reads_exactly("a.mat", SMALL_MATRIX > 0, key="run.mask")
    assert read_array("a.mat", key="run.K").toarray().tolist() == [[0, 8], [0, 0], [7, 0]]
    assert read_array("a.mat", key="run.zeros").toarray().tolist() == [[0, 0]]
    assert read_array("a.mat", key="run.none").size == 0
    assert "char" in get_read_error("a.mat", key="run.name")
    assert "datetime" in get_read_error("a.mat", key="run.when")
    assert "8 arrays" in get_read_error("a.mat")


@pytest.mark.parametrize("name", ["testhdf5_7.4_GLNX86.mat", "testdouble_7.4_GLNX86.mat", "testdouble_6.1_SOL2.mat"])
def test_files_written_by_matlab_are_read(name):
    path = Path(io.matlab.__file__).parent / "tests" / "data" / name
    if not path.exists():
        pytest.skip("SciPy is installed without its tests")
    np.testing.assert_allclose(read_array(str(path)), [np.arange(9) * np.pi / 4], strict=True)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_array_is_read_from_a_file_that_contains_an_object(is_compressed):
    def pack_element(element_type, content):
        return struct.pack("<II", element_type, len(content)) + content + bytes(-len(content) % 8)

    def pack_array(array_class, *parts):
        return pack_element(14, pack_element(6, struct.pack("<II", array_class, 0)) + b"".join(parts))

    scalar_elements = pack_element(5, struct.pack("<ii", 1, 1)), pack_element(1, b""), pack_element(6, bytes(4))
    string_object = pack_array(
        17, *(pack_element(1, word) for word in (b"label", b"MCOS", b"string")), pack_array(13, *scalar_elements)
    )
    io.savemat("a.mat", {"g": SMALL_MATRIX, "long" * 100: 2 * SMALL_MATRIX}, do_compression=is_compressed)
    content = Path("a.mat").read_bytes()
    Path("a.mat").write_bytes(content[:128] + string_object + content[128:] + pack_array(13, *scalar_elements))
    assert_reads_exactly("a.mat", SMALL_MATRIX, key="g")
    assert_reads_exactly("a.mat", 2 * SMALL_MATRIX, key="long" * 100)
    assert "a string, a table" in get_read_error("a.mat", key="label")
    assert "3 arrays" in get_read_error("a.mat")


def test_logical_array_is_boolean():
    mask = MATRIX > 9
    np.save("a.npy", mask)
    io.savemat("a.mat", {"run": {"mask": mask, "z": MATRIX * 1j, "bytes": np.uint8(mask)}})
    write_matlab_hdf5("a.h5", np.uint8(mask), "logical")
    np.testing.assert_array_equal(read_array("a.mat", key="run.mask"), read_array("a.npy"), strict=True)
    np.testing.assert_array_equal(read_array("a.h5"), read_array("a.npy"), strict=True)
    assert read_array("a.mat", key="run.bytes").dtype == float
    assert_reads("a.mat", MATRIX * 1j, key="run.z")


def test_version_4_with_vax_numbers_is_rejected():
    io.savemat("a.mat", {"v": MATRIX}, format="4")
    Path("a.mat").write_bytes((2000).to_bytes(4, "little") + Path("a.mat").read_bytes()[4:])
    assert "VAX" in get_read_error("a.mat")
