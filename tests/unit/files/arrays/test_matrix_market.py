"""Matrix Market files give the matrices that the format defines, and invalid ones are rejected."""

from pathlib import Path

import numpy as np
import pytest
from scipy import io, sparse
from support.data_files import MATRIX, assert_reads, assert_reads_exactly, get_read_error, read_array

pytestmark = pytest.mark.usefixtures("workspace")


def test_every_number_is_parsed_in_full():
    def write_matrix(matrix_type, text):
        Path("a.mtx").write_text(f"%%MatrixMarket matrix {matrix_type}\n% saved, by hand\n{text}")

    write_matrix("coordinate real general", "1 2 2\n1 1 1.5D+02\n1 2 -25d-2\n")
    assert read_array("a.mtx").toarray().tolist() == [[150, -0.25]]
    write_matrix("coordinate real general", "1 2 2\n1 1 3\n1 2 1,5\n")
    assert "line 5" in get_read_error("a.mtx")
    write_matrix("array real symmetric", "2 2\n1\n2\n3")
    assert_reads_exactly("a.mtx", [[1, 2], [2, 3]])
    write_matrix("array real general", "2 1\r\nNaN\r\n-inf\r\n")
    assert_reads_exactly("a.mtx", [[np.nan], [-np.inf]])
    write_matrix("array real skew-symmetric", "2 2\n2\n")
    assert_reads_exactly("a.mtx", [[0, -2], [2, 0]])
    write_matrix("array real symmetric", "2 2\n1\n2\n")
    assert "truncated" in get_read_error("a.mtx")


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
def test_files_written_by_scipy_are_read(is_sparse, symmetry):
    square = MATRIX[:, :6] ** 2
    matrix = {"general": MATRIX, "symmetric": square + square.T, "skew-symmetric": square - square.T}[symmetry]
    io.mmwrite("a.mtx", sparse.coo_array(matrix) if is_sparse else matrix, symmetry=symmetry)
    assert_reads("a.mtx", matrix)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate real general\n1 3 3\n1 1 0.5-100\n+1 2 -.25+101\n1 3 +2.0 ", [[0.5e-100, -2.5e100, 2]]),
        ("Coordinate Pattern Symmetric\r\n%\r\n\r\n 2 2 1\r\n% note\r\n2 1\r\n\r\n", [[0, 1], [1, 0]]),
        ("array complex hermitian\n2 2\n1 0\n2 3\n4 0\n", [[1, 2 - 3j], [2 + 3j, 4]]),
        ("coordinate integer general\n1 1 1\n1 1 1e2\n", [[100]]),
        ("coordinate real general\n1 2 0", [[0, 0]]),
    ],
)
def test_notations_of_other_programs_are_read(text, expected):
    Path("a.mtx").write_bytes(f"%%MatrixMarket matrix {text}".encode())
    assert_reads("a.mtx", expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate real general\n2 2 2\n1 1 1\n2 2 1.5 2.5\n", "line 4"),
        ("coordinate real general\n2 2 2\n1 1 1.5-2.5\n2 2 1\n", "line 3"),
        ("coordinate real general\n2 2 1\n0 1 1\n", "from 1"),
        ("coordinate real general\n2 2 1\n1 1 1\n2 2 1\n", "follows the 1 entries"),
        ("coordinate real symmetric\n2 2 2\n2 1 1\n1 2 1\n", "both triangles"),
        ("coordinate real skew-symmetric\n2 2 1\n1 1 1\n", "diagonal"),
        ("array real general\n2 2\n1 2\n3 4\n", "one entry on each line"),
        ("array real symmetric\n2 1\n1\n2\n", "not square"),
    ],
)
def test_invalid_file_is_rejected(text, expected):
    Path("a.mtx").write_text(f"%%MatrixMarket matrix {text}")
    assert expected in get_read_error("a.mtx")


@pytest.mark.parametrize("template", ["{:.6e}", "{:.6f}"])
def test_truncation_within_the_last_value_is_detected(template):
    values = [1.5e-3, 2.25e-3, 3.5e-3, 4.125e-3]
    text = "%%MatrixMarket matrix array real general\n2 2\n" + "\n".join(map(template.format, values))
    Path("a.mtx").write_text(text)
    assert_reads("a.mtx", np.reshape(values, (2, 2)).T)
    for dropped_count in range(1, 8):
        Path("a.mtx").write_text(text[:-dropped_count])
        assert "line 6" in get_read_error("a.mtx")
