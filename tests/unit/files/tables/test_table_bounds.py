"""Lines around a table are never read as rows, no row is dropped, and every suggested setting works."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.data_files import read_array

from bayescli.core.errors import SpecError
from bayescli.files.tables.lines import TextLines

pytestmark = pytest.mark.usefixtures("workspace")


VALUES = [4.5, 3.25, 2.5, 1.75]
WORDS = ["alpha", "beta", "gamma", "delta"]


def format_rows(template):
    rows = enumerate(zip(WORDS, VALUES, strict=True), 1)
    return "".join(template.format(index=index, word=word, value=value) + "\n" for index, (word, value) in rows)


def read_table(text, **settings):
    Path("table.csv").write_text(text, newline="")
    return read_array("table.csv", **settings)


NUMBERED_ROWS = format_rows("{index},{value}")
SPACED_ROWS = format_rows("{index} {value}")
NAMED_ROWS = format_rows("{word},{value}")
WELL_ROWS = format_rows("A{index},{value}")
DARK_ROWS = format_rows("{index} 9")

# The text, the column, the line that the message names, and the setting in it that gives VALUES.
AMBIGUOUS_TABLES = {
    "text in the first column": (f"t,y\n{NUMBERED_ROWS}Streuung,0.08\n", "y", 6, "rows: 4"),
    "label after the value": ("y,t\n" + format_rows("{value},{word}") + "3,mean\n", "y", 6, "rows: 4"),
    "total without a label": (f"t,y\n{NUMBERED_ROWS},12\n", "y", 6, "rows: 4"),
    "label in the margin": (",y\n" + format_rows(",{value}") + "Summa,12\n", "y", 6, "rows: 4"),
    "word under identifiers": (f"id,y\n{WELL_ROWS}CV (%),39\n", "y", 6, "rows: 4"),
    "other identifier": (f"id,y\n{WELL_ROWS}CI95,1.9\n", "y", 6, "rows: 4"),
    "word under dates": ("day,y\n" + format_rows("2024-03-0{index},{value}") + "Q1,2\n", "y", 6, "rows: 4"),
    "standard deviation under words": (f"id,y\n{NAMED_ROWS}Streuung,1.17\n", "y", 6, "rows: 4"),
    "count and mean under words": (f"id,y\n{NAMED_ROWS}Anzahl,4\nMedia,3\n", "y", 6, "rows: 4"),
    "subtotals": (f"t,y\n{NUMBERED_ROWS}Media,3\n{NUMBERED_ROWS}Media,3\n", "y", 6, "rows: 4"),
    "metadata below": (f"t,y\n{NUMBERED_ROWS}\nTemperature,25\nGain,2\n", "y", 7, "rows: 4"),
    "metadata below words": (f"id,y\n{NAMED_ROWS}\nTemperature,25\n", "y", 7, "rows: 4"),
    "more metadata than rows": ("t,x,y\n" + format_rows("{index},7,{value}") + "\n" + "Gain,2\n" * 9, 2, 7, "rows: 4"),
    "closing line": (f"t,y\n{NUMBERED_ROWS}End of data,\n", "y", 6, "rows: 4"),
    "gnuplot block": (f"# t y\n{SPACED_ROWS}\n\n# t dark\n{DARK_ROWS}", "y", 9, "rows: 4"),
    "second gnuplot block": (f"# t dark\n{DARK_ROWS}\n\n# t y\n{SPACED_ROWS}", 1, 9, "first_line: 9"),
    "restart after a blank line": (f"{SPACED_ROWS}\n{DARK_ROWS}", 1, 6, "rows: 4"),
    "other header, later times": (f"# t y\n{SPACED_ROWS}# t dark\n5 9\n6 9\n", "y", 7, "rows: 4"),
    "octave arrays": (f"# name: a\n{format_rows('{value} 1')}\n\n# name: b\n7 1\n2 1\n", 0, 9, "rows: 4"),
    "larger block below": (f"t,y\n{NUMBERED_ROWS}\na,b,c\n" + "1,2,3\n" * 9, 1, 7, "rows: 4"),
    "larger block below wells": (f"id,y\n{WELL_ROWS}\na,b,c\n" + "1,2,3\n" * 9, 1, 7, "rows: 4"),
    "header repeated with numbers": (f"id,y\n{NAMED_ROWS}id,400\n{NAMED_ROWS}", "y", 6, "rows: 4"),
    "second column after a heading": ("# run 1\n" + format_rows("{value}") + "# run 2\n4\n2\n", 0, 7, "rows: 4"),
    "jump across a comment": (format_rows("{value}") + "# lamp off\n90\n91\n90\n92\n", 0, 6, "rows: 4"),
    "sum under a column": ("y\n" + format_rows("{value}") + "12\n", "y", 6, "rows: 4"),
    "sums under columns": (f"t,y\n{NUMBERED_ROWS}10,12\n", "y", 6, "rows: 4"),
    "mean and std under a column": (format_rows("{value}") + "3.0000\n1.1726\n", 0, 5, "rows: 4"),
    "spacer at a skipped key": ("t,y\n1,4.5\n2,3.25\n,\n4,2.5\n5,1.75\n", "y", 4, "empty_rows: skip"),
    "spacer in one column": ("y\n4.5\n3.25\n\n2.5\n1.75\n", "y", 4, "empty_rows: skip"),
    "note after the first row": (f"t,y\n0,9,warm-up\n{NUMBERED_ROWS}", 1, 2, "first_line: 3"),
    "comment after the first row": (f"0 9 # warm-up\n{SPACED_ROWS}", 1, 1, "first_line: 2"),
    "pandas header": (",0,1\n" + format_rows("{index},7,{value}"), 2, 1, "first_line: 2"),
    "pandas header without an index": (f"0,1\n{NUMBERED_ROWS}", 1, 1, "first_line: 2"),
    "pandas series": ("0\n" + format_rows("{value}"), 0, 1, "first_line: 2"),
    "pandas to_string": ("  0 1\n" + format_rows("{index} 7 {value}"), 2, 1, "first_line: 2"),
    "wavelengths": ("400,500\n" + format_rows("{value},{value}"), 1, 1, "first_line: 2"),
    "years over words": ("id,2019,2020\n" + format_rows("{word},{value},{value}"), 1, 1, "first_line: 2"),
    "matlab corner": ("NaN,400,500\n" + format_rows("{index},{value},7"), 1, 1, "first_line: 2"),
    "array size": (f"4 2\n{SPACED_ROWS}", 1, 1, "first_line: 2"),
    "metadata over identifiers": (f"Gain,2\n{WELL_ROWS}", 1, 1, "first_line: 2"),
    "first row with no time": (",4.5\n2,3.25\n3,2.5\n4,1.75\n", 1, 1, "first_line: 1"),
    "unknown unit": ("y\nfurlongs\n" + format_rows("{value}"), "y", 2, "first_line: 3"),
    "percent label": ("id,y\n" + NAMED_ROWS.replace("beta", "% fat"), "y", 3, 'comment: "#"'),
    "percent label first": ("id y\n" + format_rows("{word} {value}").replace("alpha", "%fat"), 1, 2, 'comment: "#"'),
    "hash label": ("id,y\n" + NAMED_ROWS.replace("delta", "# of cells"), "y", 5, "comment: none"),
    "row commented out": (f"id,y\n{NAMED_ROWS}%omega,9\n", "y", 6, 'comment: "%"'),
    "footer after a quoted line break": (
        f't,y,"a\nnote"\n{NUMBERED_ROWS}SD,1\n'.replace("5\n", "5,\n"),
        "y",
        7,
        "rows: 4",
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS_TABLES)
def test_ambiguous_line_is_rejected_with_a_setting_that_works(name):
    text, column, line_number, hint = AMBIGUOUS_TABLES[name]
    with pytest.raises(SpecError, match=rf"line {line_number}\b.*`{re.escape(hint)}`"):
        read_table(text, column=column)
    assert read_table(text, column=column, **yaml.safe_load(hint)).tolist() == VALUES


@pytest.mark.parametrize("column", ["y", 1])
@pytest.mark.parametrize(
    "text",
    [
        f"id,y\nA0,OVRFLW\n{WELL_ROWS}",
        f"id,y\nblank,OVRFLW\n{WELL_ROWS}",
        f"id,y\nomega,OVRFLW\n{NAMED_ROWS}",
        f"t,y\n0,OVRFLW\n{NUMBERED_ROWS}",
        f"t,y\n,OVRFLW\n{NUMBERED_ROWS}",
        f"id,y\n,OVRFLW\n{NAMED_ROWS}",
        f"t,y\nOVRFLW,OVRFLW\n{NUMBERED_ROWS}",
    ],
)
def test_flag_in_the_first_row_is_not_dropped(text, column):
    with pytest.raises(SpecError, match="line 2: 'OVRFLW' is not a number"):
        read_table(text, column=column)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (f"Time,y\ns,V\n,first run\n{NUMBERED_ROWS}", "y"),
        ("name value sd\nB0 1.5 0.1\nB1 2.5 0.2\n\nResidual sum 0.3\n\nt y\n" + SPACED_ROWS, 1),
        (f"t,y\n-,-\n{NUMBERED_ROWS}", "y"),
        ("t,y\n" + format_rows("{index},{value},"), "y"),
        ("t,y\n,\n1,4.5\n2,3.25\n,\n3,2.5\n4,1.75\n,\n", "y"),
        ("y\n4.5\n# lamp changed\n3.25\n# 9.5\n2.5\n1.75\n", "y"),
        (f"id,y\n,mg/L\n{NAMED_ROWS}", "y"),
        ("y\nnA\n" + format_rows("{value}"), "y"),
        ("Run 7\ny\n" + format_rows("{value}"), 0),
        (f"id,Na\n{NAMED_ROWS}", "Na"),
        (f"Operator,Bob\nt,y\n{NUMBERED_ROWS}", 1),
        ("Gain,2\n" * 9 + "\nt,x,y\n" + format_rows("{index},7,{value}"), 2),
        (",400,500\n" + format_rows("r{index},{value},7"), "400"),
        (f"400nm,500nm\n{NUMBERED_ROWS}", "500nm"),
        ("t,y\n" + format_rows("{index},{value}\n"), "y"),
        ("0 0 4.5\n0 1 3.25\n\n1 0 2.5\n1 1 1.75\n", 2),
        ("# t y\n1 4.5\n# lamp changed\n2 3.25\n\n\n3 2.5\n# t y\n4 1.75\n", "y"),
        ("t,x,y\n1,OVER,4.5\n2,7,3.25\n3,7,2.5\n4,OVER,1.75\n", "y"),
        ("t,y,,\n1,4.5,,mean\n2,3.25,,3\n3,2.5,,\n4,1.75,,\n", "y"),
        ("id,scale,y\nk1,log,4.5\nk2,log,3.25\nk3,log,2.5\nsigma,log,1.75\n", "y"),
        ("id,y\nS1,4.5\nS2,3.25\ncontrol,2.5\ncontrol,1.75\n", "y"),
        ('t,y,note\n1,4.5,"a\n\n9,9,b"\n2,3.25,"""c""\r\nd"\n3,2.5,\n4,1.75,\n', "y"),
        ('"time\n(s)","signal\n(V)"\n' + NUMBERED_ROWS, "signal (V)"),
        ("t,y,note\n" + format_rows('{index},{value},"'), "y"),
        ("t,y,note\n" + format_rows('{index},{value},5" pipe'), "y"),
    ],
)
def test_unambiguous_table_is_read(text, column):
    assert read_table(text, column=column).tolist() == VALUES


def test_names_are_looked_up_in_the_header_of_the_selected_block():
    text = f"# t y\n{DARK_ROWS}\n\n# t light\n{SPACED_ROWS}"
    assert read_table(text, column="light", first_line=9).tolist() == VALUES
    with pytest.raises(SpecError, match="no column 'y'"):
        read_table(text, column="y", first_line=9)


def test_rows_may_count_labelled_rows_above_a_larger_table():
    text = f"id,y\n{NAMED_ROWS}\na,b,c\n" + "1,2,3\n" * 9
    assert read_table(text, column=1, rows=4).tolist() == VALUES
    with pytest.raises(SpecError, match=r"`first_line: 2`.*`first_line: 8`"):
        read_table(text, column=1, rows=3)
    assert read_table(text, column=1, rows=3, first_line=2).tolist() == VALUES[:3]


def test_skip_and_first_line_count_the_lines_of_a_quoted_cell():
    text = f'"Run\n7"\nt,y\n0,9\n{NUMBERED_ROWS}'
    assert read_table(text, column="y", skip=2, first_line=5).tolist() == VALUES


def test_footer_of_a_long_table_is_found():
    text = "id,y\n" + "".join(f"S{index},1.5\n" for index in range(3000)) + "Streuung,0.1\n"
    with pytest.raises(SpecError, match=r"line 3002.*`rows: 3000`"):
        read_table(text, column="y")


def test_very_wide_row_and_very_long_cell_are_read():
    row = np.arange(50_000) + 0.5
    np.testing.assert_array_equal(read_table(",".join(map(str, row))), [row])
    assert read_table(f't,y,note\n1,4.5,"{"x" * 200_000}"\n2,3.25,\n', column="y").tolist() == VALUES[:2]


def test_blank_lines_are_not_visited_one_by_one(monkeypatch):
    visited = []
    get_line = TextLines.__getitem__

    def get_and_record_line(lines, index):
        visited.append(index)
        return get_line(lines, index)

    monkeypatch.setattr(TextLines, "__getitem__", get_and_record_line)
    text = "\n" * 50_000 + f"t,y\n{NUMBERED_ROWS}" + ("," * 40 + "\n") * 50_000
    assert read_table(text, column="y").tolist() == VALUES
    assert len(visited) < 1000


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_empty_rows_missing_retains_rows_of_nan(name):
    expected = np.array([[np.nan, np.nan], [3, 4.5], [1, 3.25], [np.nan, np.nan], [7, 2.5], [2, 1.75]])
    frame = pd.DataFrame(expected, columns=["x", "y"])
    write_frame = frame.to_csv if name == "a.csv" else frame.to_excel
    write_frame(name, index=False)
    with pytest.raises(SpecError, match=r"line 2 .*`empty_rows: missing`"):
        read_array(name)
    np.testing.assert_array_equal(read_array(name, empty_rows="missing"), expected)


@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize("values", [np.sin(np.linspace(0, 2 * np.pi, 21)), 2.0 ** np.arange(60), [1, 1, 2, 4, 8, 16]])
def test_last_value_that_equals_a_statistic_by_construction_is_read(values, offset):
    expected = np.add(values, offset).tolist()
    assert read_table("\n".join(map(repr, expected)), column=0).tolist() == expected
