"""The callback through which long computations report their progress."""

from collections.abc import Callable

# It receives a label for the current step, and the completed fraction of that step or None if that is unknown.
ProgressCallback = Callable[[str, float | None], None]


def ignore_progress(label: str, fraction: float | None) -> None:
    """Discard a progress report. This is the `ProgressCallback` of a run without a display."""
