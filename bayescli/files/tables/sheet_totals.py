"""Detection of worksheet cells whose formulas summarise other rows, such as a total below a column."""

import re
from collections import defaultdict

from openpyxl.utils import column_index_from_string

# String literals and references to other sheets do not refer to rows of this sheet.
_STRING_OR_EXTERNAL_REFERENCE = re.compile(r'"[^"]*"|![$\w]+(?::[$\w]+)?')
# A cell such as B2, or a range such as B2:C9.
_REFERENCE = re.compile(r"(?<![\w.])([A-Z]{1,3})(\d+)(?::([A-Z]{1,3})(\d+))?(?![\w(])")
# A structured reference to an entire column of an Excel table, such as Table1[b] or [b].
_TABLE_COLUMN = re.compile(r"\[[^\[\]@#]+\](?![\w'])")
# A structured reference to the row that contains the formula.
_SAME_ROW_REFERENCE = re.compile(r"\[\[#This Row\],[^\]]*\](?::\[[^\]]*\])?\]|\[@\[[^\]]*\]\]")
# A formula that is repeated in this many adjacent rows computes a column, such as a moving sum, and is not a total.
_MIN_FILLED_ROW_COUNT = 3


def may_summarise_rows(formula: str) -> bool:
    """Return whether `formula` has a range, a structured reference or several references, as any total does."""
    formula = _simplify_formula(formula)
    return ":" in formula or "[" in formula or len(_REFERENCE.findall(formula)) > 1


def find_totals(formulas: dict[tuple[int, int], str]) -> list[tuple[int, int]]:
    """Return the (row, column) of each of `formulas` that summarises other rows and is not filled down its column."""
    rows_by_pattern: defaultdict[tuple[int, str], set[int]] = defaultdict(set)
    for (row, column), formula in formulas.items():
        rows_by_pattern[column, re.sub(r"\d+", "", formula)].add(row)
    totals = []
    for (column, _), rows in rows_by_pattern.items():
        filled_rows: set[int] = set()
        for row in rows:
            run = range(row, row + _MIN_FILLED_ROW_COUNT)
            if rows.issuperset(run):
                filled_rows.update(run)
        totals += [(row, column) for row in rows - filled_rows if _is_summary(formulas[row, column], row, column)]
    return totals


def _is_summary(formula: str, row: int, column: int) -> bool:
    """Return whether the formula at (`row`, `column`) aggregates several other rows."""
    formula = _simplify_formula(formula)
    referenced_rows = set()
    for first_letters, first_row, last_letters, last_row in _REFERENCE.findall(formula):
        first_column = column_index_from_string(first_letters)
        if last_row and int(last_row) > int(first_row):
            is_same_column = first_column <= column <= column_index_from_string(last_letters)
            if int(last_row) < row or (is_same_column and int(first_row) > row):
                return True
        elif first_column == column:
            referenced_rows.add(first_row)
    return len(referenced_rows) > 1 or _TABLE_COLUMN.search(formula) is not None


def _simplify_formula(formula: str) -> str:
    """Remove the parts that cannot refer to other rows of this sheet, and the `$` of absolute references."""
    return _SAME_ROW_REFERENCE.sub("", _STRING_OR_EXTERNAL_REFERENCE.sub("", formula)).replace("$", "")
