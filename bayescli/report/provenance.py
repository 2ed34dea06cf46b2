"""The sections that record how a result was obtained: its methods, its checks, its spec and its input files."""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from bayescli.output.interval_labels import describe_interval_source
from bayescli.report.elements import ReportElement, ReportTable

# Every list and table of text is truncated to this many entries, which bounds the size of the page.
MAX_ROW_COUNT = 100
# A list in the spec is shown in full up to this many items. A longer one is shown by its first few.
_MAX_SPEC_ITEM_COUNT = 200
_ABRIDGED_ITEM_COUNT = 5
# The rows of a matrix divide that allowance between them, but each may have at least this many items.
_MIN_ROW_ITEM_COUNT = 12
# The limits, in characters, on the entire spec, on each string in it, and on the length of its lines.
_MAX_SPEC_LENGTH = 100_000
_MAX_STRING_LENGTH = 10_000
_SPEC_LINE_WIDTH = 110
# A diagnostic that is a list is shown by this many of its first items.
_MAX_DIAGNOSTIC_ITEM_COUNT = 6


def build_methods_section(summary: Mapping[str, Any]) -> list[ReportElement]:
    """Return the method and the diagnostics of each estimate, the log marginal likelihood, and the table of checks."""
    section: list[ReportElement] = []
    for estimator, entry in summary["estimates"].items():
        diagnostics = {key: value for key, value in entry.items() if key not in ("method", "reason", "values")}
        paragraph = f"The {estimator} estimate was computed with the method {entry['method']}: {entry['reason']}."
        interval_source = describe_interval_source(estimator, entry)
        section.append(f"{paragraph} Its intervals are from {interval_source}." if interval_source else paragraph)
        section.append(ReportTable([], list(_flatten_diagnostics(diagnostics))[:MAX_ROW_COUNT]))
    if summary.get("log_evidence") is not None:
        section.append(f"The log marginal likelihood (log_evidence) is {_format_value(summary['log_evidence'])}.")
    rows = [
        [check["name"], check["estimate"], "passed" if check["passed"] else "FAILED", check["message"]]
        for check in summary["checks"][:MAX_ROW_COUNT]
    ]
    return [*section, ReportTable(["check", "estimator", "outcome", "details"], rows)]


def build_provenance_section(summary: Mapping[str, Any]) -> list[ReportElement]:
    """Return the digests of the input files, and the versions of the software."""
    section: list[ReportElement] = []
    file_rows = [[name, digest] for name, digest in summary.get("files", {}).items()]
    if file_rows:
        section.append(ReportTable(["file", "SHA-256"], file_rows[:MAX_ROW_COUNT]))
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    return [*section, f"The problem was solved with {versions}."]


def format_spec(summary: Mapping[str, Any]) -> str:
    """Return the resolved spec as YAML, with long lists and strings abridged."""
    spec = _shorten_value(summary["spec"], _MAX_SPEC_ITEM_COUNT)
    text = yaml.safe_dump(spec, sort_keys=False, allow_unicode=True, default_flow_style=None, width=_SPEC_LINE_WIDTH)
    if len(text) > _MAX_SPEC_LENGTH:
        return f"{text[:_MAX_SPEC_LENGTH]}\n... The rest is in summary.json."
    return text


def _shorten_value(value: Any, max_item_count: int) -> Any:
    if isinstance(value, dict):
        return {key: _shorten_value(item, max_item_count) for key, item in value.items()}
    if isinstance(value, str) and len(value) > _MAX_STRING_LENGTH:
        return f"{value[:_MAX_STRING_LENGTH]} ..."
    if not isinstance(value, list):
        return value
    if len(value) > max_item_count:
        first_items = _shorten_value(value[:_ABRIDGED_ITEM_COUNT], max_item_count)
        return [*first_items, f"... and {len(value) - _ABRIDGED_ITEM_COUNT:,} more, in summary.json"]
    max_row_item_count = max(max_item_count // max(len(value), 1), _MIN_ROW_ITEM_COUNT)
    return [_shorten_value(item, max_row_item_count if isinstance(item, list) else max_item_count) for item in value]


def _flatten_diagnostics(diagnostics: Mapping[str, Any], prefix: str = "") -> Iterator[list[str]]:
    """Yield the dotted key and the formatted value of each entry of the nested `diagnostics` that is not None."""
    for key, value in diagnostics.items():
        if isinstance(value, dict):
            yield from _flatten_diagnostics(value, f"{prefix}{key}.")
        elif value is not None:
            yield [prefix + key, _format_value(value)]


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        items = [_format_value(item) for item in value[:_MAX_DIAGNOSTIC_ITEM_COUNT]]
        if len(value) > _MAX_DIAGNOSTIC_ITEM_COUNT:
            items.append("...")
        return ", ".join(items)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
