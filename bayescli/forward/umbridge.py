"""The `umbridge` forward model, which an HTTP server evaluates through the UM-Bridge protocol."""

from contextlib import suppress
from threading import Event
from typing import Annotated, Any, override

import numpy as np
from pydantic import BeforeValidator

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import ModelError, SpecError, attach_key, format_list, quote_value, suggest_name
from bayescli.core.redaction import get_public_url
from bayescli.forward.external import (
    ConcurrentBlackBox,
    ExternalModel,
    JoinedUnknowns,
    ModelCallError,
    check_derivative,
    infer_output_shape,
)
from bayescli.forward.umbridge_client import UmBridgeClient
from bayescli.graph import Node
from bayescli.settings import BuildContext, PositiveFloat, build_validation_error

# The nominal cost of one HTTP request. A measured cost would not be reproducible.
_REQUEST_COST_NS = 5e5


def _validate_config(value: object) -> object:
    """Reject a value that is not a mapping without quoting it, since it may be a credential."""
    if not isinstance(value, dict):
        raise build_validation_error("give a mapping, as in {level: 2}.")
    return value


class UmBridgeModel(ExternalModel):
    """h is computed by [a UM-Bridge server](own-model.md#umbridge)."""

    url: str
    """The address of the server, as in `http://localhost:4242`."""
    model: str | None = None
    """The name of the model. It is required if the server has several models."""
    config: Annotated[dict[str, Any], BeforeValidator(_validate_config)] = {}
    """The model's configuration, which is sent unchanged with each request."""
    timeout: PositiveFloat = 600.0
    """The time in seconds after which a request fails, excluding its wait behind the run's other requests."""

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        return (sum(self._connect().input_sizes),)

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        server = self._connect()
        joined = self.join_unknowns(context)
        input_size = sum(server.input_sizes)
        output_size = sum(server.output_sizes)
        if input_size != joined.node.size:
            raise SpecError(
                f"the server's model takes {input_size:,} numbers, "
                f"but the unknowns ({format_list(joined.shapes)}) have {joined.node.size:,}. "
                "Change a `shape` or `config`, or list the unknowns to send under `acts_on`."
            )
        if data_shape is not None and self.then is None and output_size != np.prod(data_shape):
            raise SpecError(
                f"the server's model returns {output_size:,} numbers, but the data are {describe_shape(data_shape)}. "
                "Change the data or `config`, or select some of the numbers with `then`."
            )
        black_box = _ServerBlackBox(server, joined)
        black_box.initialise_at(joined.start_point)
        hint = "Correct the server, or disable that feature in it."
        if server.supports_apply_jacobian:
            check_derivative(black_box, joined, "server's ApplyJacobian", is_adjoint=False, hint=hint)
        if server.supports_gradient:
            check_derivative(black_box, joined, "server's Gradient", is_adjoint=True, hint=hint)
        return joined.build_call(black_box, infer_output_shape(context, output_size, data_shape))

    def _connect(self) -> _ServerModel:
        try:
            return _ServerModel(self)
        except (ModelCallError, KeyError, TypeError, ValueError) as error:
            cause = error if isinstance(error, ModelCallError) else "its response does not follow the protocol"
            raise ModelError(
                f"{get_public_url(self.url)} is not a working UM-Bridge server: {cause}. Check the url."
            ) from None


class _ServerModel:
    """One model on a server. The protocol gives a model several input vectors and several output vectors."""

    def __init__(self, settings: UmBridgeModel) -> None:
        with attach_key("url"):
            self._client = UmBridgeClient(settings.url, settings.timeout, settings.config)
        info = self._client.request("Info", None)
        if not 1 <= float(info["protocolVersion"]) < 2:
            raise ModelCallError(f"it uses protocol version {info['protocolVersion']}, not version 1")
        name = _select_model_name(settings.model, list(map(str, info["models"])))
        self._common_fields = {"name": name, "config": settings.config}
        self.input_sizes = list(map(int, self._client.request("InputSizes", self._common_fields)["inputSizes"]))
        self.output_sizes = list(map(int, self._client.request("OutputSizes", self._common_fields)["outputSizes"]))
        features = dict(self._client.request("ModelInfo", {"name": name})["support"])
        self.supports_gradient = bool(features.get("Gradient"))
        self.supports_apply_jacobian = bool(features.get("ApplyJacobian"))

    def evaluate_point(self, point: Array, cancellation: Event) -> Array:
        """Return the concatenated output vectors at `point`, which is the concatenated input vectors."""
        return self._request_vector("Evaluate", point, sum(self.output_sizes), cancellation, {})

    def apply_jacobian(self, point: Array, direction: Array, cancellation: Event) -> Array:
        """Return J `direction`, with one request for each pair of a non-zero input block and an output block."""
        output_blocks = [np.zeros(size) for size in self.output_sizes]
        for input_index, block in _list_nonzero_blocks(direction, self.input_sizes):
            for output_index, output_block in enumerate(output_blocks):
                fields = {"outWrt": output_index, "inWrt": input_index, "vec": block.tolist()}
                output_block += self._request_vector("ApplyJacobian", point, output_block.size, cancellation, fields)
        return np.concatenate(output_blocks)

    def apply_adjoint(self, point: Array, weights: Array, cancellation: Event) -> Array:
        """Return Jᵀ `weights`, with one request for each pair of a non-zero output block and an input block."""
        input_blocks = [np.zeros(size) for size in self.input_sizes]
        for output_index, block in _list_nonzero_blocks(weights, self.output_sizes):
            for input_index, input_block in enumerate(input_blocks):
                fields = {"outWrt": output_index, "inWrt": input_index, "sens": block.tolist()}
                input_block += self._request_vector("Gradient", point, input_block.size, cancellation, fields)
        return np.concatenate(input_blocks)

    def _request_vector(
        self, endpoint: str, point: Array, expected_size: int, cancellation: Event, extra_fields: dict[str, Any]
    ) -> Array:
        inputs = [block.tolist() for block in _split_blocks(point, self.input_sizes)]
        response = self._client.request(endpoint, self._common_fields | {"input": inputs} | extra_fields, cancellation)
        with suppress(KeyError, TypeError, ValueError):
            return np.hstack([np.array(block, float) for block in response["output"]]).reshape(expected_size)
        raise ModelCallError(f"the server's response to {endpoint} does not contain {expected_size:,} numbers")


def _select_model_name(requested_name: str | None, names: list[str]) -> str:
    if requested_name is None:
        if len(names) != 1:
            raise SpecError(f"the server has several models, so name one. {suggest_name('', names)}", "model")
        return names[0]
    if requested_name not in names:
        raise SpecError(
            f"the server has no model {quote_value(requested_name)}. {suggest_name(requested_name, names)}", "model"
        )
    return requested_name


def _split_blocks(vector: Array, sizes: list[int]) -> list[Array]:
    return np.split(vector, np.cumsum(sizes)[:-1])


def _list_nonzero_blocks(vector: Array, sizes: list[int]) -> list[tuple[int, Array]]:
    """Return the index and the values of each block of `vector` that is not entirely zero."""
    return [(index, block) for index, block in enumerate(_split_blocks(vector, sizes)) if block.any()]


class _ServerBlackBox(ConcurrentBlackBox):
    """A server's model, with the derivatives that the server supports and finite differences for the others."""

    cost_ns = _REQUEST_COST_NS

    def __init__(self, server: _ServerModel, joined: JoinedUnknowns) -> None:
        super().__init__(sum(server.output_sizes), joined.lower, joined.upper)
        self._server = server
        self.is_matrix_free = server.supports_gradient
        self.has_jacobian = server.supports_apply_jacobian and not server.supports_gradient

    @override
    def call_model(self, point: Array, cancellation: Event) -> Array:
        return self._server.evaluate_point(point, cancellation)

    @override
    def vjp(self, point: Array, cotangents: Array) -> Array:
        return self.map_calls(self._server.apply_adjoint, [(point, row) for row in cotangents], point.size)

    @override
    def jvp(self, point: Array, directions: Array) -> Array:
        if not self._server.supports_apply_jacobian:
            return super().jvp(point, directions)
        return self.map_calls(self._server.apply_jacobian, [(point, row) for row in directions], self.output_size)

    @override
    def compute_jacobians(self, points: Array) -> Array:
        if not self.has_jacobian:
            return super().compute_jacobians(points)
        return np.array([self.jvp(point, np.eye(point.size)) for point in points])
