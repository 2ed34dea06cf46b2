"""The server that runs in the child process of a `python` model. No other module calls the user's code.

It imports little more than NumPy, so that the process starts quickly.
"""

import importlib.util
import inspect
import io
import math
import os
import pickle
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple, override

import numpy as np

from bayescli.core.arrays import Array, Order, Shape, describe_shape, format_point
from bayescli.core.errors import ModelError, suggest_name
from bayescli.forward.source_files import SourceRecorder

# Verifying the inputs takes at most this fraction of the time. Small inputs are then verified after every request.
_VERIFICATION_TIME_FRACTION = 0.05


class BatchOutput(NamedTuple):
    """A flattened output for each point, which is NaN where the function failed, and the message of each failure."""

    rows: Array
    error_messages: list[str]


class UserFunctionError(Exception):
    """The user's function raised an exception. The message gives its file, its line and the point."""


class ModelCrashError(ModelError):
    """The model terminated or corrupted its process, which ends the run."""


@dataclass(frozen=True)
class ArgumentBinding:
    """The mapping from a point to the keyword arguments of the function `name` in the file at `path`."""

    path: Path
    name: str
    is_batched: bool
    order: Order
    inputs: dict[str, Array]
    # The unknowns that are concatenated in a point, in order.
    unknown_shapes: dict[str, Shape]
    # The subset of those that the function takes.
    unknown_parameters: list[str]
    # For an adjoint, the name of the parameter that has the shape of the data.
    cotangent_parameter: str


class BoundFunction:
    """A user's function with its `ArgumentBinding`. A request names one of the public methods."""

    def __init__(self, function: Callable[..., Any], binding: ArgumentBinding) -> None:
        self._function = function
        self._binding = binding
        self.path = binding.path
        self._arrays = {name: value for name, value in binding.inputs.items() if isinstance(value, np.ndarray)}
        for array in self._arrays.values():
            array.flags.writeable = False
        self._checksums = self._compute_checksums()
        self._next_verification_time = 0.0

    def evaluate(self, points: Array, shape: Shape | None) -> Array:
        """Return the output for one point, or for each row if batched. `shape` is the expected shape, if known."""
        name = self._binding.name
        try:
            return_value = self._call(points)
            output = np.asarray(return_value)
        except BaseException as error:
            raise UserFunctionError(_describe_exception(error, self._binding.path, points)) from None
        if output.dtype.kind not in "biuf":
            raise ModelError(f"{name} returned {type(return_value).__name__} ({output.dtype}). Return real numbers.")
        if shape is not None and output.shape != points.shape[:-1] + shape:
            expected = describe_shape(points.shape[:-1] + shape)
            raise ModelError(f"{name} returned {describe_shape(output.shape)} instead of {expected}.")
        # This copies, since the function may reuse the array that it returns.
        output = output.astype(float)
        if hasattr(return_value, "mask") and np.ma.isMaskedArray(return_value):
            output[np.ma.getmaskarray(return_value)] = np.nan
        return output

    def evaluate_rows(self, points: Array, shape: Shape) -> BatchOutput:
        """Return a flattened output for each row of `points`. An exception fails only the point that caused it."""
        binding = self._binding
        if not binding.is_batched and len(points) > 1:
            return concatenate_outputs(self.evaluate_rows(point[None], shape) for point in points)
        try:
            output = self.evaluate(points if binding.is_batched else points[0], shape)
            return BatchOutput(output.reshape(len(points), -1, order=binding.order), [])
        except (UserFunctionError, ModelError) as error:
            if len(points) > 1:
                return concatenate_outputs(self.evaluate_rows(half, shape) for half in np.array_split(points, 2))
            has_location = isinstance(error, UserFunctionError)
            message = str(error) if has_location else f"{binding.path.name}: {error} (at {format_point(points)})"
            return BatchOutput(np.full((1, math.prod(shape)), np.nan), [message])

    def evaluate_derivative(self, points: Array, *vectors: Array) -> Any:
        """Return the value of a Jacobian or adjoint function, as an array, a sparse matrix or a list of those."""
        try:
            return_value = self._call(points, *vectors)
        except BaseException as error:
            raise ModelError(_describe_exception(error, self._binding.path, points)) from None
        return _convert_derivative(return_value)

    def verify_inputs(self) -> None:
        """Raise `ModelCrashError` if an input has changed. Native code ignores NumPy's read-only flag."""
        start_time = time.perf_counter()
        if start_time < self._next_verification_time:
            return
        for name, checksum in self._compute_checksums().items():
            if checksum != self._checksums[name]:
                raise ModelCrashError(
                    f"{self._binding.name} changed its input '{name}' in place. Modify {name}.copy()."
                )
        self._next_verification_time = start_time + (time.perf_counter() - start_time) / _VERIFICATION_TIME_FRACTION

    def _compute_checksums(self) -> dict[str, tuple[Shape, int]]:
        return {name: (array.shape, zlib.crc32(array.ravel("K").data)) for name, array in self._arrays.items()}

    def _call(self, points: Array, *vectors: Array) -> Any:
        binding = self._binding
        arguments: dict[str, Any] = binding.inputs | dict(zip([binding.cotangent_parameter], vectors, strict=False))
        start = 0
        for name, shape in binding.unknown_shapes.items():
            stop = start + math.prod(shape)
            if name in binding.unknown_parameters:
                values = points[..., start:stop].reshape(points.shape[:-1] + shape, order=binding.order)
                arguments[name] = values.copy()[()]
            start = stop
        with np.errstate(all="ignore"):
            return self._function(**arguments)


class ModelServer:
    """Hosts model instances by ID. Each instance executes its files once, and its derivatives share those modules."""

    def __init__(self) -> None:
        self._working_directory = os.getcwd()
        self._source_recorder = SourceRecorder()
        self._modules: dict[str, dict[Path, ModuleType]] = {}
        self._functions: dict[tuple[str, str], BoundFunction] = {}
        # Each directory that was put on the import path, with the modules that were loaded before.
        self._import_directories: list[tuple[Path, set[str]]] = []

    def list_parameters(self, model_id: str, path: Path, name: str) -> dict[str, bool]:
        """Return whether each parameter of a function is required, by parameter name."""
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        parameters = inspect.signature(self._load_function(model_id, path, name)).parameters.values()
        return {item.name: item.default is item.empty and item.kind not in variadic for item in parameters}

    def bind(self, model_id: str, role: str, binding: ArgumentBinding, live_model_ids: list[str]) -> None:
        """Prepare a function for `call`, and free the models that are no longer in use."""
        self._modules = {key: item for key, item in self._modules.items() if key in live_model_ids}
        self._functions = {key: item for key, item in self._functions.items() if key[0] in live_model_ids}
        function = self._load_function(model_id, binding.path, binding.name)
        self._functions[model_id, role] = BoundFunction(function, binding)

    def call(self, model_id: str, role: str, method: str, *arguments: Any) -> tuple[Any, list[Path]]:
        """Return the result of a `method` of a `BoundFunction`, and the user's files that no earlier call returned."""
        function = self._functions[model_id, role]
        try:
            result = getattr(function, method)(*arguments)
            return result, self._source_recorder.collect_files(function.path)
        finally:
            function.verify_inputs()

    def _load_function(self, model_id: str, path: Path, name: str) -> Callable[..., Any]:
        modules = self._modules.setdefault(model_id, {})
        if not modules:
            self._reset_import_state()
            self._source_recorder.start()
        if path not in modules:
            modules[path] = self._run_file(path)
        module = modules[path]
        function = getattr(module, name, None)
        if not callable(function):
            names = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise ModelError(f"{path.name} has no function '{name}'. {suggest_name(name, names)}")
        return function

    def _run_file(self, path: Path) -> ModuleType:
        # As when Python runs a script, the file may import modules from its directory.
        sys.path.insert(0, str(path.parent))
        self._import_directories.append((path.parent, set(sys.modules)))
        spec = importlib.util.spec_from_file_location(f"_model_{path.stem}", path)
        assert spec
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException as error:
            raise ModelError(_describe_exception(error, path)) from None
        return module

    def _reset_import_state(self) -> None:
        """Restore the initial working directory, and unload the modules imported from the directories of models."""
        os.chdir(self._working_directory)
        while self._import_directories:
            directory, earlier_names = self._import_directories.pop()
            with suppress(ValueError):
                sys.path.remove(str(directory))
            for name in sys.modules.keys() - earlier_names:
                package = directory / name.partition(".")[0]
                file = getattr(sys.modules[name], "__file__", None) or ""
                if package.name != "bayescli" and (Path(file).is_relative_to(package) or file == f"{package}.py"):
                    del sys.modules[name]
        importlib.invalidate_caches()


def concatenate_outputs(outputs: Iterable[BatchOutput]) -> BatchOutput:
    """Return the rows and the error messages of several batches, in order."""
    row_blocks, message_lists = zip(*outputs, strict=True)
    return BatchOutput(np.concatenate(row_blocks), [message for messages in message_lists for message in messages])


def _describe_exception(error: BaseException, path: Path, point: Array | None = None) -> str:
    """Return a message that names the last line that ran in the file at `path`, or in the same directory."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    locations = [f"{file.name}, line {line}" for file, line in frames if file.parent == path.parent]
    suffix = "" if point is None else f" (at {format_point(point)})"
    return f"{locations[-1] if locations else path.name}: {type(error).__name__}: {error}{suffix}"


def _convert_derivative(return_value: Any) -> Any:
    """Return `return_value` in types that the parent process can unpickle without the user's modules."""
    if hasattr(return_value, "toarray"):
        from scipy import sparse

        return (
            sparse.csr_array(return_value)
            if sparse.issparse(return_value)
            else _convert_derivative(return_value.toarray())
        )
    if isinstance(return_value, tuple | list):
        return [_convert_derivative(part) for part in return_value]
    try:
        return np.asarray(return_value).astype(float, casting="same_kind")
    except Exception:
        raise ModelError(
            f"a derivative returned {type(return_value).__name__}. Return an array of real numbers."
        ) from None


def write_message(stream: IO[bytes], message: Any) -> None:
    """Send one request or reply, which `pickle.load` reads."""
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


class _LossyErrorStream(io.FileIO):
    """Standard error, with write errors ignored, so that a closed pipe does not fail a model that prints."""

    @override
    def write(self, content: Any) -> int:
        with suppress(OSError):
            super().write(content)
        return len(content)


def serve_requests() -> None:
    """Answer requests, each a method of `ModelServer` and its arguments, until standard input closes."""
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        # The model's output goes to standard error. On a terminal, `breakpoint()` can read from there too.
        os.dup2(2, 1)
        os.dup2(2 if os.isatty(2) else os.open(os.devnull, os.O_RDONLY), 0)
        sys.stderr = io.TextIOWrapper(
            _LossyErrorStream(2, "w", closefd=False), errors="backslashreplace", write_through=True
        )
        sys.stdout = sys.stderr
        if hasattr(os, "register_at_fork"):
            # A fork that kept the pipe open would hide a crash of this process.
            os.register_at_fork(after_in_child=replies.close)
        server = ModelServer()
        reply: Any = None
        while True:
            try:
                write_message(replies, reply)
                method, *arguments = pickle.load(requests)
            except EOFError:
                return
            except OSError:
                # The model has closed the pipes, or the parent process has died.
                os._exit(1)
            try:
                reply = getattr(server, method)(*arguments)
            except (ModelError, UserFunctionError, MemoryError) as error:
                reply = error.with_traceback(None)
            except Exception as error:
                reply = ModelError(f"{type(error).__name__}: {error}")
