"""Text tables in common dialects give the same numbers, or an error that names the cause."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.data_files import (
    read_array,
)

from bayescli.core.errors import SpecError
from bayescli.files.tables.columns import ColumnParser

pytestmark = pytest.mark.usefixtures("workspace")


VALUES = np.array([[0.5, -2.25], [1.5, 400], [2.5, 0.006]])
ROWS = "0.5,-2.25\n1.5,400\n2.5,0.006\n"
DECIMAL_COMMA_ROWS = ROWS.replace(",", ";").replace(".", ",")
SPACED_ROWS = ROWS.replace(",", "   ")
UNICODE_NAME = "\u0394t"

TABLES = {
    "plain": f"t,y\n{ROWS}",
    "excel": f"\ufefft,y\n{ROWS},\n,\n".replace("\n", "\r\n"),
    "old mac": f"t,y\n{ROWS}".replace("\n", "\r"),
    "doubled returns": f"t,y\n{ROWS}".replace("\n", "\r\r\n"),
    "unicode text": f"t,y\n{ROWS}".replace(",", "\t").encode("utf-16"),
    "windows": f"Pr\u00fcfung 7 \u2013 20 \u00b0C\nt;y\n{DECIMAL_COMMA_ROWS}".encode("cp1252"),
    "sep line": f"sep=;\nt;y\n{DECIMAL_COMMA_ROWS}",
    "tabs and decimal commas": f"t\ty\n{DECIMAL_COMMA_ROWS}".replace(";", "\t"),
    "spaces and decimal commas": f"t y\n{DECIMAL_COMMA_ROWS}".replace(";", " "),
    "quoted decimal commas": 't,y\n"0,5","-2,25"\n"1,5",400\n"2,5","0,006"\n',
    "titles": f"Run 7, of 12\nTemperature,25.5\n\nt,y\n\n{ROWS}",
    "padded title": f"Run 7,\n,\nt,y\n{ROWS}",
    "title over spaces": f"Run 7 of the rig\n\n  t   y\n{SPACED_ROWS}",
    "commented": f"# made in 2020\n# t y\n{SPACED_ROWS}# end\n",
    "units row": f"t,y\ns,mV\n{ROWS}",
    "ruled": f"t    y\n---  ---\n{SPACED_ROWS}",
    "case and quotes": f' "T" , "Y" \n{ROWS}'.replace(",", ", "),
    "trailing separator": f"t,y\n{ROWS}".replace("\n", ",\n"),
    "blank row": "t,y\n0.5,-2.25\n\n1.5,400\n  \n2.5,0.006",
    "fortran": "t y\n5.0D-01 \u22122.25d0\n+1.5 4.0D+02\n2.5 6.0E-3\n",
}


def read_table(content, **settings):
    Path("table.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_array("table.csv", **settings)


@pytest.mark.parametrize("name", TABLES)
def test_each_dialect_gives_the_same_values(name):
    np.testing.assert_array_equal(read_table(TABLES[name]), VALUES)
    np.testing.assert_array_equal(read_table(TABLES[name], column=["y", "t"]), VALUES[:, ::-1])
    np.testing.assert_array_equal(read_table(TABLES[name], column=1), VALUES[:, 1])


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (f"{UNICODE_NAME},y\n1,2\n", {"column": UNICODE_NAME}, [1]),
        ("t/\u00b5s;y\n1;2\n".encode("cp1252"), {"column": "t/\u03bcs"}, [1]),
        ("t,T\n1,2\n", {"column": "T"}, [2]),
        ("when,what,y\n2020-01-01 10:00,a b; c,1.5\n2020-01-02 11:00,,2\n", {"column": "y"}, [1.5, 2]),
        ("time (s)    y (mV)\n1  2\n3  4\n", {"column": "y (mV)"}, [2, 4]),
        ("t,y\n1,\n2,NA\n3,#N/A\n4,5\n", {"column": "y"}, [np.nan, np.nan, np.nan, 5]),
        ('y\nNA\n1.5\n""\n2\n', {"column": "y"}, [np.nan, 1.5, np.nan, 2]),
        ("y\n2,5\n4,5\n", {"column": 0}, [2.5, 4.5]),
        ("a,b\n2,5\n4,5\n", {}, [[2, 5], [4, 5]]),
        ("2,5\n4,5\n", {"decimal": ","}, [[2.5], [4.5]]),
        ("2,5\n4,5\n", {"decimal": "."}, [[2, 5], [4, 5]]),
        ("2,5\n4,5\n", {"column": 1}, [5, 5]),
        ("1,2,3\n", {}, [[1, 2, 3]]),
        ("1;1,234\n2;2,345\n", {"decimal": ".", "column": 1}, [1234, 2345]),
        ('t,y\n1,"1,234.5"\n2,"2,000"\n', {"column": "y"}, [1234.5, 2000]),
        ("1;1.234\n2;2.000,5\n", {"column": 1}, [1234, 2000.5]),
        ("t,k\ns,1/s\n---,---\n1,2\n", {"column": "k"}, [2]),
        ('id,y\n"#1",4\nB,2\n# 3,5\n', {"column": "y"}, [4, 2]),
        ("9 9 9\n8 8\n1 2\n3 4\nend of data 5\n", {"skip": 2, "rows": 2}, [[1, 2], [3, 4]]),
        ("nm,400,500\n1,2,3\n4,5,6\n", {"column": "500"}, [3, 6]),
        ("Temperature,25.5\nGain,2\n\nid,y\nA,1\nB,3\n", {"column": "y"}, [1, 3]),
        ("Run 7,,\n,t,y\n,1,2\n,3,4\n", {}, [[1, 2], [3, 4]]),
        ("t,y\n1,\n2,\n", {}, [[1, np.nan], [2, np.nan]]),
        ("id,y\nA,1\nB,2\nTotal,3\n", {"column": "y", "rows": 3}, [1, 2, 3]),
    ],
)
def test_special_names_and_cells_are_read(content, settings, expected):
    np.testing.assert_array_equal(read_table(content, **settings), expected)


@pytest.mark.parametrize(
    ("content", "settings", "expected_text"),
    [
        ("1,234\n2,345\n", {}, "decimal"),
        ("1;1,234\n2;2,345\n", {}, "decimals or thousands"),
        ("2,5\n\n4,5\n", {}, "decimal"),
        ('Run\n""\n1.5\n', {}, "spacer"),
        ("about 2.6\n1.5\n3\n", {}, "skip: 1"),
        ("1.5\n\n2.5\n", {}, "line 2 is blank"),
        ("y,\n1.5,\n,\n2.5,\n", {}, "line 3 is blank"),
        ("id,y\nA,1\nB,2\n\nTotal,3\n", {"column": "y"}, "`rows: 2`"),
        ("y\n\n1.5\n2.5\n", {}, "line 2 is blank"),
        ("t,y\n1,2.5\n2,4.5x\n3,1\n", {"column": "y"}, "line 3: '4.5x'"),
        ("t,y\n1,2.5x\n2,4.5\n3,1\n", {"column": "y"}, "line 2: '2.5x'"),
        ("t,y\n1,oops\n2,4.5\n3,1\n", {"column": "y"}, "line 2: 'oops'"),
        ("1.5,oops\n2,4.5\n3,1\n", {}, "line 1: 'oops'"),
        ("y\n<0.1\n2.5\n3\n", {}, "line 2: '<0.1'"),
        ("1.5\n#DIV/0!\n3\n", {}, "#DIV/0!"),
        ("nm,400,500\n1,2,3\n4,5,6\n", {"column": 1}, "skip: 1"),
        ("1.5 2\n3 4\n5\n6 7\n", {}, "line 3 has 1 cell instead of 2"),
        ("t,y\n1,2,5\n2,4,5\n", {"column": "y"}, "2 names"),
        ("1;2,5\n2;2.5\n", {}, "decimal mark"),
        ("time,signal\n1,2\n", {"column": "singal"}, "'signal'"),
        ("y,y\n1,2\n", {"column": "y"}, "2 columns are named"),
        ("1.5,2\n", {"column": 2}, "from 0 to 1"),
        ("1.5\n2\n", {"rows": 3}, "only 2 rows"),
        ("t,y\n", {}, "no numbers"),
        (b"\x00\x01\x02", {}, "not text"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected(content, settings, expected_text):
    with pytest.raises(SpecError, match=r"table\.csv") as error_info:
        read_table(content, **settings)
    assert expected_text in error_info.value.message


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ('id,y\nA,"1.5*"\nB,<0.1\nC,n.d.\nD,2\nE,3\nF,4\n', "'1.5*' is not a number"),
        ("day,y\n2024-01-01,<LOD\n2024-01-02,2\n2024-01-03,3\n", "'<LOD' is not a number"),
        ("day,y\n2024-01-01,pending\n2024-01-02,2\n2024-01-03,3\n", "'pending' is not a number"),
        ("id,y\nA,lost\nB,broken\nC,2\nD,3\n", "'broken' is not a number"),
        ("id,y\n#1,5\nB,2\nC,3\n", "a row or a comment"),
        ("t;y\n1;1.234\n2;2.500\n3;1,5\n", "decimals or thousands"),
    ],
)
def test_row_that_would_be_dropped_or_misread_is_rejected(text, expected_text):
    with pytest.raises(SpecError, match=re.escape(expected_text)):
        read_table(text, column="y")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 4).flatmap(
        lambda width: st.lists(st.lists(st.floats(-1e9, 1e9), min_size=width, max_size=width), min_size=1, max_size=5)
    ),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
    has_header=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_table_round_trips_unless_its_decimal_mark_is_ambiguous(rows, marks, has_header, encoding):
    separator, decimal_mark = marks
    lines = [separator.join(repr(value).replace(".", decimal_mark) for value in row) for row in rows]
    if has_header:
        lines.insert(0, separator.join(f"\u00b5{column}" for column in range(len(rows[0]))))
    try:
        outcome = read_table("\r\n".join(lines).encode(encoding))
    except SpecError as error:
        outcome = error.message
    if isinstance(outcome, str):
        assert "Specify which" in outcome
    else:
        np.testing.assert_array_equal(outcome, rows)


@pytest.mark.parametrize(("marks", "missing_text"), [(",.", ""), (";,", "#N/A"), ("\t.", '""'), (" ,", "NA")])
@pytest.mark.parametrize("width", [1, 3])
def test_long_table_is_parsed_in_bulk(rng, monkeypatch, marks, missing_text, width):
    separator, decimal_mark = marks
    if width == 1 and not missing_text:
        missing_text = "NA"
    values = rng.normal(size=(20_000 // width, width))
    values[[-5, -3], [0, -1]] = np.nan
    lines = [separator.join(map(repr, row)).replace(".", decimal_mark) for row in values.tolist()]
    lines = [line.replace("nan", missing_text).replace("e", "D") for line in lines]
    lines.insert(5000, "# a pause")
    monkeypatch.delattr(ColumnParser, "_parse_cell_by_cell")
    np.testing.assert_array_equal(read_table("\r\n".join([separator.join("abc"[:width]), *lines])), values)


@pytest.mark.parametrize(
    ("last_line", "expected_text"), [("a;1.5", "decimal mark"), ("a;1;2", "3 cells"), ("a;1,5x", "'1,5x'")]
)
def test_invalid_last_row_of_a_long_table_is_reported(last_line, expected_text):
    with pytest.raises(SpecError, match=f"line 9002.*{expected_text}"):
        read_table("id;y\n" + "a;2,5\n" * 9000 + last_line, column="y")
