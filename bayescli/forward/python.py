"""The `python` forward model, which calls a user's function in a child process."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.errors import ModelError, SpecError, attach_key, suggest_name
from bayescli.forward.base import ForwardModel
from bayescli.forward.calls import FunctionProxy, list_parameters
from bayescli.forward.external import JoinedUnknowns, check_derivative
from bayescli.forward.linear_function import build_affine_output
from bayescli.forward.model_process import ModelInstance, create_model
from bayescli.forward.python_black_box import PythonBlackBox
from bayescli.forward.user_function import ArgumentBinding, ModelCrashError, UserFunctionError
from bayescli.graph import Node
from bayescli.graph.linear import unflatten
from bayescli.graph.masks import to_numpy
from bayescli.settings import BuildContext

# Batched and individual calls may differ by this fraction of the largest output.
_BATCH_TOLERANCE = 1e-3
_BATCH_HINT = "With `batched`, each unknown and the result have a first axis with an entry for each point."


class PythonModel(ForwardModel):
    """h is computed by [a Python function](own-model.md#python)."""

    function: str
    """The file and the name of the function, as in `model.py:predict`. The function is called with the unknowns and
    inputs that its signature names.
    """
    jacobian: str | None = None
    """A function with the same arguments that returns the Jacobian matrix, dense or sparse. The matrix has a row for
    each datum, and a column for each element of the model's unknowns, in declared order and following `flatten`.
    """
    adjoint: str | None = None
    """A function that returns the product of the transposed Jacobian and an additional argument, which has the shape of
    the prediction and any unused name. The result is an array with the shape of the unknown, a tuple with an array for
    each unknown, or one concatenated vector.
    """
    linear: bool = False
    """Whether the function is linear, apart from a constant term. This enables the [closed-form methods](methods.md).
    The matrix of the function is formed, unless it is large and an `adjoint` is available.
    """
    batched: bool = False
    """Whether each unknown, the result and the derivatives have a first axis with an entry for each point. This is much
    faster for a function that NumPy can vectorise.
    """

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        with _report_as_spec_error("function"):
            path, _ = _parse_function_reference(self.function, context)
            model = create_model(path, owner=id(context))
            proxy = self._create_proxy("function", self.function, context, model)
            joined = JoinedUnknowns(context, list(proxy.binding.unknown_shapes))
            output_shape = _determine_output_shape(proxy, joined.trial_points)
            proxy.output_shape = output_shape
            black_box = PythonBlackBox(proxy, joined)
            black_box.adapt_tolerances(joined.start_point)
        for key, reference in (("jacobian", self.jacobian), ("adjoint", self.adjoint)):
            if not reference:
                continue
            with _report_as_spec_error(key):
                derivative = self._create_proxy(key, reference, context, model, proxy.binding.unknown_shapes)
                if key == "jacobian":
                    black_box.set_jacobian_function(derivative, joined.start_point)
                else:
                    black_box.set_adjoint_function(derivative)
                check_derivative(black_box, joined, key, key == "adjoint", "Correct it, or remove this key.")
        if not self.linear:
            return joined.build_call(black_box, output_shape)
        with _report_as_spec_error("linear"):
            output = build_affine_output(black_box, joined)
        return unflatten(output, output_shape, joined.order)

    def _create_proxy(
        self,
        key: str,
        reference: str,
        context: BuildContext,
        model: ModelInstance,
        unknown_shapes: dict[str, Shape] | None = None,
    ) -> FunctionProxy:
        """Bind the parameters of the function `reference`, the value of `key`, to the spec's unknowns and inputs.

        For a derivative, `unknown_shapes` are the unknowns of the main function, which define the layout of a point.
        """
        path, name = _parse_function_reference(reference, context)
        spec_nodes = context.get_named_nodes()
        parameters = list_parameters(model, path, name)
        unbound = [
            parameter for parameter, is_required in parameters.items() if is_required and parameter not in spec_nodes
        ]
        cotangent_name = ""
        if key == "adjoint":
            if not unbound:
                raise SpecError(
                    f"{name} needs a parameter for a vector with the shape of the data. "
                    "Give it a name that is neither an unknown nor an input."
                )
            cotangent_name = unbound.pop(0)
        if unbound:
            hint = suggest_name(unbound[0], spec_nodes)
            raise SpecError(f"{name} takes '{unbound[0]}', which is neither an unknown nor an input. {hint}")

        bound_names = [parameter for parameter in spec_nodes if parameter in parameters]
        unknown_names = [parameter for parameter in bound_names if spec_nodes[parameter].value is None]
        if unknown_shapes is None:
            unknown_shapes = {parameter: spec_nodes[parameter].shape for parameter in unknown_names}
        if not unknown_shapes:
            raise SpecError(f"{name} takes no unknown. Name its parameters after the unknowns.")
        for parameter in unknown_names:
            if parameter not in unknown_shapes:
                raise SpecError(
                    f"{name} takes the unknown '{parameter}', but the model does not. Remove that parameter."
                )
        input_names = [parameter for parameter in bound_names if parameter not in unknown_names]
        binding = ArgumentBinding(
            path=path,
            name=name,
            is_batched=self.batched,
            order=context.order,
            inputs={parameter: to_numpy(context.parse_formula(parameter))[()] for parameter in input_names},
            unknown_shapes=unknown_shapes,
            unknown_parameters=unknown_names,
            cotangent_parameter=cotangent_name,
        )
        return FunctionProxy(model, key, binding, record_file=partial(_record_source_file, context, model))


@contextmanager
def _report_as_spec_error(key: str) -> Iterator[None]:
    """Report a failure of the user's code during set-up as invalid input at `key`. A crash remains a `ModelError`."""
    with attach_key(key):
        try:
            yield
        except ModelCrashError:
            raise
        except ModelError as error:
            raise SpecError(str(error)) from None


def _parse_function_reference(reference: str, context: BuildContext) -> tuple[Path, str]:
    """Return the resolved path and the function name in a reference such as `model.py:predict`."""
    file_name, _, function_name = reference.rpartition(":")
    if not file_name.endswith(".py") or not function_name.isidentifier():
        raise SpecError("give the file and the function's name, as in model.py:predict.")
    return context.resolve_file(file_name).resolve(), function_name


def _record_source_file(context: BuildContext, model: ModelInstance, path: Path) -> None:
    """Make the result depend on `path`, which `model` has imported or read, unless the run itself has written it."""
    # A cluster worker finds only the files that were sent to it.
    with suppress(SpecError, OSError):
        # This also excludes the output of a program that the model runs, which changes with each call.
        is_output = model.start_time < path.stat().st_ctime <= time.time()
        if path != model.path and not is_output:
            context.resolve_file(os.path.relpath(path, context.directory))


def _determine_output_shape(proxy: FunctionProxy, trial_points: Array) -> Shape:
    """Return the output shape at the first trial point that succeeds. A faulty function thus fails before any solve."""
    error_messages = []
    for point in trial_points:
        try:
            if not proxy.binding.is_batched:
                return proxy.evaluate(point).shape
            batch_shape = proxy.evaluate(point[None]).shape
        except UserFunctionError as error:
            error_messages.append(str(error))
            continue
        if batch_shape[:1] != (1,):
            raise ModelError(
                f"{proxy.binding.name} returned the shape {batch_shape} for a batch of one point. {_BATCH_HINT}"
            )
        proxy.output_shape = batch_shape[1:]
        _check_batch_independence(proxy, trial_points)
        return batch_shape[1:]
    raise ModelError(error_messages[0])


def _check_batch_independence(proxy: FunctionProxy, trial_points: Array) -> None:
    """Raise `ModelError` if the function mixes the points of a batch, which would silently give wrong results."""
    individual_rows = np.concatenate([proxy.evaluate_rows(point[None]).rows for point in trial_points])
    try:
        batched_rows = proxy.evaluate(trial_points).reshape(individual_rows.shape, order=proxy.binding.order)
    except ModelCrashError:
        raise
    except (UserFunctionError, ModelError) as error:
        # A batch may fail if one of its points fails individually.
        if np.isfinite(individual_rows).all():
            raise ModelError(f"{error}. {_BATCH_HINT}") from None
        return
    tolerance = _BATCH_TOLERANCE * np.fmax.reduce(abs(individual_rows), axis=None)
    if np.any(abs(batched_rows - individual_rows) > tolerance):
        raise ModelError(
            f"{proxy.binding.name} returns different values for a point in a batch and individually. {_BATCH_HINT}"
        )
