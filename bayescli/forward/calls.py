"""Calls of a user's Python function: in one model process or, once they prove slow, in several or on a cluster."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any

import numpy as np

from bayescli.core.arrays import Array, Shape, format_point
from bayescli.core.deadline import DeadlineExceeded, enforce_deadline, get_remaining_seconds
from bayescli.core.errors import ModelError
from bayescli.forward.concurrency import map_concurrently, wait_for_result
from bayescli.forward.model_process import ModelInstance, ModelProcess, ProcessDiedError, create_model, get_process
from bayescli.forward.user_function import ArgumentBinding, BatchOutput, concatenate_outputs
from bayescli.parallel.file_bundle import FileBundle
from bayescli.parallel.offloading import OffloadTarget, get_offload_target
from bayescli.parallel.threads import get_core_count
from bayescli.parallel.workers import is_on_one_core

# More processes are started only after serial calls have taken this long in total, which justifies the start-up cost.
_MIN_SERIAL_SECONDS = 0.3
# A batch is distributed if it is predicted to take longer than this, which justifies the communication cost.
_MIN_PARALLEL_BATCH_SECONDS = 3e-3
_MIN_CLUSTER_BATCH_SECONDS = 20 * _MIN_PARALLEL_BATCH_SECONDS
# A batched function receives at most this many points per call, whatever the number of processes.
_MAX_BATCH_SIZE = 256
# For an unbatched function, each process receives tasks of about this many points. Small tasks balance the load.
_POINTS_PER_TASK = 4
# A cluster worker keeps this many model instances loaded.
_MAX_CACHED_PROXIES = 16


def list_parameters(model: ModelInstance, path: Path, name: str) -> dict[str, bool]:
    """Return whether each parameter of the function `name` in the file at `path` is required, by parameter name."""
    try:
        return _get_main_process(model).request(("list_parameters", model.id, path, name))
    except ProcessDiedError as error:
        raise ProcessDiedError(f"{error} while {path.name} was imported.") from None


def _get_main_process(model: ModelInstance) -> ModelProcess:
    return get_process(model, 0 if is_on_one_core() else None)


@dataclass(eq=False)
class FunctionProxy:
    """A proxy for a `BoundFunction` in a model's process. Each method calls the method of the same name there."""

    model: ModelInstance
    # The spec key that names the function: function, jacobian or adjoint.
    role: str
    binding: ArgumentBinding
    # The shape of the output for one point. It is None until the first call has determined it.
    output_shape: Shape | None = None
    # The callback for each file that the model imports or reads. It is None on a cluster worker.
    record_file: Callable[[Path], None] | None = None

    def evaluate(self, points: Array) -> Array:
        """Return the output at `points`, or raise `UserFunctionError` if the function raises an exception."""
        return self._request("evaluate", points, self.output_shape)

    def evaluate_derivative(self, points: Array, *vectors: Array) -> Any:
        """Return the value of a Jacobian or adjoint function. Any exception in that function ends the run."""
        return self._request("evaluate_derivative", points, *vectors)

    def evaluate_rows(
        self, points: Array, process: ModelProcess | None = None, cancellation: Event | None = None
    ) -> BatchOutput:
        """Return a flattened output for each row of `points`, from `process` or else from the main model process."""
        try:
            return self._request("evaluate_rows", points, self.output_shape, process=process, cancellation=cancellation)
        except ProcessDiedError:
            # If the crash is reproducible, bisection raises an error that names the single point that causes it.
            if len(points) > 1:
                for half in np.array_split(points, 2):
                    self.evaluate_rows(half, process, cancellation)
            raise

    def _request(
        self,
        method: str,
        points: Array,
        *arguments: Any,
        process: ModelProcess | None = None,
        cancellation: Event | None = None,
    ) -> Any:
        if process is None:
            process = _get_main_process(self.model)
        message = (method, points, *arguments)
        try:
            result, source_paths = process.call(self.model, self.role, self.binding, message, cancellation)
        except ProcessDiedError as error:
            point_count = math.prod(points.shape[:-1])
            location = format_point(points) if point_count == 1 else f"one of {point_count:,} points"
            raise ProcessDiedError(
                f"{error} in {self.binding.path.name}:{self.binding.name}, at {location}. "
                "Make the function raise an exception there, or bound the unknowns."
            ) from None
        if self.record_file:
            for path in source_paths:
                self.record_file(path)
        return result


class CallScheduler:
    """Decides from measured times whether a batch of points is evaluated serially, in parallel or on a cluster.

    Timing affects only where a call runs, and never its arguments, so results are reproducible.
    """

    def __init__(self, proxy: FunctionProxy) -> None:
        self._proxy = proxy
        self._serial_seconds = 0.0
        self._serial_point_count = 0
        # The task argument that delivers the proxy to cluster workers. It is sent on first use.
        self._proxy_handle: Any = None

    def evaluate(self, points: Array) -> BatchOutput:
        """Return a flattened output for each row of `points`."""
        target = get_offload_target()
        is_slow = self.is_slow(len(points), _MIN_CLUSTER_BATCH_SECONDS if target else _MIN_PARALLEL_BATCH_SECONDS)
        is_distributed = is_slow and (target is not None or get_core_count() > 1)
        chunks = self._split_points(points, is_distributed)
        if is_distributed and target:
            return self._evaluate_on_cluster(chunks, target)
        if is_distributed and len(chunks) > 1:
            return self._evaluate_in_parallel(chunks)
        start_time = time.perf_counter()
        output = concatenate_outputs(map(self._proxy.evaluate_rows, chunks))
        self._serial_seconds += time.perf_counter() - start_time
        self._serial_point_count += len(points)
        return output

    def is_slow(self, point_count: int, threshold_seconds: float) -> bool:
        """Return whether the serial calls so far predict more than `threshold_seconds` for `point_count` points."""
        if self._serial_seconds <= _MIN_SERIAL_SECONDS:
            return False
        return self._serial_seconds / self._serial_point_count * point_count > threshold_seconds

    def _split_points(self, points: Array, is_distributed: bool) -> list[Array]:
        if self._proxy.binding.is_batched:
            chunk_count = math.ceil(len(points) / _MAX_BATCH_SIZE)
        elif is_distributed:
            process_count = min(get_core_count(), len(points))
            chunk_count = process_count * max(len(points) // (_POINTS_PER_TASK * process_count), 1)
        else:
            chunk_count = 1
        return np.array_split(points, chunk_count) if chunk_count > 1 else [points]

    def _evaluate_in_parallel(self, chunks: Sequence[Array]) -> BatchOutput:
        idle_processes = SimpleQueue[ModelProcess]()
        for index in range(min(get_core_count(), len(chunks))):
            idle_processes.put(get_process(self._proxy.model, index))

        def evaluate_chunk(points: Array, cancellation: Event) -> BatchOutput:
            process = idle_processes.get()
            try:
                return self._proxy.evaluate_rows(points, process, cancellation)
            finally:
                idle_processes.put(process)

        return concatenate_outputs(map_concurrently(evaluate_chunk, [(chunk,) for chunk in chunks]))

    def _evaluate_on_cluster(self, chunks: Sequence[Array], target: OffloadTarget) -> BatchOutput:
        if self._proxy_handle is None:
            self._proxy_handle = target.pool.broadcast(replace(self._proxy, record_file=None))
        remaining_seconds = get_remaining_seconds()
        futures = [
            target.pool.submit(_evaluate_on_worker, self._proxy_handle, target.file_bundle, chunk, remaining_seconds)
            for chunk in chunks
        ]
        try:
            return concatenate_outputs([wait_for_result(future) for future in futures])
        finally:
            for future in futures:
                future.cancel()


@lru_cache(maxsize=_MAX_CACHED_PROXIES)
def _rebuild_proxy_on_worker(proxy: FunctionProxy, file_bundle: FileBundle) -> FunctionProxy:
    """Return a proxy for the worker's copy of the model file. The cache makes each worker run that file only once."""
    path = file_bundle.resolve_path(str(proxy.binding.path))
    return replace(proxy, model=create_model(path, file_bundle.id), binding=replace(proxy.binding, path=path))


def _evaluate_on_worker(
    proxy: FunctionProxy, file_bundle: FileBundle, points: Array, remaining_seconds: float
) -> BatchOutput:
    """Evaluate `points` on a cluster worker, which enforces `max_time` itself: a running task cannot be cancelled."""
    try:
        with enforce_deadline(remaining_seconds if math.isfinite(remaining_seconds) else None):
            return _rebuild_proxy_on_worker(proxy, file_bundle).evaluate_rows(points)
    except DeadlineExceeded:
        raise ModelError("max_time expired during a model call on the cluster.") from None
