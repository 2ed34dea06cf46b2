"""Splitting of a line into cells, and parsing and classification of a single cell."""

import csv
import math
import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from statistics import median

from bayescli.files.conversion import MISSING_VALUE_TEXTS, parse_complex

# The character for each value of the `separator` setting. If two split a file equally well, the earlier one is used.
SEPARATORS = {"tab": "\t", ";": ";", "|": "|", ",": ",", "space": " "}

# A worksheet cell that cannot be used as a number is replaced by a placeholder such as `<total in B5>`.
UNSAVED_FORMULA_PREFIX = "<formula"
MERGED_CELL_PREFIX = "<merged cell"
TOTAL_PREFIX = "<total"
PLACEHOLDER_HINTS = {
    UNSAVED_FORMULA_PREFIX: "Its value was never saved. Open the workbook in a spreadsheet program, and save it.",
    MERGED_CELL_PREFIX: "Unmerge it, and write the value or NA in each cell.",
    TOTAL_PREFIX: "Its formula summarises other rows of the table.",
}

_QUOTED_OR_BARE_WORD = re.compile(r'"([^"]*)"|(\S+)')
_FORTRAN_EXPONENT_LETTER = re.compile(r"(?<=[\d.,])[dD](?=[-+]?\d+$)")
# For each decimal mark, a number with thousands separators.
_GROUPED_NUMBERS = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\u2019 \xa0\u202f]\d{3})+(,\d*)?"),
}
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}|\d{1,2}:\d\d")
_PLAIN_NUMBER = re.compile(r"-?[0-9]++(?:[.,][0-9]*+)?(?:[eE][-+]?[0-9]++)?")
_DIGIT = re.compile(r"\d")
# The number of distinct cells whose classification is cached. The checks classify the same labels many times.
_CLASSIFICATION_CACHE_SIZE = 2**13


class CellType(Enum):
    """The type of a cell's content, from which the layout of a table is inferred."""

    MISSING = auto()
    NUMBER = auto()
    # A date or a time of day.
    DATE = auto()
    # Any other text that contains a digit, such as A1.
    IDENTIFIER = auto()
    WORD = auto()


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, stripped and unquoted. The separator " " matches any run of whitespace."""
    if '"' not in line:
        return line.split() if separator == " " else [cell.strip() for cell in line.split(separator)]
    if separator == " ":
        return [quoted_word + bare_word for quoted_word, bare_word in _QUOTED_OR_BARE_WORD.findall(line)]
    if len(line) > csv.field_size_limit():
        csv.field_size_limit(len(line))
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def parse_number(cell: str, decimal_mark: str) -> complex | None:
    """Return the real or complex value of `cell`, NaN for a missing value, or None for any other text."""
    other_mark = "," if decimal_mark == "." else "."
    if other_mark not in cell and "_" not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    if cell.lower() in MISSING_VALUE_TEXTS:
        return math.nan
    if other_mark not in cell:
        value = parse_complex(cell.replace(",", "."))
        if value is not None:
            return value
    normalised = _FORTRAN_EXPONENT_LETTER.sub("e", cell.replace("\N{MINUS SIGN}", "-"))
    if _GROUPED_NUMBERS[decimal_mark].fullmatch(normalised):
        normalised = re.sub(rf"[^-+\d{decimal_mark}]", "", normalised)
    return None if normalised == cell else parse_number(normalised, decimal_mark)


def parse_real(cell: str) -> float:
    """Return the real part of the number in `cell`, or NaN for text. The last comma or point is the decimal mark."""
    value = parse_number(cell, "," if cell.rfind(",") > cell.rfind(".") else ".")
    return math.nan if value is None else value.real


def classify_cell(cell: str) -> CellType:
    """Return the type of `cell`. A number may have either decimal mark."""
    return CellType.NUMBER if _PLAIN_NUMBER.fullmatch(cell) else _classify_irregular_cell(cell)


@lru_cache(_CLASSIFICATION_CACHE_SIZE)
def _classify_irregular_cell(cell: str) -> CellType:
    if cell.lower() in MISSING_VALUE_TEXTS:
        return CellType.MISSING
    # The only numbers that begin with a letter are inf and nan.
    may_be_number = not cell[0].isalpha() or cell[0] in "iInN"
    if may_be_number and (parse_number(cell, ".") is not None or parse_number(cell, ",") is not None):
        return CellType.NUMBER
    if _DATE_OR_TIME.match(cell):
        return CellType.DATE
    return CellType.IDENTIFIER if _DIGIT.search(cell) else CellType.WORD


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return classify_cell(cell) is CellType.NUMBER


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a number nor a missing value."""
    return classify_cell(cell) not in (CellType.MISSING, CellType.NUMBER)


def extract_pattern(label: str) -> str:
    """Replace each run of letters in `label` by `a` and each run of digits by `0`, so that A1 and B12 both give a0."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", label))


def find_likely_separators(lines: Sequence[str]) -> list[str]:
    """Return the separator that gives numbers on most of `lines`, with the fewest text cells beside them.

    If lines such as `2,5` may be two numbers or one, return a comma and a tab. The tab leaves those lines unsplit.
    """
    numeric_rows: dict[str, list[list[str]]] = {}
    for separator in SEPARATORS.values():
        rows = [split_cells(line, separator) for line in lines]
        numeric_rows[separator] = [row for row in rows if any(map(is_number, row))]
    max_row_count = max(map(len, numeric_rows.values()))
    text_counts = {
        separator: median(sum(map(is_text, row)) for row in rows) if 2 * len(rows) > max_row_count else math.inf
        for separator, rows in numeric_rows.items()
    }
    min_text_count = min(text_counts.values())
    best_separators = [separator for separator, count in text_counts.items() if count == min_text_count]
    for separator in best_separators:
        split_row_count = sum(len(row) > 1 for row in numeric_rows[separator])
        if 2 * split_row_count >= max_row_count > 0:
            return [",", "\t"] if separator == "," and "\t" in best_separators else [separator]
    return best_separators[:1]
