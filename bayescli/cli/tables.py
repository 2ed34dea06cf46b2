"""The terminal tables of a batch, of `bayes calibrate` and of `bayes compare`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayescli.cli.terminal import (
    format_with_std,
    get_plus_minus_sign,
    print_note,
    print_table,
    supports_unicode_graphics,
)
from bayescli.core.errors import format_list

if TYPE_CHECKING:
    from bayescli.workflows.batch import RunOutcome

_MAX_ESTIMATE_COLUMNS = 4  # The table of a batch shows this many scalar estimates. outcomes.csv has all of them.
_BAR_CHARACTERS = " \u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"  # In order of height.
_MAX_EXPONENTIATED_LOG = 600  # A Bayes factor whose logarithm is larger in magnitude could overflow or underflow.
_MARGINAL_LIKELIHOOD_LABEL = "log marginal likelihood"
_BAYES_FACTOR_LABEL = "Bayes factor"


def print_batch_table(runs: list[RunOutcome]) -> None:
    """Print the status, the duration, the first scalar estimates and the notes of each run."""
    from bayescli.workflows.outcomes import STATUS_NAMES, collect_scalars

    scalars_by_run = [collect_scalars(run) for run in runs]
    solved_scalars = [scalars for scalars in scalars_by_run if scalars]
    common_keys = [key for key in max(scalars_by_run, key=len) if all(key in scalars for scalars in solved_scalars)]
    keys = [key for key in common_keys if not key.endswith("_std")][:_MAX_ESTIMATE_COLUMNS]
    notes_heading = "notes" if any(run.note_labels for run in runs) else ""
    rows = [["run", "status", "seconds", *keys, notes_heading]]
    for run, scalars in zip(runs, scalars_by_run, strict=True):
        cells = [format_with_std(scalars[key], scalars.get(f"{key}_std")) if scalars else "" for key in keys]
        rows.append([run.name, STATUS_NAMES[run.exit_code], _format_duration(run), *cells, run.note_labels])
    print_table(rows)


def _format_duration(run: RunOutcome) -> str:
    if run.was_skipped:
        return "skipped"
    if not run.summary:
        return ""
    return f"{sum(estimate['seconds'] for estimate in run.summary['estimates'].values()):.2f}"


def print_calibration_table(summary: dict[str, Any]) -> None:
    """Print the coverage, the rank histogram and the p-value of each quantity in the summary of a calibration."""
    rows = [["", "level", "coverage", "rank histogram", "p", ""]]
    for quantity in summary["quantities"]:
        rows.append(
            [
                f"{quantity['name']}_{quantity['estimate']}",
                f"{100 * quantity['level']:g}%",
                f"{quantity['coverage']:.1%} {get_plus_minus_sign()} {quantity['coverage_error']:.1%}",
                _format_histogram(quantity["rank_histogram"]),
                f"{quantity['p']:.2g}",
                quantity["fault"] or "ok",
            ]
        )
    print_table(rows)


def _format_histogram(counts: list[int] | None) -> str:
    """Return a bar for each bin on a terminal, and the percentage in each bin elsewhere."""
    if not counts:
        return ""
    if not supports_unicode_graphics():
        return " ".join(f"{100 * count / sum(counts):2.0f}" for count in counts)
    max_height = len(_BAR_CHARACTERS) - 1
    return "".join(2 * _BAR_CHARACTERS[round(max_height * count / max(counts))] for count in counts)


def print_comparison_table(results: list[dict[str, Any]]) -> None:
    """Print one column for each entry of `results`, or one row if there are many, and explain missing Bayes factors."""
    have_same_parent = len({Path(result["folder"]).parent for result in results}) == 1
    columns = []
    for result in results:
        heading = Path(result["folder"]).name if have_same_parent else result["folder"]
        columns.append({"": heading} | _format_comparison_cells(result))
    labels = dict.fromkeys(label for column in columns for label in column)
    final_positions = {_MARGINAL_LIKELIHOOD_LABEL: 1, _BAYES_FACTOR_LABEL: 2}
    sorted_labels = sorted(labels, key=lambda label: final_positions.get(label, 0))
    rows = [[label, *(column.get(label, "") for column in columns)] for label in sorted_labels]
    if len(columns) > len(rows) / 2 + 1:
        rows = [list(row) for row in zip(*rows, strict=True)]
    print_table(rows)

    directories_by_cause: dict[str, list[str]] = {}
    for result in results:
        if result["no_factor_because"]:
            directories_by_cause.setdefault(result["no_factor_because"], []).append(result["folder"])
    for cause, directories in directories_by_cause.items():
        print_note(f"no Bayes factor for {format_list(directories, 2)}: {cause}.")


def _format_comparison_cells(result: dict[str, Any]) -> dict[str, str]:
    """Return the cells of one result, by the label of their row."""
    cells = {"status": result["status"]}
    for estimate_name, method_name in result["methods"].items():
        cells[f"{estimate_name} by"] = method_name
    for key, quantity in result["quantities"].items():
        if "value" in quantity:
            cells[key] = format_with_std(quantity["value"], quantity["std"])
        else:
            cells[f"{key}, rms"] = format_with_std(quantity.get("rms"), quantity["std"])
        if "rms_from_first" in quantity:
            cells[f"{key} minus the first, rms"] = format_with_std(quantity["rms_from_first"])
    for key, value in result["tuned"].items():
        cells[f"{key} (auto)"] = format_with_std(value)
    if result["log_evidence"] is not None:
        standard_error = result["log_evidence_error"] or None
        cells[_MARGINAL_LIKELIHOOD_LABEL] = format_with_std(result["log_evidence"], standard_error)
    log_factor = result["log_bayes_factor"]
    if log_factor is not None:
        is_representable = abs(log_factor) < _MAX_EXPONENTIATED_LOG
        cells[_BAYES_FACTOR_LABEL] = f"{math.exp(log_factor):.3g}" if is_representable else f"exp({log_factor:.0f})"
    return cells
