"""Selection of the table that the settings refer to, and of the layouts in which its lines can be read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files.tables.cells import SEPARATORS, CellType, find_likely_separators, is_number, is_text
from bayescli.files.tables.errors import AmbiguousTableError, describe_line
from bayescli.files.tables.header import TableHeader, find_later_header, has_name_in_line
from bayescli.files.tables.interpretation import SheetInfo, TableInterpretation
from bayescli.files.tables.layout import TableLayout, sample_lines
from bayescli.files.tables.lines import TextLines
from bayescli.files.tables.table_start import count_header_rows
from bayescli.files.text import decode_text
from bayescli.settings import FileArray

# A column name, a zero-based column number, a list of them, or None for all columns.
type ColumnSelection = str | int | list[str | int] | None

_DOS_END_OF_FILE = b"\x1a"


@dataclass(frozen=True)
class _Sample:
    """The indices of the lines from which a layout is inferred."""

    indices: list[int]
    # The index of the header line, if it was located by searching for a column name.
    header_index: int | None = None


def read_text_table(path: Path, settings: FileArray) -> Table:
    """Decode the text file at `path`, and return the table that `settings` select."""
    content = path.read_bytes()
    if not content.isascii():
        content = decode_text(content).encode()
    content = content.rstrip(_DOS_END_OF_FILE)
    if b"\0" in content:
        raise SpecError("the content is not text. Save it as CSV in UTF-8, or give it the extension of its format.")
    return Table(TextLines(content), settings)


class Table:
    """The table that `settings` select from `lines`. `sheet` is None unless the lines were made from a worksheet."""

    def __init__(self, lines: TextLines, settings: FileArray, sheet: SheetInfo | None = None) -> None:
        skip_count = 0 if settings.skip is None else settings.skip
        self._lines = lines.apply_settings(skip_count, settings.comment)
        self._settings = settings
        self._sheet = sheet
        self._specified_start = None
        if settings.first_line:
            if settings.first_line <= skip_count:
                raise SpecError(f"skip excludes line {settings.first_line}. Reduce skip, or remove it.", "first_line")
            self._specified_start = self._lines.get_index(settings.first_line)
        self._initial_sample = sample_lines(self._lines, 0 if self._specified_start is None else self._specified_start)
        if not self._initial_sample:
            raise SpecError(self._explain_no_numbers())
        self._interpretations: dict[tuple[int, int, int | None], list[TableInterpretation]] = {}

    def read_columns(self, columns: ColumnSelection) -> Array:
        """Return a vector for a single column, and an array of shape (rows, columns) for a list or for None."""
        if isinstance(columns, list):
            return self._read_unambiguously(columns)
        if columns is None:
            return self._read_unambiguously([])
        return self._read_unambiguously([columns])[:, 0]

    def _read_unambiguously(self, columns: list[str | int]) -> Array:
        """Read `columns` under every interpretation, and raise SpecError unless exactly one is plausible."""
        first_name = next((column for column in columns if isinstance(column, str)), None)
        interpretations = self._get_interpretations(self._select_sample(first_name))
        arrays = []
        errors = []
        for interpretation in interpretations:
            try:
                arrays.append(interpretation.read_columns(columns))
            except SpecError as error:
                errors.append(error)
        ambiguity_errors = [error for error in errors if isinstance(error, AmbiguousTableError)]
        if len(arrays) + len(ambiguity_errors) > 1:
            layout = interpretations[0].layout
            raise SpecError(
                f"{describe_line(layout, layout.start_index)} could be two columns, or one number with a decimal "
                'comma. Specify which with `decimal: "."` or `decimal: ","`.'
            )
        if not arrays:
            raise ambiguity_errors[0] if ambiguity_errors else errors[0]
        return arrays[0]

    def _explain_no_numbers(self) -> str:
        if self._settings.first_line:
            return f"there are no numbers on or after line {self._settings.first_line}. Reduce first_line."
        if self._settings.skip:
            return f"there are no numbers after line {self._settings.skip}. Reduce skip."
        if self._lines.is_comment.any():
            return "there are no numbers outside comments. If labels begin with #, % or //, set `comment: none`."
        return "there are no numbers. Check that this is the right file."

    def _select_sample(self, name: str | None) -> _Sample:
        """Return the sample of the table that has the column `name`, or of the first table if `name` is None.

        Most lines of the initial sample may belong to metadata above that table, or to a larger table below it.
        """
        if self._specified_start is not None:
            return _Sample(self._initial_sample)
        layout = self._initial_layouts[0]
        header = TableHeader(layout)
        for block in layout.find_earlier_blocks(self._initial_sample):
            if self._is_requested_block(layout, header, block, name):
                return _Sample(block)
        if name is None or header.has_name(name):
            return _Sample(self._initial_sample)
        header_index = find_later_header(layout, name)
        if header_index is None:
            header_lines = layout.row_lines[: count_header_rows(layout, header)].tolist()
            header_index = next((index for index in header_lines if has_name_in_line(layout, index, name)), None)
        indices = [] if header_index is None else sample_lines(self._lines, header_index + 1)
        return _Sample(indices, header_index) if indices else _Sample(self._initial_sample)

    def _is_requested_block(self, layout: TableLayout, header: TableHeader, block: list[int], name: str | None) -> bool:
        """Return whether the lines in `block`, which lie above the first row of `layout`, are the requested table."""
        block_layout = TableLayout(self._lines, block, layout.separator)
        block_header = TableHeader(block_layout)
        if name is not None:
            # The name may also occur as the title of a block of metadata.
            is_title = header.is_name_nearest(name) and bool(block_layout.label_columns)
            return block_header.is_name_nearest(name) and not is_title
        if sum(not any(map(is_text, layout.split_line(index))) for index in block) > 1:
            return True
        has_several_numbers = min(sum(map(is_number, layout.split_line(index))) for index in block) > 1
        if block_header.nearest_line is None:
            is_followed_by_metadata = (
                bool(layout.label_columns) and len(layout.dense_columns) == 1 and header.nearest_line is None
            )
            return has_several_numbers and is_followed_by_metadata
        row_count = self._settings.rows
        # In a printed report, other numbers separate a table of results from the data below it.
        lines_between = [index for index in self._initial_sample if block[-1] < index < layout.start_index]
        is_adjacent = not any(map(layout.has_number, lines_between))
        resembles_data = has_several_numbers or block_layout.key_type is not CellType.WORD
        if (resembles_data and is_adjacent) or row_count == len(block):
            return True
        # Any other block is metadata or results, even if it has a header, unless `rows` may refer to a part of it.
        if row_count is not None and row_count < len(block):
            raise AmbiguousTableError(
                f"{describe_line(layout, block[0])} may begin the table, or a block of metadata. "
                f"If it begins the table, set `first_line: {self._lines.get_line_number(block[0])}`. "
                f"Otherwise, set `first_line: {self._lines.get_line_number(layout.start_index)}`."
            )
        return False

    @cached_property
    def _initial_layouts(self) -> list[TableLayout]:
        return self._build_layouts(self._initial_sample, self._specified_start)

    def _build_layouts(self, sample: list[int], start_index: int | None) -> list[TableLayout]:
        """Return one layout, or two if a line such as `2,5` may be two numbers or one."""
        settings = self._settings
        if settings.separator:
            separators = [SEPARATORS[settings.separator]]
        else:
            separators = find_likely_separators([self._lines[index] for index in sample])
        if len(separators) > 1 and settings.decimal:
            separators = [","] if settings.decimal == "." else ["\t"]
        layouts = [TableLayout(self._lines, sample, separator, start_index) for separator in separators]
        # A header that has a name for each column resolves the ambiguity.
        layouts_with_header = [layout for layout in layouts if TableHeader(layout).fits_width]
        return layouts_with_header[:1] if layouts_with_header else layouts

    def _get_interpretations(self, sample: _Sample) -> list[TableInterpretation]:
        cache_key = (sample.indices[0], len(sample.indices), sample.header_index)
        if cache_key not in self._interpretations:
            if sample.indices is self._initial_sample:
                layouts = self._initial_layouts
            else:
                layouts = self._build_layouts(sample.indices, None)
            self._interpretations[cache_key] = [
                TableInterpretation(self._restrict_layout(layout, sample), self._settings, self._sheet)
                for layout in layouts
            ]
        return self._interpretations[cache_key]

    def _restrict_layout(self, layout: TableLayout, sample: _Sample) -> TableLayout:
        """Infer `layout` again from only the rows that lie below the sample's header and within the `rows` setting."""
        start_index = layout.start_index
        if sample.header_index is not None:
            start_index = max(start_index, sample.header_index + 1)
        row_count = self._settings.rows
        if row_count is None and start_index == layout.start_index:
            return layout
        row_lines = layout.list_content_lines(start_index)[:row_count]
        row_sample = [index for index in sample.indices if start_index <= index <= row_lines[-1]]
        if not row_sample:
            row_sample = [int(row_lines[0])]
        return TableLayout(self._lines, row_sample, layout.separator, start_index, row_count)
