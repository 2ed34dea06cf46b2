"""Failures of a Dask cluster are reported. The scheduler and its workers run in threads, on loopback."""

import importlib
import socket

import pytest
from support import make_gaussian, wait_until

distributed = pytest.importorskip("distributed")
cluster_module = importlib.import_module("bayescli.parallel.cluster")

SPEC = {"data": [1], "forward": "identity", "noise": make_gaussian(std=1), "estimator": "ML"}


@pytest.fixture
def local_cluster(monkeypatch):
    """A scheduler without workers, which the client polls at short intervals."""
    monkeypatch.setattr(cluster_module, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(cluster_module, "WORKER_TIMEOUT_SECONDS", 0.05)
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(
        n_workers=0, processes=False, scheduler_kwargs={"dashboard": False}, **options
    ) as cluster:
        yield cluster


@pytest.fixture
def pool(local_cluster):
    """The worker pool of `local_cluster`."""
    pool = cluster_module.DaskCluster(local_cluster.scheduler_address)
    yield pool
    pool.close()


def test_cluster_without_workers_is_reported_and_waited_for(local_cluster, pool, caplog):
    future = pool.submit(abs, -2)
    wait_until(lambda: "has no workers yet" in caplog.text)
    local_cluster.scale(1)
    assert future.result(120) == 2


def test_loss_of_the_last_worker_fails_the_tasks(pool, monkeypatch, caplog):
    future = pool.submit(abs, -2)
    thread_counts = iter([1])
    monkeypatch.setattr(pool, "count_threads", lambda: next(thread_counts, 0))
    for task in (future, pool.submit(abs, -3)):
        assert "lost its last worker" in str(task.exception(120))
    assert "Waiting 0.05 s for another" in caplog.text


def test_loss_of_the_scheduler_fails_pending_and_later_tasks(local_cluster, pool):
    future = pool.submit(abs, -2)
    local_cluster.sync(local_cluster.scheduler.close)
    # Otherwise the fixture would try for 30 s to reach the scheduler, in order to stop it.
    local_cluster.scheduler_comm = None
    assert "was lost" in str(future.exception(120))
    assert "was lost" in str(pool.submit(abs, pool.broadcast(-3)).exception(120))


def test_worker_that_cannot_import_is_reported(local_cluster, pool):
    local_cluster.scale(1)
    error = pool.submit(importlib.import_module, "absent_package").exception(120)
    assert "cannot run bayescli (No module named 'absent_package'). Install" in str(error)


def test_scheduler_without_bayescli_is_reported(local_cluster, monkeypatch):
    monkeypatch.delattr("bayescli.__version__")
    with pytest.raises(ConnectionError, match="the Dask scheduler cannot import bayescli"):
        cluster_module.DaskCluster(local_cluster.scheduler_address)


def test_tls_without_certificates_is_rejected(workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "needs certificates" in workspace.get_spec_error(
            SPEC, "--cluster", f"tls://127.0.0.1:{listener.getsockname()[1]}"
        )
