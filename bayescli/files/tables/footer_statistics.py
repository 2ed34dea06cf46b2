"""Detection of trailing rows whose values equal statistics of the rows above them, to the printed precision."""

import math
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

import numpy as np

from bayescli.core.arrays import Array
from bayescli.files.tables.cells import parse_number
from bayescli.files.tables.layout import TableLayout

# The cells of some or all rows, keyed by the row index, in increasing order.
type CellsByRow = dict[int, list[str]]

# The maximum number of labelled rows of statistics that are expected below a table.
MAX_FOOTER_ROW_COUNT = 12
# The maximum number of unlabelled rows, such as a mean and a standard deviation, that are expected below a table.
_MAX_UNLABELLED_FOOTER_ROW_COUNT = 2
# The minimum number of rows whose statistics are searched for below them.
_MIN_SUMMARISED_ROW_COUNT = 3
# The maximum number of columns whose statistics are computed, which bounds the cost for a wide table.
_MAX_COMPARED_COLUMN_COUNT = 8
# A match counts only if a cell would agree with the statistic by chance at most once in this many cases.
_MIN_MATCH_ODDS = 200
# The same odds for an unlabelled mean, whose value is the only evidence. They are relative to the median deviation.
_MIN_UNLABELLED_MEAN_ODDS = 1000
# An unlabelled sum must exceed the largest value by the first factor, and its own rounding error by the second.
_MIN_SUM_RATIO = 2
_MIN_SUM_TO_ERROR_RATIO = 20
# The relative rounding error that is allowed in a floating-point sum.
_SUM_RELATIVE_ERROR = 1e-12
_PERCENT = 100


@dataclass(frozen=True)
class TableBoundary:
    """The index of a row that may lie outside the table. `reason` completes a sentence that begins with its line."""

    row: int
    reason: str


def is_only_label(layout: TableLayout, rows: CellsByRow, row: int, column: int) -> bool:
    """Return whether the label in `column` is the only description of `row`, other than its inherited group labels.

    A summary row leaves the other text columns, such as a description or a unit, empty.
    """
    cells = rows[row]
    if any(cells[other_column] for other_column in layout.label_columns if other_column > column):
        return False
    cells_above = rows[max(other_row for other_row in rows if other_row < row)]
    group_columns = [other_column for other_column in layout.label_columns if other_column < column]
    return all(cells[group_column] in ("", cells_above[group_column]) for group_column in group_columns)


def find_labelled_statistics(layout: TableLayout, rows: CellsByRow, values: Array) -> list[TableBoundary]:
    """Find trailing rows with new labels whose `values`, of shape (rows, columns), are statistics of the others."""
    last_row = len(values) - 1
    if not layout.label_columns or len(values) <= _MIN_SUMMARISED_ROW_COUNT or layout.has_row_key(rows[last_row]):
        return []
    labels = [[cells[column] for column in layout.label_columns] for cells in rows.values()]
    has_single_label = any(is_only_label(layout, rows, last_row, column) for column in layout.label_columns)
    if labels.count(labels[-1]) > 1 or not has_single_label:
        return []
    columns = [column for column in values.real.T if np.isfinite(column[-1])][:_MAX_COMPARED_COLUMN_COUNT]
    match_counts = Counter(row for column in columns for row in _find_footer_starts(rows, column))
    # Two matching columns suffice: one may match by chance, and another may be printed too coarsely to match.
    min_match_count = min(len(columns), 2)
    return [
        TableBoundary(row, "contains a statistic of the rows above it")
        for row, match_count in match_counts.items()
        if match_count >= min_match_count
    ]


@np.errstate(all="ignore")
def find_unlabelled_statistics(layout: TableLayout, rows: CellsByRow, values: Array) -> list[TableBoundary]:
    """Find trailing rows of an unlabelled table that contain the column sums, or the mean of a single column."""
    if layout.label_columns:
        return []
    boundaries = []
    columns = values.real.T[:_MAX_COMPARED_COLUMN_COUNT]
    first_row = max(len(values) - _MAX_UNLABELLED_FOOTER_ROW_COUNT, _MIN_SUMMARISED_ROW_COUNT + 1)
    for row in range(first_row, len(values)):
        sum_count = 0
        for column in columns:
            value = column[row]
            data = column[:row][np.isfinite(column[:row])]
            error = _find_rounding_error(rows[row], value)
            if len(data) <= _MIN_SUMMARISED_ROW_COUNT or math.isinf(error):
                continue
            # A sum of 12.00 may be printed as 12, but it still matches to the precision of the data.
            sum_error = min(error, _find_rounding_error(rows[row - 1], column[row - 1]))
            if _is_sum(data, value, sum_error):
                sum_count += 1
            if len(layout.nonempty_columns) == 1 and _is_mean(data, value, error):
                boundaries.append(TableBoundary(row, "contains the mean of the rows above it"))
        if sum_count >= min(len(columns), 2):
            boundaries.append(TableBoundary(row, "contains the sum of the rows above it"))
    return boundaries


def _is_sum(data: Array, value: float, error: float) -> bool:
    """Return whether `value`, with the rounding `error`, matches the sum of `data` too precisely for chance."""
    is_match = abs(value - data.sum()) <= error < abs(value) / _MIN_SUM_TO_ERROR_RATIO
    return bool(is_match and abs(value) > _MIN_SUM_RATIO * np.abs(data).max())


def _is_mean(data: Array, value: float, error: float) -> bool:
    """Return whether `value`, with the rounding `error`, matches the mean of `data` too precisely for chance."""
    if abs(value - data.mean()) > error:
        return False
    deviations = np.abs(data - value)
    # A full period of a wave begins and ends at its mean, and a baseline may also lie at the mean.
    is_repeated = deviations.min() <= max(error, _SUM_RELATIVE_ERROR * np.abs(data).max())
    return bool(_MIN_UNLABELLED_MEAN_ODDS * error < np.median(deviations) and not is_repeated)


def _find_footer_starts(rows: CellsByRow, column: Array) -> set[int]:
    """Return each row such that all values of `column` from that row on are statistics of the values above it."""
    last_rows = range(max(len(column) - MAX_FOOTER_ROW_COUNT - _MIN_SUMMARISED_ROW_COUNT, 0), len(column))
    errors = np.array([_find_rounding_error(rows[row], column[row]) for row in last_rows])
    footer_starts = set()
    for offset in range(_MIN_SUMMARISED_ROW_COUNT, len(last_rows)):
        row = last_rows[offset]
        data = column[:row][np.isfinite(column[:row])]
        has_enough_data = len(data) >= _MIN_SUMMARISED_ROW_COUNT
        if has_enough_data and _are_statistics(data, column[row:], errors[:offset].min(), errors[offset:]):
            footer_starts.add(row)
    return footer_starts


@np.errstate(all="ignore")
def _are_statistics(data: Array, footer: Array, data_error: float, footer_errors: Array) -> bool:
    """Return whether every value of `footer` is a statistic of `data`, and one is too precise to match by chance.

    `data_error` and `footer_errors` are the rounding errors of the printed cells.
    """
    mean = data.mean()
    std = data.std(ddof=1)
    standard_error = std / np.sqrt(len(data))
    statistics = [len(data), data.sum(), mean, std, data.std(), std**2, standard_error, _PERCENT * std / mean]
    # If the data have ties, as at a detection limit, an ordinary row is likely to equal an order statistic.
    if len(np.unique(data)) == len(data):
        statistics += [data.min(), data.max(), np.median(data)]
    differences = np.nanmin(np.abs(footer[:, None] - np.array(statistics)), axis=1)
    # A mean of 3.00 may be printed as 3, but it still matches to the precision of the data.
    match_errors = np.where(differences <= data_error, np.minimum(footer_errors, data_error), footer_errors)
    is_precise = _MIN_MATCH_ODDS * match_errors < np.maximum(std, np.abs(footer - mean))
    are_all_matches = (differences <= footer_errors).all() and np.isfinite(footer_errors).all()
    return bool(std > 0 and are_all_matches and is_precise.any())


def _find_rounding_error(cells: list[str], value: float) -> float:
    """Return half a unit in the last printed digit of the cell that contains `value`, or infinity if it is unknown."""
    cell = next((cell for cell in cells if value in (parse_number(cell, "."), parse_number(cell, ","))), "")
    try:
        exponent = Decimal(cell.replace(",", ".")).as_tuple().exponent
    except InvalidOperation:
        return math.inf
    if not isinstance(exponent, int):
        return math.inf
    return max(float(f"0.5e{exponent}"), _SUM_RELATIVE_ERROR * abs(value))
