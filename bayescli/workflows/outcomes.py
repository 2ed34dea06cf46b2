"""The table of a batch's outcomes, as outcomes.csv and as JSON."""

import csv
import io
import os
from pathlib import Path
from typing import Any

from bayescli.core.errors import SpecError
from bayescli.core.exit_codes import EXIT_FAILURE, EXIT_INVALID_INPUT, EXIT_UNTRUSTED, select_most_severe_code
from bayescli.output import atomic_write
from bayescli.output.summary import to_json_value
from bayescli.workflows.batch import RunOutcome
from bayescli.workflows.sweep import format_setting

STATUS_NAMES = {0: "ok", EXIT_FAILURE: "failed", EXIT_INVALID_INPUT: "refused", EXIT_UNTRUSTED: "untrusted"}
_FILE_NAME = "outcomes.csv"
_STATUS_COLUMNS = ("run", "status", "exit_code")
# A file that begins with these bytes was written by an earlier batch, and may be replaced.
_FILE_SIGNATURE = f"{','.join(_STATUS_COLUMNS)},".encode("utf-8-sig")
# A spreadsheet evaluates a cell that begins with one of these characters.
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def check_output_path(directory: Path, force: bool) -> None:
    """Raise `SpecError` if the table cannot be written to `directory` without replacing an unrelated file."""
    if os.path.lexists(directory) and not directory.is_dir():
        raise SpecError("the output path is not a directory. Choose another with -o.", location=str(directory))
    atomic_write.check_writable(
        directory / _FILE_NAME, lambda existing: existing.read_bytes().startswith(_FILE_SIGNATURE), force
    )


def collect_scalars(outcome: RunOutcome) -> dict[str, Any]:
    """Return the scalar results of a run, under their names in estimates.npz or in the summary."""
    if not outcome.summary:
        return {}
    values = {"log_evidence": outcome.summary["log_evidence"]} | outcome.summary["tuned"]
    for estimate_name, estimate in outcome.summary["estimates"].items():
        for name, marginal in estimate["values"].items():
            values[f"{name}_{estimate_name}"] = marginal["value"]
            values[f"{name}_{estimate_name}_std"] = marginal.get("std")
    return {name: value for name, value in values.items() if isinstance(value, float | int)}


def summarise_outcomes(outcomes: list[RunOutcome]) -> dict[str, Any]:
    """Return the table of `outcomes` in the form that `--json` prints."""
    runs = [
        {
            **_get_status_cells(outcome),
            "skipped": outcome.was_skipped,
            "settings": outcome.settings,
            "figures": collect_scalars(outcome),
            "message": outcome.message,
            "notes": outcome.note_labels,
        }
        for outcome in outcomes
    ]
    exit_code = select_most_severe_code(outcome.exit_code for outcome in outcomes)
    return to_json_value({"status": STATUS_NAMES[exit_code], "runs": runs})


def write_table(outcomes: list[RunOutcome], directory: Path) -> Path:
    """Write one row for each of `outcomes` to outcomes.csv in `directory`, and return the path of that file."""
    rows = [_get_status_cells(outcome) | collect_scalars(outcome) | outcome.settings for outcome in outcomes]
    swept_keys = [key for outcome in outcomes for key in outcome.settings]
    row_keys = [key for row in rows for key in row]
    columns = list(dict.fromkeys([*_STATUS_COLUMNS, *swept_keys, *row_keys, "message", "notes"]))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_cell, columns))
    for row, outcome in zip(rows, outcomes, strict=True):
        cells = row | {"message": outcome.message, "notes": outcome.note_labels}
        writer.writerow(_format_cell(cells.get(column, "")) for column in columns)
    path = directory / _FILE_NAME
    atomic_write.write_atomically(path, lambda stream: stream.write(buffer.getvalue().encode("utf-8-sig", "replace")))
    return path


def _get_status_cells(outcome: RunOutcome) -> dict[str, Any]:
    return {"run": outcome.name, "status": STATUS_NAMES[outcome.exit_code], "exit_code": outcome.exit_code}


def _format_cell(value: Any) -> str:
    """Return `value` as text, with an apostrophe before a string that a spreadsheet would evaluate."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return format_setting(value)
