"""Solves that return their result without writing a directory, in this process or on a worker."""

from typing import Any

from bayescli.checkpoint import open_temporary_checkpoint
from bayescli.core.progress import ignore_progress
from bayescli.files import FileStore
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.workers import WorkerPool
from bayescli.result import Result
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun


def send_files(pool: WorkerPool, document: Document, files: FileStore) -> Any:
    """Return the task argument from which `receive_files` restores `files` on a worker of `pool`."""
    return pool.send_files(document.path.parent, document.values) if pool.is_out_of_process else files


def receive_files(document: Document, argument: FileStore | FileBundle | None) -> FileStore:
    """Return the files of `document` on a worker, from the `argument` that `send_files` returned."""
    return argument if isinstance(argument, FileStore) else FileStore(document.path.parent, bundle=argument)


def solve_in_memory(run: ProblemRun, with_metadata: bool = True) -> Result:
    """Solve `run` with a temporary checkpoint. `with_metadata` adds what is needed to write the result later."""
    with open_temporary_checkpoint() as checkpoint:
        solve = run.solve_with_metadata if with_metadata else run.solve
        return solve(checkpoint, ignore_progress)
