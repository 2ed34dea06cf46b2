"""Export to a CSV table in long format, with one row for each element of each estimate."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import IO, Any, override

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.core.errors import format_list
from bayescli.output.contents import ELEMENTWISE_FIELDS, find_quantity_keys, get_trusted_mask, has_problem_axis
from bayescli.output.export.base import Exporter
from bayescli.output.stored_result import Results

# A user's table is unlikely to have this column, so it also identifies an export.
_STATUS_COLUMN = "bayescli_status"
# Excel and LibreOffice load at most this many rows.
_MAX_SPREADSHEET_ROW_COUNT = 2**20
# Rows are formatted in blocks of this size, which bounds the memory of their Python objects.
_BLOCK_ROW_COUNT = 2**16
# At most this much of an existing file is read to recognise the header, which is far shorter.
_MAX_HEADER_BYTES = 1000

# For each value of the column `name`, the key in estimates.npz of each numeric column.
type _ColumnKeys = dict[str, dict[str, str]]


class CsvExporter(Exporter):
    """Writes every array except the covariance matrices, the resolution matrices and the samples."""

    required_archives = ("estimates",)

    @override
    def write_results(self, stream: IO[bytes], results: Results) -> list[str]:
        matrix_keys = [key for key in results if key.endswith(("_covariance", "_resolution"))]
        column_keys = _group_keys(results, {*matrix_keys, "trusted"})
        header = _build_header(results, column_keys)
        if not "".join(column_keys).isascii():
            # Without a byte-order mark, Excel decodes UTF-8 with a legacy code page.
            stream.write(codecs.BOM_UTF8)
        _write_rows(stream, [header])
        row_count = 1
        for name, keys in column_keys.items():
            for block in _iterate_row_blocks(results, name, keys):
                _write_rows(stream, zip(*(block.get(column, repeat("")) for column in header), strict=False))
                row_count += len(block["value"])
        omitted_items = list(matrix_keys)
        if "samples.npz" in results.summary["outputs"]:
            omitted_items.append("the samples")
        notes = []
        if omitted_items:
            notes.append(f"the table omits {format_list(omitted_items)}. Export to .mat or .nc to include them.")
        if row_count > _MAX_SPREADSHEET_ROW_COUNT:
            notes.append(
                f"the table has {row_count:,} rows, but a spreadsheet shows only {_MAX_SPREADSHEET_ROW_COUNT:,}."
            )
        return notes

    @override
    def is_generated(self, path: Path) -> bool:
        with path.open("rb") as stream:
            header = stream.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8)
        return header.startswith(b"name,") and header.rstrip().endswith(f",{_STATUS_COLUMN}".encode())


def _write_rows(stream: IO[bytes], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    stream.write(text.getvalue().encode())


def _group_keys(results: Results, excluded_keys: set[str]) -> _ColumnKeys:
    """Group the arrays of each quantity and estimator. Any other array forms a group with only the column `value`."""
    column_keys: _ColumnKeys = {}
    for quantity, keys_by_estimator in find_quantity_keys(results).items():
        truth_keys = {"truth": f"{quantity}_truth"} if f"{quantity}_truth" in results.estimates else {}
        column_keys |= {keys["value"]: keys | truth_keys for keys in keys_by_estimator.values()}
    used_keys = excluded_keys.union(*(keys.values() for keys in column_keys.values()))
    return column_keys | {key: {"value": key} for key in results if key not in used_keys}


def _build_header(results: Results, column_keys: _ColumnKeys) -> list[str]:
    """Return the names of the columns that at least one row needs."""
    header = ["name"]
    if get_trusted_mask(results) is not None:
        header.append("problem")
    axis_count = max(
        results[name].ndim - 1 if has_problem_axis(results, name) else results[name].ndim for name in column_keys
    )
    header += [f"index_{axis}" for axis in range(axis_count)]
    if any(np.iscomplexobj(results[name]) for name in column_keys):
        header.append("part")
    used_columns = {column for keys in column_keys.values() for column in keys}
    header += [column for column in [*ELEMENTWISE_FIELDS, "truth"] if column in used_columns]
    return [*header, _STATUS_COLUMN]


def _iterate_row_blocks(results: Results, name: str, keys: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Yield the rows for `name` in blocks, each as a mapping from a column's name to an iterable of its cells."""
    values = results[name]
    trusted_mask = get_trusted_mask(results) if has_problem_axis(results, name) else None
    index_columns = [f"index_{axis}" for axis in range(values.ndim)]
    if trusted_mask is not None:
        index_columns.insert(0, "problem")
    # A spreadsheet would evaluate a name that begins like a formula. Only an edited result directory can have one.
    label = name if name.isidentifier() else f"'{name}"
    parts = ("real", "imag") if np.iscomplexobj(values) else ("real",)
    for part in parts:
        for elements in iter_blocks(values.size, 1, _BLOCK_ROW_COUNT):
            indices = np.unravel_index(np.arange(elements.start, elements.stop), np.atleast_1d(values).shape)
            block: dict[str, Any] = {"name": repeat(label), "part": repeat(part)}
            block |= {column: index.tolist() for column, index in zip(index_columns, indices, strict=False)}
            block |= {column: _to_cells(getattr(results[key].flat[elements], part)) for column, key in keys.items()}
            if trusted_mask is None:
                block[_STATUS_COLUMN] = repeat(results.summary["status"])
            else:
                block[_STATUS_COLUMN] = np.where(trusted_mask[indices[0]], "ok", "untrusted").tolist()
            yield block


def _to_cells(values: Array) -> list[Any]:
    """Convert `values` to Python floats, with an empty string for NaN."""
    return np.where(np.isnan(values), "", values.astype(float).astype(object)).tolist()
