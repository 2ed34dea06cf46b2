"""Linear operators that expose their structure. They act on the last axis, and form a matrix only on request."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, override

import numpy as np

from bayescli.core.arrays import Array, Shape, build_identity_rows, iter_blocks, multiply_last_axis
from bayescli.core.thresholds import DENSE_ENTRIES_PER_NS
from bayescli.graph.linear import ApplyLinearMap, LinearMap
from bayescli.graph.node import Node, apply_op

if TYPE_CHECKING:
    from bayescli.linalg.bases import Basis

# A SciPy sparse array. SciPy is imported only where one is created.
type SparseArray = Any

# The cost of a sparse product in nanoseconds, for each stored entry and for each row or column.
_SPARSE_ENTRY_COST_NS = 0.5
_SPARSE_ELEMENT_COST_NS = 4
# The cost of a selection in nanoseconds, for each element of the longer vector.
_SELECTION_ELEMENT_COST_NS = 2


class LinearOperator(LinearMap):
    """A real matrix A, with its cost and whatever structure solvers can use.

    A subclass sets `shape` and `cost_ns`, and implements `matvec` and `rmatvec`. Everything else is optional.
    """

    # The approximate cost of one product in nanoseconds, in a batch.
    cost_ns: float
    # The approximate number of nonzero entries in a row. If it is finite, `to_sparse` is implemented.
    nonzeros_per_row: float = np.inf
    # The point spread function, if A is a convolution.
    psf: Array | None = None

    def to_sparse(self) -> SparseArray:
        """Return A as a sparse array. This requires a finite `nonzeros_per_row`."""
        raise NotImplementedError

    def get_spectrum(self, basis: Basis) -> Array | float | None:
        """Return the eigenvalues of A.T @ A as a vector or a common value, or None unless `basis` diagonalises it."""
        return None

    def get_eigenvalues(self, basis: Basis) -> Array | None:
        """Return the eigenvalues of A itself, or None unless `basis` diagonalises A."""
        return None

    def restrict_to_grid(self, shape: Shape) -> LinearOperator | None:
        """Return the same operator on a smaller grid of this `shape`, or None unless A is translation invariant."""
        return None

    def scale_by(self, weight: float) -> LinearOperator:
        """Return the operator `weight` * A."""
        return ScaledOperator(self, weight)

    def to_dense(self) -> Array:
        """Return A as a dense array."""
        return self.to_dense_rows(slice(None))

    def to_dense_rows(self, row_slice: slice) -> Array:
        """Return `A[row_slice]`. By default it is computed by rows or by columns, whichever takes fewer products."""
        row_count, column_count = self.shape
        row_indices = np.arange(*row_slice.indices(row_count))
        rows = np.empty((len(row_indices), column_count))
        if len(row_indices) < column_count:
            for block in iter_blocks(len(row_indices), max(self.shape)):
                rows[block] = self.rmatvec(build_identity_rows(row_indices[block], row_count))
        else:
            for block in iter_blocks(column_count, max(self.shape)):
                columns = self.matvec(build_identity_rows(np.arange(column_count)[block], column_count))
                rows[:, block] = columns[:, row_slice].T
        return rows

    def apply_to(self, vector: Node) -> Node:
        """Return the graph of the product of A with the last axis of `vector`."""
        op = ApplyOperator(self, is_adjoint=False, input_shape=vector.shape)
        return apply_op(op, [vector], (*vector.shape[:-1], self.shape[0]))


@dataclass(frozen=True, eq=False)
class ApplyOperator(ApplyLinearMap):
    """The product of a `LinearOperator` with the last axis of an argument that has the shape `input_shape`."""

    operator: LinearOperator
    input_shape: Shape

    @property
    @override
    def structured_operator(self) -> LinearOperator | None:
        return self.operator if len(self.input_shape) == 1 else None

    @property
    @override
    def cost_ns(self) -> float:
        # `GraphOperator` doubles the cost of its graph.
        return self.operator.cost_ns / 2 * math.prod(self.input_shape[:-1])


class ScaledOperator(LinearOperator):
    """The product of the scalar `weight` and `operator`."""

    def __init__(self, operator: LinearOperator, weight: float) -> None:
        self.operator = operator
        self.weight = weight
        self.shape = operator.shape
        self.cost_ns = operator.cost_ns
        self.nonzeros_per_row = operator.nonzeros_per_row

    @override
    def matvec(self, x: Array) -> Array:
        return self.weight * self.operator.matvec(x)

    @override
    def rmatvec(self, y: Array) -> Array:
        return self.operator.rmatvec(self.weight * y)

    @override
    def to_sparse(self) -> SparseArray:
        return self.weight * self.operator.to_sparse()

    @override
    def get_spectrum(self, basis: Basis) -> Array | float | None:
        spectrum = self.operator.get_spectrum(basis)
        return spectrum if spectrum is None or abs(self.weight) == 1 else self.weight**2 * spectrum

    @override
    def get_eigenvalues(self, basis: Basis) -> Array | None:
        eigenvalues = self.operator.get_eigenvalues(basis)
        return None if eigenvalues is None else self.weight * eigenvalues

    @override
    def restrict_to_grid(self, shape: Shape) -> LinearOperator | None:
        restricted = self.operator.restrict_to_grid(shape)
        return None if restricted is None else restricted.scale_by(self.weight)

    @override
    def scale_by(self, weight: float) -> LinearOperator:
        return ScaledOperator(self.operator, self.weight * weight)

    @override
    def to_dense_rows(self, row_slice: slice) -> Array:
        return self.weight * self.operator.to_dense_rows(row_slice)


class SelectionOperator(LinearOperator):
    """A matrix whose row i has the single entry `weights[i]` in column `columns[i]`: a subsampling or a scaling.

    There may be millions of rows, so `columns` is None for a diagonal matrix, and equal `weights` are one number.
    """

    nonzeros_per_row = 1

    def __init__(self, column_count: int, columns: Array | None = None, weights: Array | float = 1.0) -> None:
        self.columns = columns
        self.weights = weights
        self.shape = (column_count if columns is None else len(columns), column_count)
        self.cost_ns = _SELECTION_ELEMENT_COST_NS * max(self.shape)

    @property
    def column_index(self) -> Array | slice:
        """The NumPy index that selects the column of each row."""
        return slice(None) if self.columns is None else self.columns

    @property
    def has_unit_weights(self) -> bool:
        """Whether the operator selects elements without scaling them."""
        return bool(np.all(self.weights == 1))

    @property
    def _is_multiple_of_identity(self) -> bool:
        return self.columns is None and not np.ndim(self.weights)

    @override
    def matvec(self, x: Array) -> Array:
        return x[..., self.column_index] * self.weights

    @override
    def rmatvec(self, y: Array) -> Array:
        return self.scatter_add(y * self.weights)

    def scatter_add(self, y: Array) -> Array:
        """Add each element of `y` to the column of its row. This is `rmatvec` without the weights."""
        if self.columns is None:
            return y
        column_count = self.shape[1]
        vectors = y.reshape(-1, len(self.columns))
        flat_indices = (np.arange(len(vectors))[:, None] * column_count + self.columns).ravel()
        sums = np.bincount(flat_indices, vectors.ravel(), len(vectors) * column_count)
        return sums.reshape(*y.shape[:-1], column_count)

    @override
    def to_sparse(self) -> SparseArray:
        from scipy import sparse

        row_count, column_count = self.shape
        columns = np.arange(column_count)[self.column_index]
        entries = np.full(row_count, self.weights, float)
        return sparse.csr_array((entries, columns, np.arange(row_count + 1)), self.shape)

    @override
    def get_spectrum(self, basis: Basis) -> float | None:
        return float(self.weights) ** 2 if self._is_multiple_of_identity else None

    @override
    def restrict_to_grid(self, shape: Shape) -> LinearOperator | None:
        return SelectionOperator(math.prod(shape), None, self.weights) if self._is_multiple_of_identity else None

    @override
    def scale_by(self, weight: Array | float) -> SelectionOperator:
        """Return the operator with its rows multiplied by `weight`, which is a scalar or has one value for each row."""
        return SelectionOperator(self.shape[1], self.columns, self.weights * weight)

    def select_rows(self, row_index: Array | slice) -> SelectionOperator:
        """Return the operator `A[row_index]`."""
        columns = np.arange(self.shape[1])[row_index] if self.columns is None else self.columns[row_index]
        weights = self.weights[row_index] if isinstance(self.weights, np.ndarray) else self.weights
        return SelectionOperator(self.shape[1], columns, weights)

    @override
    def to_dense_rows(self, row_slice: slice) -> Array:
        selected = self.select_rows(row_slice)
        return build_identity_rows(np.asarray(selected.columns), self.shape[1]) * np.reshape(selected.weights, (-1, 1))


@dataclass(eq=False)
class DenseOperator(LinearOperator):
    """The matrix `weight * array`. The scalar is stored separately, so that a change of sign copies nothing."""

    array: Array
    weight: float = 1.0

    def __post_init__(self) -> None:
        self.shape = (len(self.array), self.array.shape[1])
        self.cost_ns = self.array.size / DENSE_ENTRIES_PER_NS

    @override
    def matvec(self, x: Array) -> Array:
        return self.weight * multiply_last_axis(self.array, x)

    @override
    def rmatvec(self, y: Array) -> Array:
        return multiply_last_axis(self.array.T, self.weight * y)

    @override
    def scale_by(self, weight: float) -> DenseOperator:
        return DenseOperator(self.array, self.weight * weight)

    @override
    def to_dense_rows(self, row_slice: slice) -> Array:
        return self.array[row_slice] if self.weight == 1 else self.weight * self.array[row_slice]


class SparseOperator(LinearOperator):
    """A SciPy sparse array, stored in CSR format."""

    def __init__(self, array: SparseArray) -> None:
        self.array = array.tocsr()
        self.shape = array.shape
        self.cost_ns = _SPARSE_ENTRY_COST_NS * array.nnz + _SPARSE_ELEMENT_COST_NS * sum(array.shape)
        self.nonzeros_per_row = array.nnz / max(array.shape[0], 1)

    @override
    def matvec(self, x: Array) -> Array:
        return multiply_sparse(self.array, x)

    @override
    def rmatvec(self, y: Array) -> Array:
        return multiply_sparse(self.array.T, y)

    @override
    def to_sparse(self) -> SparseArray:
        return self.array

    @override
    def to_dense_rows(self, row_slice: slice) -> Array:
        return self.array[row_slice].toarray()


def multiply_sparse(array: SparseArray, x: Array) -> Array:
    """Return the product of the sparse `array` with each vector along the last axis of `x`."""
    return (array @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], array.shape[0])
