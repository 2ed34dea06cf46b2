"""A progress bar on the terminal, for long computations."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from bayescli.core.progress import ProgressCallback, ignore_progress

_DELAY_SECONDS = 0.7  # A shorter run shows no bar, and so never imports rich.
_REFRESH_SECONDS = 0.1
_BAR_WIDTH = 20  # Characters.
_BAR_TOTAL = 1.001  # This exceeds any fraction, since rich stops its spinner and clock when a task is complete.


class _ProgressBar(threading.Thread):
    """A thread that draws the bar, so that it is also updated during one long LAPACK call."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.stop_event = threading.Event()
        self._status: tuple[str, float | None] = ("", None)

    def report_progress(self, label: str, fraction: float | None) -> None:
        """Store the current activity and the completed fraction, which is None if it is unknown."""
        self._status = (label, fraction)

    @override
    def run(self) -> None:
        if self.stop_event.wait(_DELAY_SECONDS):
            return
        from rich import progress
        from rich.console import Console

        columns = (
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(_BAR_WIDTH),
            progress.TimeElapsedColumn(),
        )
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task_id = bar.add_task("", total=None)
            while not self.stop_event.is_set():
                label, fraction = self._status
                bar.tasks[0].total = None if fraction is None else _BAR_TOTAL
                bar.update(task_id, description=label, completed=fraction or 0)
                self.stop_event.wait(_REFRESH_SECONDS)


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar, or that does nothing unless standard error is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield ignore_progress
        return
    bar = _ProgressBar()
    bar.start()
    try:
        yield bar.report_progress
    finally:
        bar.stop_event.set()
        bar.join()
