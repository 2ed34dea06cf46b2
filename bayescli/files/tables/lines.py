"""An index of the lines of a text.

It is built with NumPy, because creating a million Python strings takes as long as parsing the numbers in them.
"""

import re
from copy import copy
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayescli.core.arrays import Array, iter_blocks

# A spreadsheet error such as #N/A or #DIV/0! is a cell, not a comment.
COMMENT_MARK = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|%|//)")
# Leading padding is skipped with NumPy while at least this many lines have more. For fewer lines, Python is faster.
_MIN_INDENTED_LINE_COUNT = 16
# The text is searched in blocks of this size, which bounds the size of the temporary masks.
_SEARCH_BLOCK_BYTES = 2**17
_BYTE_VALUE_COUNT = 256
# A record in which every quote belongs to a quoted cell, as in RFC 4180. R separates such cells by spaces.
_QUOTED_RECORD = re.compile(rb'(?:[^"\n]*+(?<![^,;|\t ])"(?:[^"]|"")*+"(?![^,;|\s]))++[^"\n]*+\n')
# Two cells that each consist of one quote character are ditto marks, not the delimiters of one cell.
_DITTO_MARKS = re.compile(rb'[^\n]*[,;|\t]"\r?\n[^"\n]*[,;|\t]"\r?\n')


class TextLines:
    """The logical lines of UTF-8 `content`, indexed from 0.

    The physical lines that a quoted cell spans form one logical line. `get_line_number` and `get_index` convert between
    indices and the line numbers that an editor shows.
    """

    def __init__(self, content: bytes) -> None:
        self._index_lines(content)
        # CRLF needs no conversion, since NumPy's parser ignores a carriage return before a line feed.
        if b"\r" in content and (self._bytes[self._find_offsets("\r") + 1] != ord("\n")).any():
            line_ending = rb"\r+\n?" if b"\r\r\n" in content else rb"\r\n?"
            self._index_lines(re.sub(line_ending, b"\n", content))
        # The sorted indices of the physical lines that continue a quoted cell.
        self._continuation_lines = np.empty(0, int)
        if b'"' in content:
            self._join_quoted_lines()
        self._first_index = 0
        self.comment_mark: str | None = None

    def apply_settings(self, skip_count: int, comment_mark: str | None) -> TextLines:
        """Return a view in which the first `skip_count` lines are blank, and only `comment_mark` begins a comment.

        If `comment_mark` is None, each of #, % and // begins a comment.
        """
        view = copy(self)
        view._first_index = self.get_index(skip_count + 1)
        view.comment_mark = comment_mark
        return view

    def __len__(self) -> int:
        return len(self._line_offsets) - 1

    def __getitem__(self, index: int) -> str:
        return self._slice_lines(index, index).decode().rstrip("\r\n") if index >= self._first_index else ""

    def get_line_number(self, index: int) -> int:
        """Return the one-based line number in the file at which the line at `index` begins."""
        following_indices = self._continuation_lines - np.arange(len(self._continuation_lines))
        return int(index + 1 + np.searchsorted(following_indices, index, "right"))

    def get_index(self, line_number: int) -> int:
        """Return the index of the first line that begins on or after the one-based `line_number` of the file."""
        continuation_count = int(np.count_nonzero(self._continuation_lines < line_number - 1))
        return min(line_number - 1 - continuation_count, len(self))

    def join_lines(self, indices: Array) -> bytes:
        """Concatenate the lines at the sorted `indices`, including their line endings."""
        run_ends = np.flatnonzero(np.diff(indices) > 1)
        first_indices = indices[np.append(0, run_ends + 1)]
        last_indices = indices[np.append(run_ends, -1)]
        return b"".join(map(self._slice_lines, first_indices, last_indices, strict=True))

    @cached_property
    def is_comment(self) -> Array:
        """A mask of the lines that are comments."""
        is_comment = _build_byte_mask("#%/ \t")[self._find_first_bytes(" \t")]
        is_comment[: self._first_index] = False
        for index in np.flatnonzero(is_comment).tolist():
            match = COMMENT_MARK.match(self[index])
            is_comment[index] = match is not None and self.comment_mark in (None, match[1])
        return is_comment

    def find_content(self, padding: str) -> Array:
        """Return a mask of the lines that are not comments and contain a character that is not in `padding`."""
        first_bytes = self._find_first_bytes(padding)
        has_content = (first_bytes != ord("\n")) & (first_bytes != ord("\r")) & ~self.is_comment
        for index in np.flatnonzero(_build_byte_mask(padding)[first_bytes] & has_content).tolist():
            has_content[index] = bool(self[index].strip(padding))
        has_content[: self._first_index] = False
        return has_content

    def _find_first_bytes(self, padding: str) -> Array:
        """Return the first byte of each line that is not in `padding`.

        For fewer than `_MIN_INDENTED_LINE_COUNT` lines the result is still a padding byte, which the caller resolves.
        """
        is_padding = _build_byte_mask(padding)
        first_bytes = self._bytes[self._line_offsets[:-1]]
        indented_lines = np.flatnonzero(is_padding[first_bytes])
        indentation = 0
        while len(indented_lines) >= _MIN_INDENTED_LINE_COUNT:
            indentation += 1
            next_bytes = self._bytes[self._line_offsets[indented_lines] + indentation]
            first_bytes[indented_lines] = next_bytes
            indented_lines = indented_lines[is_padding[next_bytes]]
        return first_bytes

    def _index_lines(self, content: bytes) -> None:
        self._content = content if content.endswith(b"\n") else content + b"\n"
        self._bytes = np.frombuffer(self._content, np.uint8)
        self._line_offsets = np.append(-1, self._find_offsets("\n"))
        self._line_offsets += 1

    def _find_offsets(self, character: str) -> Array:
        """Return the byte offset of every occurrence of the ASCII `character`."""
        spans = iter_blocks(len(self._bytes), 1, _SEARCH_BLOCK_BYTES)
        return np.concatenate([np.flatnonzero(self._bytes[span] == ord(character)) + span.start for span in spans])

    def _slice_lines(self, first_index: int, last_index: int) -> bytes:
        return self._content[self._line_offsets[first_index] : self._line_offsets[last_index + 1]]

    def _join_quoted_lines(self) -> None:
        """Replace each line break in a quoted cell by a space.

        Both the first and the last physical line of such a record have an odd number of quotes.
        """
        quote_counts = np.diff(np.searchsorted(self._find_offsets('"'), self._line_offsets))
        unbalanced_lines = np.flatnonzero(quote_counts % 2).tolist()
        if len(unbalanced_lines) < 2:
            return
        content = bytearray(self._content)
        continuation_lines: list[int] = []
        for first_index, last_index in pairwise(unbalanced_lines):
            record = self._slice_lines(first_index, last_index)
            is_already_joined = bool(continuation_lines) and continuation_lines[-1] == first_index
            if is_already_joined or record.lstrip().startswith(b"#") or _DITTO_MARKS.fullmatch(record):
                continue
            if _QUOTED_RECORD.fullmatch(record):
                start = self._line_offsets[first_index]
                content[start : start + len(record) - 1] = re.sub(rb"[\r\n]", b" ", record[:-1])
                continuation_lines.extend(range(first_index + 1, last_index + 1))
        if continuation_lines:
            self._continuation_lines = np.array(continuation_lines)
            self._index_lines(bytes(content))


def _build_byte_mask(characters: str) -> Array:
    """Return a lookup table that is true for the byte values of `characters`."""
    mask = np.zeros(_BYTE_VALUE_COUNT, bool)
    mask[list(characters.encode())] = True
    return mask
