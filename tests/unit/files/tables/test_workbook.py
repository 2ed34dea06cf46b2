"""A worksheet gives the numbers in its table, or an error that names the cause."""

import datetime
import re
from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest
from support.data_files import (
    read_array,
)

from bayescli.core.errors import SpecError
from bayescli.files.tables import workbook
from bayescli.files.tables.lines import TextLines

pytestmark = pytest.mark.usefixtures("workspace")


ROWS = [[0.5, -2.25], [1.234, 400], [2.5, 6e-7]]
TABLE = [["t", "y"], *ROWS]
DAY = datetime.datetime(2024, 2, 1)


def save_workbook(rows=None, merge=(), hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    if not sheets:
        sheets = {"Sheet1": rows}
    for title, content in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in content:
            sheet.append(row)
        for cell_range in merge:
            sheet.merge_cells(cell_range)
    book.save("a.xlsx")


def replace_in_workbook(pattern, replacement):
    """Edit the XML and the part names directly, to produce what openpyxl cannot write."""
    with ZipFile("a.xlsx") as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert any(re.search(pattern, part) for part in parts.values())
    with ZipFile("a.xlsx", "w") as archive:
        for name, part in parts.items():
            archive.writestr(re.sub(pattern, replacement, name), re.sub(pattern, replacement, part))


def read_sheet(**settings):
    return read_array("a.xlsx", **settings)


def shift_right(rows):
    return [[None, None, *row] for row in rows]


SHEETS = {
    "plain": {"rows": TABLE},
    "merged title": {"rows": [["Run 7"], [], *TABLE], "merge": ["A1:D1"]},
    "offset": {"rows": [[], [], *shift_right(TABLE)]},
    "offset under a title": {"rows": [["Run 7"], ["Date", DAY], ["Gain", 2], *shift_right(TABLE)]},
    "units and case": {"rows": [[" T\n", "Y"], ["s", "mV"], *ROWS]},
    "empty rows": {"rows": [TABLE[0], [], ROWS[0], [" "], [], *ROWS[1:], [""]]},
    "numbers as text": {"rows": [TABLE[0], *([f" {value}" for value in row] for row in ROWS)]},
    "some with decimal commas": {"rows": [TABLE[0], ["0,5", -2.25], *ROWS[1:]]},
    "after notes": {"Notes": [["Measured in 2024"]], "Data": TABLE, "Sheet3": []},
    "beside a hidden sheet": {"Data": TABLE, "Old": [[1]], "hidden": ["Old"]},
}


@pytest.mark.parametrize("sheet", SHEETS)
def test_table_is_found_in_each_sheet_layout(sheet):
    save_workbook(**SHEETS[sheet])
    assert read_sheet().tolist() == ROWS
    assert read_sheet(column=["t", "y"]).tolist() == ROWS
    assert read_sheet(column=1, rows=2).tolist() == [-2.25, 400]


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ([["Run 7"], *shift_right(ROWS)], {"column": 1}, [-2.25, 400, 6e-7]),
        ([["day", "y"], [DAY, 1], [DAY, None], [DAY, "#N/A"], [DAY, True]], {"column": "y"}, [1, np.nan, np.nan, 1]),
        ([["id", "y"], ["#A", 1], ['5" pipe', 2], ["#3", 3]], {"column": "y"}, [1, 2, 3]),
        ([["% yield", "y"], *ROWS], {"column": "% yield"}, [0.5, 1.234, 2.5]),
        ([["t", "y"], [1, 2, None, "check this"], [3, 4]], {"column": "y"}, [2, 4]),
        ([["t", "y"], [1.234, "1,234"]], {"decimal": ","}, [[1.234, 1.234]]),
        ([["t", "y"], [1.234, "1,234"]], {"decimal": "."}, [[1.234, 1234]]),
        ([[9, 9], [], *ROWS], {"skip": 2}, ROWS),
    ],
)
def test_special_cells_are_converted(rows, settings, expected):
    save_workbook(rows)
    np.testing.assert_array_equal(read_sheet(**settings), expected)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"rows": [*TABLE, [3, "#DIV/0!"]]}, "line 5: '#DIV/0!'"),
        ({"rows": [*TABLE, [3, DAY]]}, "line 5: '2024-02-01"),
        ({"rows": [*TABLE, [3, "1,234"]]}, "decimals or thousands"),
        ({"rows": [*TABLE, [3, "=2*A5"]]}, "B5>' is not a number. Its value was never saved"),
        ({"rows": [["t", "y"], [1, "=A2"], [2, "=A3"]]}, "never saved"),
        ({"rows": [["y"], ["=1"], ["=2"]]}, "never saved"),
        ({"rows": TABLE, "merge": ["B2:B3"]}, "B3>' is not a number. Unmerge"),
        ({"rows": [["Run 7"], *shift_right([["y"], [1], [], [2]])]}, "line 4 is blank"),
        ({"rows": [*TABLE, [None, "=SUM(B2:B4)"]]}, "summarises other rows"),
        ({"rows": []}, "no numbers"),
        ({"One": TABLE, "Two": TABLE}, "(One, Two). Select one with sheet"),
    ],
)
def test_invalid_or_ambiguous_sheet_is_rejected(options, expected_text):
    save_workbook(**options)
    with pytest.raises(SpecError, match=re.escape(expected_text)):
        read_sheet(column="y")


def test_sheet_is_selected_by_name_or_number():
    save_workbook(**{"First": [[1]], "Second": [[2]], "2024": [[3]], "0": [[4]]})
    assert [read_sheet(sheet=sheet).item() for sheet in ("first", 1, 2024, "0")] == [1, 2, 3, 4]
    for sheet, expected_text in {"Secnod": "Did you mean 'Second'", 4: "from 0 to 3", 0: "in quotes"}.items():
        with pytest.raises(SpecError, match=expected_text):
            read_sheet(sheet=sheet)


def test_formulas_give_their_saved_values():
    save_workbook([["t", "y"], [1, "=A2*2.5"], [2, '=""'], [3, "=A4-3"]])
    for formula, value in [(r"A2\*2.5", 2.5), ("A4-3", 0)]:
        replace_in_workbook(rf"({formula}</f>)<v ?(/|></v)>", rf"\1<v>{value}</v>")
    replace_in_workbook('<c r="B3"', '<c r="B3" t="str"')
    with pytest.raises(SpecError, match=r"B4.*never saved"):
        read_sheet()
    replace_in_workbook('fullCalcOnLoad="1"', "")
    np.testing.assert_array_equal(read_sheet(column="y"), [2.5, np.nan, 0])


def test_declared_dimension_is_ignored():
    save_workbook(TABLE)
    replace_in_workbook('ref="A1:B4"', 'ref="A1"')
    assert read_sheet().tolist() == ROWS


def append_cells(*rows):
    """Append `rows` of cells, given as XML, to the table from row 5 on."""
    xml = "".join(f'<row r="{number}">{cells}</row>' for number, cells in enumerate(rows, 5))
    replace_in_workbook("</sheetData>", f"{xml}</sheetData>")


@pytest.mark.parametrize(
    "formulas",
    [
        ('<f t="shared" ref="A5:B5" si="0">SUM(A2:A4)</f>', '<f t="shared" si="0"/>'),
        ("", "<f>SUBTOTAL(109,Table1[y])</f>"),
        ("", "<f>ROUND(_xlfn.STDEV.S(B$2:B$4)/SQRT(3),2)</f>"),
        ("", "<f>B2+B3+B4</f>"),
        ("", "<f>SUMPRODUCT(A2:A4,B2:B4)</f>"),
        ("", "<f>MAX(A2:A4)</f>"),
    ],
)
def test_formula_over_other_rows_is_not_a_row(formulas):
    save_workbook(TABLE)
    append_cells(f'<c r="A5">{formulas[0]}<v>6</v></c><c r="B5">{formulas[1]}<v>60</v></c>')
    with pytest.raises(SpecError, match=r"line 5.*B5.*`rows: 3`"):
        read_sheet(column="y")
    assert read_sheet(rows=3).tolist() == ROWS


@pytest.mark.parametrize(
    "template", ["SUM(B$2:B{above})", "AVERAGE(C{row}:E{row})", "B{above}+1", "Table1[[#This Row],[t]]/SUM(Table1[t])"]
)
def test_formula_filled_down_a_column_is_read(template):
    save_workbook(TABLE)
    formulas = {row: template.format(row=row, above=row - 1) for row in (5, 6, 7)}
    append_cells(
        *(f'<c r="A{row}"><v>9</v></c><c r="B{row}"><f>{formulas[row]}</f><v>{row}</v></c>' for row in formulas)
    )
    assert read_sheet(column="y")[3:].tolist() == [5, 6, 7]


def test_distant_cells_do_not_widen_the_lines(monkeypatch):
    save_workbook(TABLE)
    book = openpyxl.load_workbook("a.xlsx")
    book.active["XFD1"] = "checked"
    book.active["AMJ1048576"].number_format = "0.00"
    book.save("a.xlsx")
    contents = []

    def index_and_record_lines(content):
        contents.append(content)
        return TextLines(content)

    monkeypatch.setattr(workbook, "TextLines", index_and_record_lines)
    assert read_sheet().tolist() == ROWS
    assert len(contents[0]) < 100


def test_empty_columns_inside_a_table_keep_their_numbers():
    save_workbook([[t, None, None, None, y] for t, y in ROWS])
    assert read_sheet(column=[0, 4]).tolist() == ROWS
    np.testing.assert_array_equal(read_sheet(), [[t, np.nan, np.nan, np.nan, y] for t, y in ROWS])


def test_maximal_dimension_and_renamed_workbook_part_are_read():
    save_workbook(TABLE)
    replace_in_workbook('ref="A1:B4"', 'ref="A1:XFD1048576"')
    replace_in_workbook(r"workbook\.xml", "workbook2.xml")
    assert read_sheet().tolist() == ROWS


def test_column_of_booleans_is_a_mask():
    save_workbook([["y", "is_valid", "group"], [1.5, True, 1], [2.5, False, 0], [3.5, True, 1]])
    assert read_sheet(column="y")[read_sheet(column="is_valid")].tolist() == [1.5, 3.5]
    assert read_sheet(column="group").dtype == read_sheet().dtype == float
