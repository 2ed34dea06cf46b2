"""Lookup of column names in the lines above a table's first row."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayescli.core.errors import SpecError, suggest_name
from bayescli.files.tables.cells import is_text, split_cells
from bayescli.files.tables.layout import SAMPLE_LINE_COUNT, TableLayout
from bayescli.files.tables.lines import COMMENT_MARK

_COLUMN_NUMBER_HINT = "Select the column by its number, counted from 0."


class ColumnNames(list[str]):
    """The normalised names in one line."""

    def find_columns(self, name: str) -> list[int]:
        """Return the columns that have `name`. Case matters only if it distinguishes two names, such as t and T."""
        name = _normalise_name(name)
        columns = self._columns_by_folded_name.get(name.casefold(), [])
        exact_matches = [column for column in columns if self[column] == name]
        return exact_matches if exact_matches else columns

    @cached_property
    def _columns_by_folded_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self):
            columns.setdefault(name.casefold(), []).append(column)
        return columns


class HeaderLine(NamedTuple):
    """One way to split the line at `line_index` into column names."""

    line_index: int
    names: ColumnNames


class TableHeader:
    """The lines above the first row of `layout` that may name its columns."""

    def __init__(self, layout: TableLayout) -> None:
        self._layout = layout

    @property
    def fits_width(self) -> bool:
        """Whether the line nearest to the first row has as many names as a row has cells."""
        return bool(self._candidates) and len(self._candidates[0].names) == self._layout.width

    @cached_property
    def nearest_line(self) -> HeaderLine | None:
        """The line nearest to the first row, if it has text above every dense column."""
        for candidate in self._candidates:
            is_nearest = candidate.line_index == self._candidates[0].line_index
            if is_nearest and self._has_name_for_each_column(candidate.names):
                return candidate
        return None

    def list_names(self) -> list[str]:
        """Return the names in the nearest line if it names every numeric column, and otherwise an empty list."""
        if not self.fits_width:
            return []
        names = self._candidates[0].names
        return names if all(names[column] for column in self._layout.numeric_columns) else []

    def has_name(self, name: str) -> bool:
        """Return whether any line above the first row contains `name`."""
        return any(candidate.names.find_columns(name) for candidate in self._candidates)

    def is_name_nearest(self, name: str) -> bool:
        """Return whether `name` is in a full-width line, with no numeric line between that and the first row."""
        layout = self._layout
        for index, names in self._candidates:
            if len(names) == layout.width and names.find_columns(name):
                lines_between = layout.list_content_lines(index + 1, layout.start_index).tolist()
                return not any(map(layout.has_number, lines_between))
        return False

    def find_column(self, name: str) -> tuple[int, int]:
        """Return the index of the line that contains `name`, and the index of its column."""
        width = self._layout.width
        for index, names in self._candidates:
            columns = names.find_columns(name)
            if len(columns) > 1:
                raise SpecError(f"{len(columns)} columns are named '{name}'. {_COLUMN_NUMBER_HINT}", "column")
            if columns and len(names) == width:
                return index, columns[0]
            if columns:
                raise self._create_width_error(index, len(names))
        if not self._candidates:
            raise SpecError(f"there is no header in which to find '{name}'. {_COLUMN_NUMBER_HINT}", "column")
        names = next((names for _, names in self._candidates if len(names) == width), self._candidates[0].names)
        raise SpecError(f"there is no column '{name}'. {suggest_name(name, filter(None, names))}", "column")

    def _create_width_error(self, index: int, name_count: int) -> SpecError:
        width = self._layout.width
        hint = "Correct the header, or select the column by its number, counted from 0."
        if name_count + 1 == width:
            hint = f"If each row begins with a row name, as R writes them, name that column too. {hint}"
        line_number = self._layout.lines.get_line_number(index)
        return SpecError(
            f"line {line_number} has {name_count} names, but the rows have {width} cells. {hint}", "column"
        )

    @cached_property
    def _candidates(self) -> list[HeaderLine]:
        """The possible header lines, nearest first. The header of an earlier table is excluded."""
        layout = self._layout
        comment_lines = np.flatnonzero(layout.lines.is_comment[: layout.start_index])
        indices = np.sort(np.append(comment_lines, layout.list_content_lines(0, layout.start_index)))
        # A header is near the first row or, if `first_line` skips many rows, near the top of the file.
        indices = np.delete(indices, slice(SAMPLE_LINE_COUNT, max(len(indices) - SAMPLE_LINE_COUNT, 0)))
        candidates: list[HeaderLine] = []
        has_complete_header = False
        for index in indices[::-1].tolist():
            if self._is_like_row(index):
                if has_complete_header:
                    break
                # `first_line` may skip any number of rows, of which only the first or the last may be a numeric header.
                if candidates and index > 0 and layout.has_row_types(layout.split_line(index - 1)):
                    continue
            for names in filter(any, split_names(layout, index)):
                candidates.append(HeaderLine(index, names))
                if self._has_name_for_each_column(names):
                    has_complete_header = True
        return candidates

    def _is_like_row(self, index: int) -> bool:
        layout = self._layout
        if layout.lines.is_comment[index]:
            return False
        return layout.has_number(index) and layout.has_row_types(layout.split_line(index))

    def _has_name_for_each_column(self, names: list[str]) -> bool:
        layout = self._layout
        return len(names) == layout.width and all(is_text(names[column]) for column in layout.dense_columns)


def find_later_header(layout: TableLayout, name: str) -> int | None:
    """Return the index of a line with `name` below metadata, such as `Temperature,25`, that were inferred as rows."""
    for index in layout.list_content_lines(layout.start_index)[:SAMPLE_LINE_COUNT].tolist():
        has_number = layout.has_number(index)
        if has_number and not any(map(is_text, layout.split_line(index))):
            break
        may_be_header = index == layout.start_index or not has_number
        if may_be_header and is_text(name) and has_name_in_line(layout, index, name):
            return index
    return None


def has_name_in_line(layout: TableLayout, index: int, name: str) -> bool:
    """Return whether the line at `index` contains the column name `name`."""
    return any(names.find_columns(name) for names in split_names(layout, index))


def split_names(layout: TableLayout, index: int) -> Iterator[ColumnNames]:
    """Yield each way to split a line into names. A leading comment mark may be part of a name, such as `% yield`."""
    line = layout.lines[index]
    mark = COMMENT_MARK.match(line)
    variants = [line[mark.end() :], line] if mark else [line]
    for text in variants:
        names = split_cells(text, layout.separator)
        if layout.separator == " " and len(names) != layout.width and '"' not in text:
            # The names may contain single spaces.
            names = re.split(r"\s{2,}|\t", text.strip())
        while len(names) > layout.width and not names[-1]:
            names.pop()
        # Some instruments write a trailing separator after each row, but not after the header.
        if len(names) + 1 == layout.width and layout.nonempty_columns[-1] < len(names):
            names.append("")
        yield ColumnNames(map(_normalise_name, names))


def _normalise_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).strip().strip("'\"").split())
