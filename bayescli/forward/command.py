"""The `command` forward model, which runs an external program once for each point."""

import codecs
import math
import os
import shutil
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Annotated, override

from pydantic import BeforeValidator

from bayescli.core.arrays import Array, Order, Shape, describe_shape, format_point, squeeze_shape
from bayescli.core.deadline import get_remaining_seconds
from bayescli.core.errors import ModelError, SpecError, attach_key, quote_value
from bayescli.core.redaction import get_program_name
from bayescli.forward.concurrency import POLL_SECONDS, map_concurrently
from bayescli.forward.external import (
    ConcurrentBlackBox,
    ExternalModel,
    JoinedUnknowns,
    ModelCallError,
    infer_output_shape,
)
from bayescli.forward.program import ProgramRunner
from bayescli.graph import Node
from bayescli.parallel.offloading import OffloadTarget, get_offload_target
from bayescli.settings import BuildContext, PositiveFloat, build_validation_error

# A fit needs hundreds of calls, so a program that takes longer than this would run for weeks.
DEFAULT_TIMEOUT_SECONDS = 3600.0
# The nominal cost of one call, which is about that of starting a process. A measured cost would not be reproducible.
_CALL_COST_NS = 2e6
# Linux reads this much of the first line of a script.
_SHEBANG_BYTES = 256


def _validate_command(value: object) -> object:
    if not isinstance(value, list) or not value:
        raise build_validation_error(
            'no shell is used, so give a list of arguments, as in [./simulate, "{input}", "{output}"].'
        )
    for index, argument in enumerate(value):
        if type(argument) not in (str, int, float) or "\0" in str(argument):
            raise build_validation_error('this argument is not text. Put it in quotes, as in "{input}".', index)
    return [str(argument) for argument in value]


class CommandModel(ExternalModel):
    """h is computed by [an external program](own-model.md#command), which reads the unknowns from the file `{input}`
    and writes the prediction to the file `{output}`.
    """

    command: Annotated[list[str], BeforeValidator(_validate_command)]
    """The program and its arguments, with one list item for each, since no shell is used. `{spec_dir}` is replaced by
    the directory of the spec.
    """
    timeout: PositiveFloat | None = None
    """The time in seconds after which a call fails. The default is 3,600."""

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        joined = self.join_unknowns(context)
        with attach_key("command"):
            self._register_source_files(context)
            self._check_placeholders()
            command = [self._resolve_program(context), *self.command[1:]]
        runner = ProgramRunner(command, context.directory, self.timeout or DEFAULT_TIMEOUT_SECONDS)
        first_output = self._run_at_start(context, runner, joined.start_point)
        if first_output.ndim > 1:
            output_shape = first_output.shape
        else:
            output_shape = infer_output_shape(context, first_output.size, data_shape)
        if data_shape is not None and self.then is None and squeeze_shape(output_shape) != squeeze_shape(data_shape):
            raise SpecError(
                f"the program wrote {describe_shape(first_output.shape)}, "
                f"but the data are {describe_shape(data_shape)}. "
                "Make it write only the prediction, with decimal points.",
                "command",
            )
        black_box = _ProgramBlackBox(runner, first_output.shape, joined)
        black_box.adapt_tolerances(joined.start_point)
        return joined.build_call(black_box, output_shape)

    def _register_source_files(self, context: BuildContext) -> None:
        """Make the result depend on each existing file that an argument names through `{spec_dir}`."""
        for argument in self.command:
            # The name may follow an option, as in --mesh={spec_dir}/a.msh.
            name = argument.rpartition("{spec_dir}/")[2]
            if name != argument and os.path.isfile(context.directory / name):
                context.resolve_file(name)

    def _check_placeholders(self) -> None:
        for placeholder in ("{input}", "{output}"):
            if not any(placeholder in argument for argument in self.command[1:]):
                raise SpecError(
                    'the program needs the paths of its files. Add "{input}" and "{output}" to its arguments.'
                )

    def _resolve_program(self, context: BuildContext) -> str:
        """Return the absolute path of the executable."""
        program = self.command[0]
        relative_name = program.removeprefix("{spec_dir}/")
        path = context.directory / os.path.expanduser(relative_name)
        if " " in program and not os.path.exists(path) and not shutil.which(program):
            name = quote_value(get_program_name(program.partition(" ")[0]))
            raise SpecError(f"the item that begins with {name} is not a program. Give each argument as its own item.")
        if "/" in program:
            program = str(context.resolve_file(relative_name).absolute())
        executable = shutil.which(program)
        if not executable:
            if "/" in program:
                hint = "Make it executable."
            else:
                hint = f"For a program in the spec's directory, write ./{program}."
            raise SpecError(f"{quote_value(program)} is not an executable program. {hint}")
        return os.path.abspath(executable)

    def _run_at_start(self, context: BuildContext, runner: ProgramRunner, start_point: Array) -> Array:
        """Return the output of the first call. If the call fails, raise `ModelError` with the probable cause."""
        try:
            # The call runs in a thread, so that an interrupt or the deadline can cancel it.
            (output,) = map_concurrently(partial(runner.run, start_point), [()])
        except ModelCallError as error:
            message = f"the model failed at the start point: {error}, at the input {format_point(start_point)}."
            hint = _diagnose_shebang(runner.command[0])
            if hint is None:
                hint = self._diagnose_relative_paths(context)
            raise ModelError(f"{message} {hint}" if hint else message) from None
        return output

    def _diagnose_relative_paths(self, context: BuildContext) -> str | None:
        """Return a hint if an argument is a path relative to the spec, which the program cannot find."""
        for argument in self.command[1:]:
            if not os.path.isabs(argument) and os.path.isfile(context.directory / argument):
                return f'The program runs in an empty directory: write "{{spec_dir}}/{argument}" for that file.'
        return None


def _diagnose_shebang(program: str) -> str | None:
    """Return a hint if the first line of the script `program` prevents it from starting."""
    with suppress(OSError), open(program, "rb") as stream:
        line = stream.readline(_SHEBANG_BYTES)
        if line.startswith(codecs.BOM_UTF8):
            return "The file begins with a byte order mark. Save it as UTF-8 without one."
        if line.startswith(b"#!") and line.endswith(b"\r\n"):
            return "Its #! line ends in a carriage return. Convert its line endings from CRLF (Windows) to LF."
        if not line.startswith(b"#!") and line.isascii() and b"\0" not in line:
            return "A script needs a first line that names its interpreter, such as #!/bin/sh."
    return None


class _ProgramBlackBox(ConcurrentBlackBox):
    """A program that must write an array of shape `file_shape` at every point."""

    cost_ns = _CALL_COST_NS

    def __init__(self, runner: ProgramRunner, file_shape: Shape, joined: JoinedUnknowns) -> None:
        super().__init__(math.prod(file_shape), joined.lower, joined.upper)
        self._runner = runner
        self._file_shape = file_shape
        self._order: Order = joined.order
        self._remaining_seconds = math.inf
        self._offload_target: OffloadTarget | None = None

    @override
    def compute_values(self, points: Array) -> Array:
        # The threads that make the calls do not inherit these context variables.
        self._remaining_seconds = get_remaining_seconds()
        self._offload_target = get_offload_target()
        return super().compute_values(points)

    @override
    def call_model(self, point: Array, cancellation: Event) -> Array:
        if self._offload_target:
            output = self._run_on_cluster(self._offload_target, point, cancellation)
        else:
            output = self._runner.run(point, cancellation)
        if output.shape != self._file_shape:
            raise ModelCallError(
                f"the program wrote {describe_shape(output.shape)} instead of {describe_shape(self._file_shape)}"
            )
        return output.ravel(self._order)

    def _run_on_cluster(self, target: OffloadTarget, point: Array, cancellation: Event) -> Array:
        # A running task cannot be cancelled, so the worker applies what remains of `max_time` as a timeout.
        timeout = min(self._runner.timeout, self._remaining_seconds + POLL_SECONDS)
        future = target.pool.submit(replace(self._runner, timeout=timeout).run_on_worker, target.file_bundle, point)
        while not cancellation.is_set():
            with suppress(TimeoutError):
                return future.result(POLL_SECONDS)
        future.cancel()
        raise CancelledError
