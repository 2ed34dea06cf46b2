"""Loading and verification of a result from its directory."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override
from zipfile import BadZipFile

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, suggest_name
from bayescli.core.hashing import hash_file
from bayescli.core.redaction import redact_summary
from bayescli.output.directory import PREVIOUS_DIRECTORY_NAME, SUMMARY_FILE_NAME, ResultDirectory, read_summary
from bayescli.output.summary import SUMMARY_FORMAT_VERSION


@dataclass(frozen=True, eq=False)
class Results(Mapping[str, Array]):
    """A read-only mapping of the arrays in estimates.npz, with the rest of the result as attributes.

    `folder` is the result directory, or None if no files were retained. `summary` is the content of summary.json.
    `samples` has the MCMC draws of each quantity, of shape (chain, draw, ...). `views` has the arrays for the report.
    """

    folder: Path | None  # naming: allow
    summary: dict[str, Any] = field(repr=False)
    estimates: dict[str, Array] = field(repr=False)
    samples: dict[str, Array] = field(repr=False)
    views: dict[str, Array] = field(repr=False)

    @property
    def trusted(self) -> bool:
        """Whether the result passed all its checks."""
        return bool(self.summary["status"] == "ok")

    @override
    def __getitem__(self, key: str) -> Array:
        if key not in self.estimates:
            raise KeyError(f"there is no array {key}. {suggest_name(key, self.estimates)}")
        return self.estimates[key]

    @override
    def __contains__(self, key: object) -> bool:
        # The inherited method calls `__getitem__`, which would search for a suggestion on every miss.
        return key in self.estimates

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    @override
    def __len__(self) -> int:
        return len(self.estimates)


def list_result_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that contain results, or `[directory]` if it contains a result or they do not exist."""
    subdirectories = sorted(
        path.parent for path in directory.glob(f"*/{SUMMARY_FILE_NAME}") if path.parent.name != PREVIOUS_DIRECTORY_NAME
    )
    return subdirectories if subdirectories and not (directory / SUMMARY_FILE_NAME).exists() else [directory]


def read_verified_summary(directory: Path) -> dict[str, Any]:
    """Return the summary in `directory`, or raise SpecError if there is none or an archive differs from its digest."""
    ResultDirectory(directory, directory, force=False).finish_interrupted_commit()
    summary = read_summary(directory / SUMMARY_FILE_NAME)
    if summary is None:
        example = list_result_directories(directory)[0]
        if example == directory:
            hint = "Give a directory that `bayes solve` wrote."
        else:
            hint = f"Give one of its subdirectories, such as {example}."
        raise SpecError(f"it contains no result. {hint}", location=str(directory))
    if summary.get("format") != SUMMARY_FORMAT_VERSION:
        raise SpecError("its result was written by a later bayescli. Upgrade bayescli.", location=str(directory))
    for name, digest in summary["outputs"].items():
        path = directory / name
        if Path(name).name != name or not path.is_file() or hash_file(path) != digest:
            raise SpecError(
                f"its {name} is missing, or has changed since it was written. Solve again.", location=str(directory)
            )
    return redact_summary(summary)


def load_results(directory: Path, archives: Collection[str] = ("estimates", "samples", "views")) -> Results:
    """Return the verified result in `directory`. An archive that is not listed in `archives` is left empty."""
    summary = read_verified_summary(directory)

    def load_archive(stem: str) -> dict[str, Array]:
        file_name = f"{stem}.npz"
        if stem not in archives or file_name not in summary["outputs"]:
            return {}
        try:
            with np.load(directory / file_name, allow_pickle=False) as archive:
                return dict(archive)
        except ValueError, EOFError, BadZipFile:
            raise SpecError(
                f"its {file_name} does not contain plain arrays. Solve again.", location=str(directory)
            ) from None

    return Results(directory, summary, load_archive("estimates"), load_archive("samples"), load_archive("views"))


def load_estimates(directory: Path, archives: Collection[str]) -> Results:
    """Return the result in `directory`, or raise SpecError if `max_time` expired before it had any estimate."""
    results = load_results(directory, archives)
    if "estimates.npz" not in results.summary["outputs"]:
        raise SpecError(
            "it contains no estimate, because max_time ran out. Increase max_time, and solve again.",
            location=str(directory),
        )
    return results
