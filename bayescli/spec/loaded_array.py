"""An array that a spec's setting refers to, in the forms that formulas, models and distributions need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array, describe_first_index
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.graph import Node, make_constant
from bayescli.graph.node import SparseConstant
from bayescli.linalg.operators import SparseArray, SparseOperator


@dataclass(eq=False)
class LoadedArray:
    """A dense or sparse array from a file, a list or a formula."""

    stored: Array | SparseArray
    # Whether it comes from a file whose program may flatten a 2-D array in column-major order.
    has_ambiguous_order: bool = False
    # Whether it is the value of a formula.
    is_computed: bool = False
    # Whether floating-point `stored` is a mask, which may have missing values. An array of dtype bool always is a mask.
    is_mask: bool = False

    @property
    def is_sparse(self) -> bool:
        """Whether `stored` is a SciPy sparse array."""
        return not isinstance(self.stored, np.ndarray)

    @cached_property
    def floats(self) -> Array | SparseArray:
        """The values in floating point, which are 1 and 0 for a mask."""
        return self.stored.astype(float) if self.stored.dtype == bool else self.stored

    @property
    def dense(self) -> Array:
        """The values as a dense floating-point array."""
        check_shape(self.stored.shape)
        return self.floats.toarray() if self.is_sparse else self.floats  # type: ignore[union-attr]

    @property
    def squeezed(self) -> Array:
        """The dense values, with a single row or column converted to a vector."""
        return self.dense.ravel() if self.stored.ndim == 2 and 1 in self.stored.shape else self.dense

    @cached_property
    def node(self) -> Node:
        """The constant that stands for the array in a formula."""
        if self.is_sparse and 1 not in self.stored.shape:
            return SparseConstant(self.stored.shape, SparseOperator(self.stored).apply_to, lambda: self.dense)
        # A column that a formula created, as in t[:, None], is meant to broadcast.
        values = self.dense if self.is_computed else self.squeezed
        if self.is_mask or self.stored.dtype == bool:
            return Node(values.shape, "mask", value=values)
        return make_constant(values)

    def fill_missing(self) -> Node:
        """Return `node` with each missing value replaced by the mean of the others, or by 1."""
        if self.is_sparse:
            return self.node
        values = np.asarray(self.node.value)
        missing_mask = np.isnan(values)
        if not missing_mask.any():
            return self.node
        fill_value = 1 if missing_mask.all() or self.is_mask else values[~missing_mask].mean()
        return Node(values.shape, self.node.kind, value=np.where(missing_mask, fill_value, values))


def check_values(
    values: Array, allow_missing: bool = False, allow_infinite: bool = False, require_real: bool = True
) -> None:
    """Raise `SpecError` if `values` are complex, NaN or infinite, unless the corresponding option permits that."""
    if require_real and np.iscomplexobj(values):
        raise SpecError("the values are complex, but this setting is real. Take real(...) or abs(...) in a formula.")
    if np.isfinite(values.sum()):
        return
    missing_mask = np.isnan(values)
    if not allow_missing and missing_mask.any():
        raise SpecError(
            f"there is a missing value (NaN){describe_first_index(missing_mask)}. Only data may be missing: fill it in."
        )
    infinite_mask = np.isinf(values)
    if not allow_infinite and infinite_mask.any():
        raise SpecError(f"there is an infinite value{describe_first_index(infinite_mask)}. Give finite numbers.")
