"""The interface of the set of locations at which an unknown or an observation has its elements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from bayescli.core.arrays import Array, Shape
from bayescli.linalg.operators import LinearOperator


class Domain(ABC):
    """The locations of the elements of a flattened array.

    Every domain has `size` and `points`. The other members are capabilities, which are None unless a subclass
    provides them. Code that relies on a regular grid, such as a fast transform, must check `grid_shape`.
    """

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of elements."""

    @property
    @abstractmethod
    def points(self) -> Array:
        """The coordinates of the elements, shaped (size, dimension). Their origin is arbitrary."""

    @property
    def grid_embedding(self) -> tuple[Shape, Array | None] | None:
        """The shape of a regular grid whose cells hold the elements, and the row-major indices of those cells.

        The indices are None if the elements fill the grid in row-major order.
        """
        return None

    @property
    def grid_shape(self) -> Shape | None:
        """The shape of the regular grid that the elements fill in row-major order, or None if they fill none."""
        embedding = self.grid_embedding
        if embedding is None:
            return None
        shape, indices = embedding
        return shape if indices is None else None

    def build_gradient(self, spacings: Sequence[Array]) -> LinearOperator | None:
        """Return the discrete gradient, whose rows hold one component after another.

        For each axis, `spacings` holds either one distance between neighbouring elements or all of them.
        """
        return None


def get_single_grid_shape(domains: Sequence[Domain]) -> Shape | None:
    """Return the grid's shape if `domains` consists of exactly one full regular grid, or else None."""
    return domains[0].grid_shape if len(domains) == 1 else None
