"""Checks that the comments and blank lines within a table are not rows, which skipping them would lose."""

import re

import numpy as np

from bayescli.core.arrays import Array
from bayescli.files.tables.cells import parse_real, split_cells
from bayescli.files.tables.errors import AmbiguousTableError, describe_line, suggest_bounds
from bayescli.files.tables.header import TableHeader
from bayescli.files.tables.layout import TableLayout
from bayescli.files.tables.lines import COMMENT_MARK

_EMPTY_ROW_HINT = "If it is a spacer, set `empty_rows: skip`. If its values are missing, set `empty_rows: missing`."
# A step in a sorted key column suggests a missing row if it exceeds the median step by this factor.
_MISSING_ROW_STEP_RATIO = 1.5
# Keys are evenly spaced if the median absolute deviation of their steps is at most this fraction of the median step.
_STEP_TOLERANCE = 0.1
# The order and the steps of the keys are estimated from this many rows on each side of an empty row.
_NEIGHBOUR_ROW_COUNT = 5


def check_comments(layout: TableLayout, first_index: int, last_index: int) -> None:
    """Raise if a comment in the inclusive range of lines may be a row with a label such as `% fat` or `#2`."""
    if layout.lines.comment_mark or not layout.label_columns:
        return
    comment_lines = first_index + np.flatnonzero(layout.lines.is_comment[first_index : last_index + 1])
    for index in comment_lines.tolist():
        line = layout.lines[index]
        match = COMMENT_MARK.match(line)
        assert match
        mark = match[1]
        comment_text = line[match.end() :]
        candidate_rows = [layout.split_line(index)]
        if mark == "#" and comment_text.startswith(" "):
            # "# " before a key with a digit comments out a row. Before words it may be a label, as in `# of cells`.
            if re.search(r"\d", layout.get_key(index)):
                continue
        elif layout.separator == " ":
            candidate_rows.append(split_cells(comment_text, " "))
        if any(map(layout.is_valid_row, candidate_rows)):
            other_mark = "none" if mark == "#" else '"#"'
            raise AmbiguousTableError(
                f"{describe_line(layout, index)} may be a row or a comment. "
                f'If it is a row, set `comment: {other_mark}`. If it is a comment, set `comment: "{mark}"`.'
            )


def check_single_column(layout: TableLayout, header: TableHeader, is_start_specified: bool) -> None:
    """Raise for a blank line in a table of one column, where it may be a missing value."""
    lines = layout.lines
    row_lines = layout.row_lines
    first_index = layout.start_index
    if header.nearest_line and not is_start_specified:
        header_index, names = header.nearest_line
        # After a one-word header, as opposed to a title, a blank line may be a missing first value.
        if " " not in names[layout.key_column] and not lines.is_comment[header_index]:
            first_index = header_index + 1
    if lines[layout.start_index].strip() == '""' and header.fits_width and not is_start_specified:
        raise AmbiguousTableError(
            f"line {lines.get_line_number(layout.start_index)} is an empty cell, which may be a spacer or a missing "
            f"value. Write NA there, or remove the line.{suggest_bounds(layout, 0, 1)}"
        )
    is_blank = ~lines.is_comment[: row_lines[-1] + 1]
    is_blank[:first_index] = False
    is_blank[row_lines] = False
    if is_blank.any():
        index = int(is_blank.argmax())
        row = int(np.searchsorted(row_lines, index))
        raise AmbiguousTableError(
            f"line {lines.get_line_number(index)} is blank, which in a single column may mean a missing value. "
            f"Write NA there, or remove the line. {_EMPTY_ROW_HINT}{suggest_bounds(layout, row, row)}"
        )


def find_empty_rows(layout: TableLayout, first_index: int, stop_index: int, is_worksheet: bool) -> Array:
    """Return the indices, in the half-open range, of the lines that are rows of empty cells.

    In a text table with several columns, such a line contains separators, which distinguishes it from a blank line.
    """
    lines = layout.lines
    is_empty = ~lines.is_comment[first_index:stop_index]
    is_empty[layout.list_content_lines(first_index, stop_index) - first_index] = False
    if is_empty.any() and not is_worksheet:
        has_cells = lines.find_content(" \f" if layout.separator == "\t" else " \f\t")
        if len(layout.nonempty_columns) == 1:
            has_cells[: layout.row_lines[-1]] = True
        is_empty &= has_cells[first_index:stop_index]
    return first_index + np.flatnonzero(is_empty)


def check_empty_rows(layout: TableLayout, indices: Array) -> None:
    """Raise for the rows of empty cells at `indices`, unless labels or sorted keys show that they are spacers."""
    row_count = len(layout.row_lines)
    following_rows = np.searchsorted(layout.row_lines, indices)
    is_double_spaced = row_count > 2 and len(np.unique(following_rows[following_rows > 0])) == row_count - 1
    if not len(indices) or layout.label_columns or is_double_spaced:
        return
    # The lines beyond the `rows` setting are also evidence for the order of the keys.
    all_row_lines = layout.list_content_lines(layout.start_index)
    for row, index in zip(following_rows.tolist(), indices.tolist(), strict=True):
        if not _is_spacer(layout, all_row_lines, row):
            raise AmbiguousTableError(
                f"line {layout.lines.get_line_number(index)} has only empty cells, and skipping it would shift the "
                f"later rows. {_EMPTY_ROW_HINT}"
            )


def _is_spacer(layout: TableLayout, row_lines: Array, row: int) -> bool:
    """Return whether the keys are sorted around `row`, and do not skip an evenly spaced value just before it."""
    first_row = max(row - _NEIGHBOUR_ROW_COUNT, 0)
    indices = row_lines[first_row : row + _NEIGHBOUR_ROW_COUNT].tolist()
    if not layout.find_key_order(indices):
        return False
    if row == 0:
        return True
    steps = np.abs(np.diff([parse_real(layout.get_key(index)) for index in indices]))
    step_index = row - first_row - 1
    other_steps = np.delete(steps, step_index)
    if not other_steps.size:
        return False
    median_step = np.median(other_steps)
    is_evenly_spaced = median_step > 0 and np.median(np.abs(other_steps - median_step)) <= _STEP_TOLERANCE * median_step
    return not (is_evenly_spaced and steps[step_index] > _MISSING_ROW_STEP_RATIO * median_step)
