"""Detection of rows at which a table may end before its file does: a footer, metadata or a second table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import compress

import numpy as np

from bayescli.core.arrays import Array
from bayescli.files.tables.cells import CellType, classify_cell, extract_pattern, is_number, is_text, parse_real
from bayescli.files.tables.footer_statistics import (
    MAX_FOOTER_ROW_COUNT,
    CellsByRow,
    TableBoundary,
    find_labelled_statistics,
    find_unlabelled_statistics,
    is_only_label,
)
from bayescli.files.tables.header import TableHeader, split_names
from bayescli.files.tables.layout import SAMPLE_LINE_COUNT, TableLayout

# The maximum number of control rows, such as a blank and a standard, within a series of labels such as S1, S2, S3.
_MAX_CONTROL_ROW_COUNT = 2
# The minimum number of rows whose order counts as evidence: four random numbers are sorted with probability 1/12.
_MIN_SORTED_ROW_COUNT = 4
# A step across a comment is a discontinuity if it exceeds every step in the compared rows by this factor.
_MAX_STEP_RATIO = 3
# The number of rows on each side of a comment whose steps are compared.
_COMPARED_ROW_COUNT = 20
# If all labels are words, a summary has the same cell types as a row. If its values cannot be recomputed either, as for
# a weighted mean, its label is the only remaining evidence.
_SUMMARY_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|mean|average|avg|median|mittelwert|moyenne|r?sd|sem|std\.? ?(dev)?) ?:?",
    re.IGNORECASE,
)


def find_boundary(
    layout: TableLayout, header: TableHeader, may_have_stray_text: bool, values: Array | None
) -> TableBoundary | None:
    """Return the first row that may lie outside the table, or None.

    `may_have_stray_text` is false if no numeric column contains text. `values`, of shape (rows, columns), are the
    requested columns, or None if they could not be parsed.
    """
    if not layout.dense_columns:
        return None
    row_count = len(layout.row_lines)
    head = range(min(len(layout.sample_rows), row_count))
    tail = range(max(row_count - SAMPLE_LINE_COUNT, len(head)), row_count)
    rows = _split_rows(layout, [*head, *tail])
    boundaries = [*_find_label_changes(layout, header, rows)]
    # All rows of a long table are split only if it will be rejected, or is parsed cell by cell anyway.
    if (boundaries or may_have_stray_text) and len(rows) < row_count:
        rows = _split_rows(layout, range(row_count))
        boundaries = [*_find_label_changes(layout, header, rows)]
    if may_have_stray_text:
        boundaries += _find_stray_text(layout, rows)
    boundaries += _find_second_block(layout, header)
    if values is not None:
        boundaries += find_labelled_statistics(layout, rows, values)
        boundaries += find_unlabelled_statistics(layout, rows, values)
    return min(boundaries, key=lambda boundary: boundary.row, default=None)


def _split_rows(layout: TableLayout, row_indices: Iterable[int]) -> CellsByRow:
    """Return the cells of each row, padded to the width of the table."""
    rows = {row: layout.split_line(int(layout.row_lines[row])) for row in row_indices}
    return {row: cells + [""] * (layout.width - len(cells)) for row, cells in rows.items()}


def _find_stray_text(layout: TableLayout, rows: CellsByRow) -> list[TableBoundary]:
    """Find text in a dense column. A flag in an unread column is allowed if the rest of its row fits the table."""
    has_text = {row: any(is_text(cells[column]) for column in layout.dense_columns) for row, cells in rows.items()}
    last_valid_row = max((row for row in rows if not has_text[row]), default=-1)
    last_lines = layout.row_lines[max(last_valid_row + 1 - _MIN_SORTED_ROW_COUNT, 0) :].tolist()
    key_type = layout.key_type
    # A key that is a word, or a number in an unsorted column, does not show that a trailing row belongs to the table.
    is_key_evidence = key_type is not CellType.WORD and (
        bool(layout.label_columns) or layout.find_key_order(last_lines) != 0
    )
    for row, cells in rows.items():
        has_key = classify_cell(cells[layout.key_column]) is key_type
        has_number = any(is_number(cells[column]) for column in layout.dense_columns)
        fits_table = has_key and has_number and (row < last_valid_row or is_key_evidence)
        if has_text[row] and not fits_table:
            return [TableBoundary(row, "has text where the other rows have a number")]
    return []


def _find_label_changes(layout: TableLayout, header: TableHeader, rows: CellsByRow) -> Iterator[TableBoundary]:
    """Find rows whose labels differ in kind from the labels above them."""
    row_indices = list(rows)
    key_column = layout.key_column
    for column in layout.label_columns:
        offset = _find_label_type_change([cells[column] for cells in rows.values()])
        if offset and is_only_label(layout, rows, row_indices[offset], column):
            yield TableBoundary(row_indices[offset], "has a different kind of label from the rows above it")
    has_key = [bool(cells[key_column]) for cells in rows.values()]
    if has_key[0] and not has_key[-1] and not any(has_key[has_key.index(False) :]):
        yield TableBoundary(row_indices[has_key.index(False)], "has an empty first cell, unlike the rows above it")
    for row in row_indices[1:]:
        if _has_summary_label(layout, rows, row):
            yield TableBoundary(row, "may be a summary of the rows above it")
            break
    names: list[str] = header.nearest_line.names if header.nearest_line else [""] * layout.width
    if layout.label_columns and names[key_column] not in ("", rows[0][key_column]):
        for row, cells in rows.items():
            if cells[key_column] == names[key_column]:
                yield TableBoundary(row, "repeats the first name of the header")
                break
    yield from _find_margin_label(layout, names, rows)


def _has_summary_label(layout: TableLayout, rows: CellsByRow, row: int) -> bool:
    """Return whether `row` has a label such as `Total`, which the first row lacks, and no other sign of being data."""
    label = next((cell for cell in rows[row] if cell[:1].isalpha() and _SUMMARY_LABEL.fullmatch(cell)), None)
    if label is None or label in rows[0]:
        return False
    return not (len(layout.dense_columns) > 1 and layout.has_row_key(rows[row]))


def _find_label_type_change(labels: list[str]) -> int | None:
    """Return the offset at which numbers or dates end, or at which a series of identifiers ends."""
    types = [classify_cell(label) for label in labels]
    if types[0] in (CellType.NUMBER, CellType.DATE):
        changes = (offset for offset, cell_type in enumerate(types) if cell_type not in (types[0], CellType.MISSING))
        return next(changes, None)
    offset = _find_series_end(labels, extract_pattern)
    return _find_series_end(labels, _mask_digits) if offset is None else offset


def _find_series_end(labels: list[str], get_series: Callable[[str], str]) -> int | None:
    """Return the offset after the last label of the dominant series, if only unique other labels follow it."""
    series = [get_series(label) for label in labels]
    series_sizes = Counter(compress(series, (classify_cell(label) is CellType.IDENTIFIER for label in labels)))
    if not series_sizes:
        return None
    dominant_series, size = series_sizes.most_common(1)[0]
    end = len(series) - series[::-1].index(dominant_series)
    is_dominant = size > 1 and size + _MAX_CONTROL_ROW_COUNT >= end and 2 * size > end
    # Labels that repeat, or that form another series, are categories such as controls.
    stems = [_mask_digits(label) for label in labels]
    are_unique = len(set(stems[end:]) - set(stems[:end])) == len(labels) - end
    return end if is_dominant and end < len(labels) and are_unique else None


def _mask_digits(label: str) -> str:
    return re.sub(r"\d+", "0", label)


def _find_margin_label(layout: TableLayout, names: list[str], rows: CellsByRow) -> Iterator[TableBoundary]:
    """Find trailing rows with text in an unnamed column that is empty above them."""
    row_count = len(layout.row_lines)
    last_cells = rows[row_count - 1]
    # The label of a single unlabelled column may be on either side of it.
    is_single_column = len(layout.dense_columns) == 1 and not layout.label_columns
    for column in range(layout.width if is_single_column else layout.key_column):
        if is_text(last_cells[column]) and not names[column]:
            labelled_rows = [row for row, cells in rows.items() if cells[column]]
            if labelled_rows[0] > 0 and labelled_rows[0] + len(labelled_rows) == row_count:
                yield TableBoundary(labelled_rows[0], "has a label, unlike the rows above it")


def _find_second_block(layout: TableLayout, header: TableHeader) -> list[TableBoundary]:
    """Find a break of blank lines or comments after which the rows do not continue the earlier ones."""
    row_lines = layout.row_lines
    is_comment = layout.lines.is_comment
    rows_after_break = (np.flatnonzero(np.diff(row_lines) > 1) + 1).tolist()
    is_double_spaced = len(rows_after_break) == len(row_lines) - 1 > 1 and not is_comment[row_lines[0] :].any()
    if not rows_after_break or is_double_spaced:
        return []
    first_block = row_lines[: min(rows_after_break[0], SAMPLE_LINE_COUNT)].tolist()
    has_several_columns = len(layout.nonempty_columns) > 1
    has_numeric_key = has_several_columns and not layout.label_columns
    key_order = layout.find_key_order(first_block if len(first_block) > 1 else row_lines[:SAMPLE_LINE_COUNT].tolist())
    first_key = layout.get_key(layout.start_index)
    is_key_constant = len(set(map(layout.get_key, first_block))) == 1
    for row in rows_after_break:
        previous_index = int(row_lines[row - 1])
        index = int(row_lines[row])
        previous_key = layout.get_key(previous_index)
        key = layout.get_key(index)
        key_step = key_order * (parse_real(key) - parse_real(previous_key)) if has_numeric_key else 0
        comment_lines = (previous_index + np.flatnonzero(is_comment[previous_index:index])).tolist()
        break_length = index - previous_index - 1
        has_blank = break_length > len(comment_lines)
        is_restart = key == first_key and not is_key_constant and has_several_columns
        is_reversal = key_step < 0 and len(first_block) >= _MIN_SORTED_ROW_COUNT
        # gnuplot separates data sets by two blank lines, and Octave separates arrays by a blank line and comments.
        is_long_break = has_blank and break_length > 1
        is_continued = key_step > 0 or (has_numeric_key and is_key_constant) or _is_label_continued(key, previous_key)
        has_header = (
            any(_is_different_header(layout, header, comment_index, has_blank) for comment_index in comment_lines)
            or (bool(first_key) and bool(previous_key) and not key)
            or (bool(comment_lines) and _is_column_heading(layout, comment_lines[-1], row))
        )
        if is_restart or is_reversal or has_header or (is_long_break and not is_continued):
            return [TableBoundary(row, "may begin a second table, after a blank line or a comment")]
        if has_blank and layout.label_columns and not is_continued and _may_be_metadata(layout, row):
            return [TableBoundary(row, "may be metadata or a summary, after a blank line")]
    return []


def _is_column_heading(layout: TableLayout, index: int, row: int) -> bool:
    """Return whether the comment at `index`, above `row` of a single-column table, may be a second block's heading.

    It may be one if it has the form of the line above the table, or if the values are discontinuous across it.
    """
    if len(layout.nonempty_columns) != 1:
        return False
    words = _split_words(layout.lines[index])
    if words and not is_text(words[0]):
        # This is a value that has been commented out.
        return False
    heading_index = layout.start_index - 1
    heading = _split_words(layout.lines[heading_index]) if heading_index >= 0 else []
    if words and heading and words != heading:
        has_same_first_word = words[0] == heading[0] and layout.lines.is_comment[heading_index]
        if len(words) == len(heading) or has_same_first_word:
            return True
    return _is_discontinuous(layout, row)


def _is_discontinuous(layout: TableLayout, row: int) -> bool:
    """Return whether the step in the key before `row` is much larger than all steps in the neighbouring rows."""
    lines_above = layout.row_lines[max(row - _COMPARED_ROW_COUNT, 0) : row].tolist()
    lines_below = layout.row_lines[row : row + _COMPARED_ROW_COUNT].tolist()
    if min(len(lines_above), len(lines_below)) < _MIN_SORTED_ROW_COUNT:
        return False
    keys_above = np.array([parse_real(layout.get_key(index)) for index in lines_above])
    keys_below = np.array([parse_real(layout.get_key(index)) for index in lines_below])
    max_step = max(np.abs(np.diff(keys_above)).max(), np.abs(np.diff(keys_below)).max())
    return bool(abs(keys_below[0] - keys_above[-1]) > _MAX_STEP_RATIO * max_step)


def _split_words(line: str) -> list[str]:
    return line.strip("#%/ \t,;").split()


def _is_label_continued(label: str, previous_label: str) -> bool:
    has_digits = classify_cell(label) in (CellType.DATE, CellType.IDENTIFIER)
    return label == previous_label or (has_digits and extract_pattern(label) == extract_pattern(previous_label))


def _is_different_header(layout: TableLayout, header: TableHeader, index: int, has_blank: bool) -> bool:
    """Return whether the comment at `index` names the columns differently from the table's header."""
    names = next(split_names(layout, index))
    if len(names) != layout.width or not all(is_text(names[column]) for column in layout.dense_columns):
        return False
    if header.nearest_line is None:
        return False
    header_index, header_names = header.nearest_line
    has_common_name = any(name == header_name for name, header_name in zip(names, header_names, strict=True) if name)
    is_header_commented = bool(layout.lines.is_comment[header_index])
    return names != header_names and (has_common_name or (has_blank and is_header_commented))


def _may_be_metadata(layout: TableLayout, row: int) -> bool:
    """Return whether `row` has a new label, and either too few numbers or too few following rows to begin a group."""
    index = int(layout.row_lines[row])
    earlier_lines = layout.row_lines[: min(row, len(layout.sample_rows))].tolist()
    is_label_new = layout.get_key(index) not in map(layout.get_key, earlier_lines)
    is_near_end = len(layout.row_lines) - row <= min(MAX_FOOTER_ROW_COUNT, row - 1)
    number_count = sum(map(is_number, layout.split_line(index)))
    return is_label_new and (is_near_end or number_count < max(len(layout.dense_columns), 2))
