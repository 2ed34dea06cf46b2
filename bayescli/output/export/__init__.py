"""Export of a result to the file formats of other programs.

Each format implements `base.Exporter`. It is imported on first use, together with the library that it needs.
"""

from collections.abc import Callable
from pathlib import Path

from bayescli.core.errors import SpecError, format_list
from bayescli.output.atomic_write import check_writable, write_atomically
from bayescli.output.export.base import Exporter
from bayescli.output.stored_result import Results


def _create_csv_exporter() -> Exporter:
    from bayescli.output.export.csv_table import CsvExporter

    return CsvExporter()


def _create_matlab_exporter() -> Exporter:
    from bayescli.output.export.matlab import MatlabExporter

    return MatlabExporter()


def _create_netcdf_exporter() -> Exporter:
    from bayescli.output.export.netcdf import NetcdfExporter

    return NetcdfExporter()


EXPORTERS: dict[str, Callable[[], Exporter]] = {
    ".csv": _create_csv_exporter,
    ".mat": _create_matlab_exporter,
    ".nc": _create_netcdf_exporter,
}


def get_required_archives(path: Path) -> tuple[str, ...]:
    """Return the stems of the archives that must be loaded for an export to `path`."""
    return _select_exporter(path).required_archives


def export_results(results: Results, path: Path, force: bool = False) -> list[str]:
    """Write `results` in the format of the suffix of `path`, and return notes on what was renamed or omitted."""
    exporter = _select_exporter(path)
    check_writable(path, exporter.is_generated, force)
    notes: list[str] = []
    write_atomically(path, lambda stream: notes.extend(exporter.write_results(stream, results)))
    return notes


def _select_exporter(path: Path) -> Exporter:
    suffix = path.suffix.lower()
    if suffix not in EXPORTERS:
        raise SpecError(
            f"its extension is not an export format. Use one of {format_list(EXPORTERS)}.", location=str(path)
        )
    return EXPORTERS[suffix]()
