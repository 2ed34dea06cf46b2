"""Helpers for tests of the planner, the methods and the stages."""

from contextlib import contextmanager

import numpy as np

from bayescli.checkpoint import open_temporary_checkpoint
from bayescli.core.progress import ignore_progress
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun


def load_run(workspace, spec):
    """Write `spec` and return its `ProblemRun`, which is planned but not solved."""
    return ProblemRun(Document.read(workspace.directory / workspace.write_file(spec)))


def load_plan(workspace, spec):
    """Return the plan of the first estimator of `spec`."""
    return load_run(workspace, spec).plans[0]


@contextmanager
def open_run_context(task):
    """Give `task` a temporary checkpoint, and ignore floating-point warnings as a solve does."""
    with open_temporary_checkpoint() as checkpoint, np.errstate(all="ignore"):
        task.context.begin(ignore_progress, checkpoint)
        yield task
