"""The black box of a `python` model, which validates and reshapes the values of the user's derivative functions."""

import math
from typing import Any, override

import numpy as np

from bayescli.core.arrays import Array, describe_shape, squeeze_shape
from bayescli.core.errors import ModelError
from bayescli.forward.calls import CallScheduler, FunctionProxy
from bayescli.forward.external import JoinedUnknowns
from bayescli.graph.black_box import BlackBox
from bayescli.linalg.operators import SparseArray

# The nominal cost of one point, with and without `batched`. A measured cost would not be reproducible.
_BATCHED_POINT_COST_NS = 2e3
_UNBATCHED_POINT_COST_NS = 1e5


class PythonBlackBox(BlackBox):
    """A user's function, with its optional Jacobian and adjoint functions. Finite differences replace absent ones."""

    def __init__(self, proxy: FunctionProxy, joined: JoinedUnknowns) -> None:
        assert proxy.output_shape is not None
        super().__init__(math.prod(proxy.output_shape), joined.lower, joined.upper)
        self._output_shape = proxy.output_shape
        self._order = proxy.binding.order
        self._is_batched = proxy.binding.is_batched
        self._unknown_shapes = proxy.binding.unknown_shapes
        self._scheduler = CallScheduler(proxy)
        self._jacobian_function: FunctionProxy | None = None
        self._adjoint_function: FunctionProxy | None = None
        # The bytes of the latest point, and the user's Jacobian there.
        self._cached_jacobian: tuple[bytes, Any] = (b"", None)
        self.cost_ns = _BATCHED_POINT_COST_NS if self._is_batched else _UNBATCHED_POINT_COST_NS

    def set_jacobian_function(self, proxy: FunctionProxy, start_point: Array) -> None:
        """Use the user's `jacobian`. If it is sparse at `start_point`, solvers will use products with it."""
        self._jacobian_function = proxy
        self.has_jacobian = True
        self.is_matrix_free = _is_sparse(self.evaluate_user_jacobian(start_point))

    def set_adjoint_function(self, proxy: FunctionProxy) -> None:
        """Use the user's `adjoint` for vector-Jacobian products."""
        self._adjoint_function = proxy
        self.is_matrix_free = True

    def evaluate_user_jacobian(self, point: Array) -> Array | SparseArray:
        """Return the user's Jacobian at `point`, dense or sparse, with shape (output size, input size)."""
        assert self._jacobian_function
        if self._cached_jacobian[0] != point.tobytes():
            if self._is_batched:
                value = self._jacobian_function.evaluate_derivative(point[None])[0]
            else:
                value = self._jacobian_function.evaluate_derivative(point)
            self._cached_jacobian = (point.tobytes(), self._to_jacobian_matrix(value))
        return self._cached_jacobian[1]

    @override
    def compute_values(self, points: Array) -> Array:
        rows, error_messages = self._scheduler.evaluate(points)
        if error_messages:
            self.record_failure(error_messages[-1], len(error_messages))
        return rows

    @override
    def compute_jacobians(self, points: Array) -> Array:
        if not self._jacobian_function:
            return super().compute_jacobians(points)
        is_defined = np.count_nonzero(np.isfinite(self.evaluate(points)), axis=1) > 0
        jacobians = np.zeros((len(points), self.lower.size, self.output_size))
        if is_defined.any():
            if self._is_batched:
                user_values = self._jacobian_function.evaluate_derivative(points[is_defined])
            else:
                user_values = map(self._jacobian_function.evaluate_derivative, points[is_defined])
            jacobians[is_defined] = [self._to_jacobian_matrix(value).T for value in user_values]
        # A NaN entry may be replaced by 0: either its datum is missing, or the posterior density is zero.
        return np.where(is_defined[:, None, None], np.where(np.isnan(jacobians), 0, jacobians), np.nan)

    @override
    def jvp(self, point: Array, directions: Array) -> Array:
        if not self._jacobian_function:
            return super().jvp(point, directions)
        return directions @ self.evaluate_user_jacobian(point).T

    @override
    def vjp(self, point: Array, cotangents: Array) -> Array:
        if not np.isfinite(cotangents).all():
            return np.full((len(cotangents), point.size), np.nan)
        if not self._adjoint_function:
            return cotangents @ self.evaluate_user_jacobian(point)
        rows = []
        for cotangent in cotangents.reshape(-1, *self._output_shape, order=self._order):
            if self._is_batched:
                value = self._adjoint_function.evaluate_derivative(point[None], cotangent[None])
            else:
                value = self._adjoint_function.evaluate_derivative(point, cotangent)
            rows.append(self._to_adjoint_vector(value))
        return np.array(rows)

    def _to_jacobian_matrix(self, value: Any) -> Array | SparseArray:
        """Return the Jacobian of one point as a matrix. The user may keep the axes of the output and of the unknown."""
        matrix = value if _is_sparse(value) else _to_float_array(value)
        input_size = self.lower.size
        expected_shape = (self.output_size, input_size)
        first_unknown_shape = next(iter(self._unknown_shapes.values()))
        accepted_shapes = [expected_shape, (*self._output_shape, input_size), self._output_shape + first_unknown_shape]
        has_accepted_shape = squeeze_shape(matrix.shape) in map(squeeze_shape, accepted_shapes)
        if not has_accepted_shape or math.prod(matrix.shape) != math.prod(expected_shape):
            raise ModelError(
                f"the jacobian is {describe_shape(matrix.shape)}. "
                f"Return {describe_shape(expected_shape)}: a row for each datum, "
                f"and a column for each element of {', '.join(self._unknown_shapes)}, in that order."
            )
        return matrix.reshape(expected_shape, order=self._order)

    def _to_adjoint_vector(self, value: Any) -> Array:
        """Return the adjoint of one point as a joined vector. The user may return one array for each unknown."""
        unknown_count = len(self._unknown_shapes)
        has_block_per_unknown = unknown_count > 1 and isinstance(value, tuple | list) and len(value) == unknown_count
        blocks = [_to_float_array(block) for block in (value if has_block_per_unknown else [value])]
        if self._is_batched:
            blocks = [block[0] for block in blocks]
        expected_shapes = list(self._unknown_shapes.values()) if len(blocks) == unknown_count else [self.lower.shape]
        for block, shape in zip(blocks, expected_shapes, strict=True):
            if squeeze_shape(block.shape) not in (squeeze_shape(shape), squeeze_shape((math.prod(shape),))):
                raise ModelError(
                    f"the adjoint returned {describe_shape(block.shape)} instead of {describe_shape(shape)}. "
                    f"Return an array with the shape of each of {', '.join(self._unknown_shapes)}, in that order."
                )
        return np.concatenate([block.ravel(self._order) for block in blocks])


def _is_sparse(value: Any) -> bool:
    """Return whether `value` is a sparse matrix, without importing SciPy."""
    return hasattr(value, "toarray")


def _to_float_array(value: Any) -> Array:
    try:
        return np.asarray(value, float)
    except TypeError, ValueError:
        raise ModelError("a derivative returned parts of different shapes. Return an array of real numbers.") from None
