"""Offloading of expensive forward-model calls to a cluster, while the solver runs in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from bayescli.parallel.threads import override_core_count
from bayescli.parallel.workers import WorkerPool


@dataclass(frozen=True)
class OffloadTarget:
    """The pool that evaluates the model, and the task argument that carries the spec's files to its workers."""

    pool: WorkerPool
    file_bundle: Any


_current_target = ContextVar[OffloadTarget | None]("offload_target", default=None)


def get_offload_target() -> OffloadTarget | None:
    """Return where expensive model calls are sent, or None if they run on this machine.

    The threads of a `ThreadPoolExecutor` do not inherit context variables, so call this before submitting work to one.
    """
    return _current_target.get()


@contextmanager
def offload_model_calls(pool: WorkerPool, file_bundle: Any) -> Iterator[None]:
    """Send expensive model calls to `pool` inside the block, with as many concurrent calls as it has workers."""
    with _current_target.set(OffloadTarget(pool, file_bundle)), override_core_count(pool.worker_count):
        yield
