"""Selection of the worker pool for a command: a Dask cluster, local processes, or this process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from bayescli.parallel.threads import get_core_count
from bayescli.parallel.workers import ProcessPool, WorkerPool


@contextmanager
def open_worker_pool(cluster_address: str | None, task_count: int) -> Iterator[WorkerPool]:
    """Yield a pool for `task_count` tasks, and close it afterwards.

    The pool is the Dask cluster at `cluster_address` if there is one. Otherwise it has one local process for each task,
    up to `--jobs`. If that gives a single worker, tasks run in this process.
    """
    with closing(_create_pool(cluster_address, task_count)) as pool:
        yield pool


def _create_pool(cluster_address: str | None, task_count: int) -> WorkerPool:
    if cluster_address:
        # Dask is optional, and slow to import.
        from bayescli.parallel.cluster import DaskCluster

        return DaskCluster(cluster_address)
    process_count = min(get_core_count(), task_count)
    return ProcessPool(process_count) if process_count > 1 else WorkerPool()
