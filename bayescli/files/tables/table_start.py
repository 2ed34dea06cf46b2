"""Checks of where a table begins: no row may be skipped as a title or as units, and no header may be read as a row.

A flag is a text that an instrument writes instead of a number, such as OVRFLW.
"""

import re

import numpy as np

from bayescli.core.errors import SpecError, quote_value
from bayescli.files.tables.cells import CellType, classify_cell, is_number, is_text, parse_real
from bayescli.files.tables.errors import AmbiguousTableError, describe_line
from bayescli.files.tables.header import TableHeader
from bayescli.files.tables.layout import MALFORMED_NUMBER, TableLayout

# This pattern is used only if the cell types cannot distinguish a line of units from a row of flags.
# A unit that it does not match causes an error, never a lost row.
_UNIT = re.compile(
    r"[(\[].*[)\]]|(?!(?i:n/[ad])$)[\w .*^()-]+[/^][\w /.*^()-]+|[%\u00b0].*|\w{1,3}\.? ?%"
    r"|[fpnu\u00b5\u03bcmcdhkMGT]?(?:[smgAKVWJNCFSTHLlM\u03a9\u2126\u00c5]|Hz|Pa|mol|eV|rad|bar|[Oo]hms?|Bq|Gy|Sv|B)"
    r"(?:-?[123]|[\u00b2\u00b3])?"
    r"|(?i:h|d|min|sec|hr|yr|deg ?[cf]?|pp[mbt]|cp[sm]|rpm|psi|torr|a\.?u\.?|r[fl]u|od|abs|arb.*"
    r"|(?:milli|micro|nano|kilo)?"
    r"(?:count|second|minute|hour|day|year|degree|volt|met(?:er|re)|gram|unit|pixel|kelvin|celsius|percent)s?)"
)
_HORIZONTAL_RULE = re.compile(r"[\s|+:,;]*+(?:[-=_]{2}[-=_\s|+:,;]*+)")
_INTEGER = re.compile(r"[-+]?\d+")
# A first value is an outlier if its distance from the range of its column is this many times that range.
_OUTLIER_RANGE_COUNT = 10
# The first step of a smooth curve is at most this many times its second step.
_MAX_STEP_RATIO = 4
# The minimum number of rows whose range or cell types count as evidence.
_MIN_EVIDENCE_ROW_COUNT = 3
# A column counts as sorted if this many of its first rows are sorted.
_ORDER_ROW_COUNT = 10


def check_lines_above(layout: TableLayout, header_index: int | None) -> None:
    """Raise if a line above the first row may also be a row. `header_index` is None unless a column is read by name."""
    if not layout.dense_columns:
        return
    if header_index is None:
        _check_title(layout)
        indices = _list_lines_below_names(layout)
    else:
        indices = layout.list_content_lines(header_index + 1, layout.start_index).tolist()
    suspect_lines = [
        index
        for index in indices
        if _may_be_row(layout, index, header_index is not None) or _is_flag_without_key(layout, index, indices[0])
    ]
    if header_index is None and not suspect_lines:
        suspect_lines = _find_row_resembling_header(layout)
    if not suspect_lines:
        return
    index = suspect_lines[-1]
    cells = layout.split_line(index)
    dense_cells = (layout.get_cell(index, column) for column in layout.dense_columns)
    text = next(filter(is_text, dense_cells), cells[0])
    raise AmbiguousTableError(
        f"line {layout.lines.get_line_number(index)}: {quote_value(text)} is not a number. "
        "If the line is a row, correct it, or write NA for a missing value. "
        f"If it contains names, units or a note, set `first_line: {layout.lines.get_line_number(layout.start_index)}`."
    )


def check_first_rows(layout: TableLayout, header: TableHeader) -> None:
    """Raise if the first rows may be a header, a title or metadata."""
    header_row_count = count_header_rows(layout, header)
    if header_row_count:
        next_line_number = layout.lines.get_line_number(layout.row_lines[header_row_count])
        raise AmbiguousTableError(
            f"{describe_line(layout, layout.start_index)} differs from the rows below it, and may be a header or "
            f"metadata. If it is, set `first_line: {next_line_number}`. "
            f"If it is a row, set `first_line: {layout.lines.get_line_number(layout.start_index)}`."
        )


def count_header_rows(layout: TableLayout, header: TableHeader) -> int:
    """Return the number of leading rows that resemble a numeric header, a title or metadata."""
    rows = [layout.split_line(index) for index in layout.row_lines[: len(layout.sample_rows) + 1].tolist()]
    rows = [cells for cells in rows if len(cells) == layout.width]
    if not layout.dense_columns or not rows or rows[0] != layout.split_line(layout.start_index):
        return 0
    names = header.nearest_line.names if header.nearest_line else None
    count = 0
    if layout.label_columns and (names is None or layout.key_type is CellType.DATE):
        count = _count_leading_words(layout, rows)
    if names is None or not names[layout.key_column]:
        while count < len(rows) - 1 and _is_header_row(layout, rows[count], rows[count + 1 :], names is not None):
            count += 1
    return count


def _check_title(layout: TableLayout) -> None:
    """Raise if the line directly above the first row mixes text and numbers."""
    lines = layout.lines
    index = layout.start_index - 1
    if index < 0 or lines.is_comment[index] or len(layout.split_line(index)) != layout.width:
        return
    cells = [layout.get_cell(index, column) for column in layout.dense_columns]
    ends_with_number = len(layout.nonempty_columns) == 1 and re.search(r"\s[-+]?\d*[.,]\d+$", cells[0]) is not None
    if any(map(is_text, cells)) and (any(map(is_number, cells)) or ends_with_number):
        raise SpecError(
            f"line {lines.get_line_number(index)}: {quote_value(next(filter(is_text, cells)))} is not a number. "
            f"If the line is a header or a title, exclude it with `skip: {lines.get_line_number(index + 1) - 1}`."
        )


def _list_lines_below_names(layout: TableLayout) -> list[int]:
    """Return the full-width lines between the first row and the topmost line that could name every column."""
    visited_lines: list[int] = []
    lines_below_names: list[int] = []
    for index in layout.list_content_lines(0, layout.start_index)[::-1].tolist():
        cells = layout.split_line(index)
        if len(cells) != layout.width or (visited_lines and index != visited_lines[-1] - 1):
            break
        has_names = all(is_text(cells[column]) for column in layout.dense_columns)
        if has_names and not _is_title(layout, cells, visited_lines):
            lines_below_names = visited_lines.copy()
        visited_lines.append(index)
    return lines_below_names[::-1]


def _is_title(layout: TableLayout, cells: list[str], lines_below: list[int]) -> bool:
    """Return whether `cells` are metadata such as `Operator:,Bob`, or a title above the name of a single column."""
    key = cells[layout.key_column]
    if key.endswith(":") or any(classify_cell(cell) is CellType.DATE for cell in cells):
        return True
    if len(layout.nonempty_columns) > 1 or not lines_below:
        return False
    has_several_words = " " in re.sub(r"[(\[][^(\[]*", "", key).strip()
    # A flag such as OVRFLW or *** is not a column name.
    text_below = layout.get_key(lines_below[-1])
    is_name_below = len(text_below) == 1 or re.search(r"[a-z\d]", text_below) is not None
    return has_several_words and is_name_below


def _find_row_resembling_header(layout: TableLayout) -> list[int]:
    """Return the line above the first row if its label continues the series of row labels, as in `A0,OVRFLW`."""
    for index in layout.list_content_lines(0, layout.start_index)[-1:].tolist():
        cells = layout.split_line(index)
        if len(cells) == layout.width and layout.has_row_key(cells):
            return [index]
    return []


def _may_be_row(layout: TableLayout, index: int, is_below_header: bool) -> bool:
    """Return whether a line between a possible header and the first row may be a row, instead of units or a rule."""
    cells = layout.split_line(index)
    if _HORIZONTAL_RULE.fullmatch(layout.lines[index]):
        return False
    if len(cells) != layout.width:
        return any(map(MALFORMED_NUMBER.match, cells))
    if layout.has_row_key(cells):
        return True
    key = cells[layout.key_column]
    values = [cells[column] for column in layout.dense_columns if cells[column]]
    # A dash is the unit of a dimensionless quantity. Beside a label, or as the only value, it may be a missing value.
    if len(values) > 1 and set(cells) <= {"-", ""}:
        return False
    if any(map(MALFORMED_NUMBER.match, values)):
        return is_below_header or not is_text(key)
    has_label = re.match(r"[^-(\[]", key) is not None and layout.key_type is not CellType.DATE
    if any(map(_UNIT.fullmatch, values)):
        # If words label the rows, a single H may be the flag for a high value instead of the unit henry.
        return has_label and layout.key_type is CellType.WORD and len(values) == 1
    has_distinct_texts = len(set(values)) > 1
    if layout.label_columns:
        return has_label and (is_below_header or not has_distinct_texts)
    if not key or not is_below_header:
        return bool(key) and not has_distinct_texts
    # An instrument does not write a flag instead of the time or of another sorted key.
    is_key_sorted = layout.find_key_order(layout.row_lines[:_ORDER_ROW_COUNT].tolist()) != 0
    return not (is_key_sorted and len(layout.dense_columns) > 1 and (has_distinct_texts or len(values) == 1))


def _is_flag_without_key(layout: TableLayout, index: int, units_index: int) -> bool:
    """Return whether the line at `index` has an empty key, and a single text that is not a unit instead of numbers.

    Below the line of units, at `units_index`, text with lower-case letters is a description, such as a logger's `Avg`.
    """
    cells = layout.split_line(index)
    if len(cells) != layout.width or cells[layout.key_column] or _HORIZONTAL_RULE.fullmatch(layout.lines[index]):
        return False
    texts = {cells[column] for column in layout.dense_columns} - {"", "-"}
    if len(texts) != 1:
        return False
    text = texts.pop()
    return not _UNIT.fullmatch(text) and (index == units_index or text == text.upper())


def _count_leading_words(layout: TableLayout, rows: list[list[str]]) -> int:
    """Return the number of leading rows labelled by a word, if the following rows have keys of a single other type."""
    key_types = [classify_cell(cells[layout.key_column]) for cells in rows]
    count = next((row for row, key_type in enumerate(key_types) if key_type is not CellType.WORD), 0)
    following_types = key_types[count : count + _MIN_EVIDENCE_ROW_COUNT]
    is_uniform = len(following_types) > 1 and len(set(following_types)) == 1
    return count if is_uniform and CellType.MISSING not in following_types else 0


def _is_header_row(layout: TableLayout, cells: list[str], rows_below: list[list[str]], has_names: bool) -> bool:
    # pandas and R leave the cell above the row names empty, and MATLAB needs a NaN there.
    is_key_missing = [classify_cell(row[layout.key_column]) is CellType.MISSING for row in [cells, *rows_below]]
    is_only_missing_key = is_key_missing[0] and not any(is_key_missing[1:])
    if is_only_missing_key and (not cells[layout.key_column] or len(layout.nonempty_columns) > 2):
        return True
    if has_names:
        return False
    # Spreadsheet programs pad a title with empty cells.
    if layout.label_columns and not any(cells[column] for column in layout.dense_columns):
        return not layout.has_row_key(cells)
    return _is_row_count(layout, cells, rows_below) or _is_numeric_header(layout, cells, rows_below)


def _is_row_count(layout: TableLayout, cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether `cells` give the number of rows below them, as Fortran programs write before an array."""
    return (
        cells[layout.key_column] == str(len(layout.row_lines) - 1)
        and len(rows_below) >= _MIN_EVIDENCE_ROW_COUNT
        and all(_is_integer(cells[column]) for column in layout.dense_columns)
        and not any(_is_integer(row[layout.dense_columns[-1]]) for row in rows_below)
    )


def _is_numeric_header(layout: TableLayout, cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether `cells` are sorted numbers that differ from the data, such as wavelengths, years or 0, 1, 2."""
    names = [cells[column] for column in layout.dense_columns]
    name_values = np.array([parse_real(name) for name in names])
    name_steps = np.diff(name_values)
    is_sorted = (name_steps > 0).all() or (name_steps < 0).all()
    if len(rows_below) < 2 or np.isnan(name_values).any() or not is_sorted:
        return False
    columns = [[row[column] for row in rows_below] for column in layout.dense_columns]
    values = np.array([[parse_real(cell) for cell in column] for column in columns])
    minima = np.fmin.reduce(values, axis=1)
    maxima = np.fmax.reduce(values, axis=1)
    distances = np.maximum(minima - name_values, name_values - maxima)
    is_integer_above_floats = np.array(
        [
            _is_integer(name) and 2 * sum(map(_is_integer, column)) < len(column)
            for name, column in zip(names, columns, strict=True)
        ]
    )
    if names == [str(column) for column in range(len(names))] and not layout.label_columns:
        # These are the default names of pandas, unless they begin sorted columns. pandas would write a later 1 as 1.0.
        signs = np.sign(np.diff(values[:, :_ORDER_ROW_COUNT], prepend=name_values[:, None]))
        has_mixed_types = len(set(map(_is_integer, columns[0]))) > 1
        is_curve = (signs == signs[:, :1]).all() and (len(names) == 1 or has_mixed_types)
        return not is_curve and bool((is_integer_above_floats | (distances > _OUTLIER_RANGE_COUNT * len(names))).any())
    is_outlier = is_integer_above_floats & (distances > maxima - minima)
    if len(rows_below) >= _MIN_EVIDENCE_ROW_COUNT:
        is_outlier |= (distances > _OUTLIER_RANGE_COUNT * (maxima - minima)) & (maxima > minima)
    # A decay from a round initial value also starts far from its later values, but its steps shrink gradually.
    is_smooth = np.abs(values[:, 0] - name_values) <= _MAX_STEP_RATIO * np.abs(values[:, 1] - values[:, 0])
    is_outlier &= ~is_smooth
    if layout.label_columns:
        has_enough_evidence = len(names) > 1 or is_integer_above_floats.all()
        return not layout.has_row_key(cells) and bool(is_outlier.all() and has_enough_evidence)
    # The cell above a numeric key column may contain anything.
    return bool(is_outlier[1:].all() and is_outlier.sum() > 1)


def _is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell) is not None
