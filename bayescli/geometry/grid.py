"""Regular grids in any number of dimensions, and subsets of their cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.geometry.domain import Domain
from bayescli.linalg.gradient_operator import GradientOperator


@dataclass(eq=False)
class Grid(Domain):
    """A regular grid of equal cells that fill `extent`, which has a (lower, upper) row for each axis.

    Each element of an array on the grid is the value at the centre of one cell.
    """

    shape: Shape
    extent: Array
    # If this is a finer grid on which data are simulated, the grid that the spec declares for the unknown.
    declared_grid: Grid | None = None

    @classmethod
    def with_unit_cells(cls, shape: Shape) -> Grid:
        """Return a grid with cells of size 1 and its lower corner at the origin."""
        return cls(shape, np.column_stack([np.zeros(len(shape)), shape]))

    @property
    def cell_sizes(self) -> Array:
        """The size of a cell along each axis."""
        return (self.extent[:, 1] - self.extent[:, 0]) / self.shape

    def crop(self, shape: Shape) -> Grid:
        """Return a grid of `shape` with the same cell sizes and the same lower corner."""
        return Grid(shape, self.extent[:, :1] + np.outer(self.cell_sizes * shape, [0, 1]))

    @property
    @override
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    @override
    def points(self) -> Array:
        cell_indices = np.indices(self.shape).reshape(len(self.shape), self.size)
        return np.ascontiguousarray(cell_indices.T) * self.cell_sizes

    @property
    @override
    def grid_embedding(self) -> tuple[Shape, None]:
        return self.shape, None

    @override
    def build_gradient(self, spacings: Sequence[Array]) -> GradientOperator:
        return GradientOperator(self.shape, spacings)

    def select_cells(self, indices: Array | None) -> Domain:
        """Return the domain of the cells with these row-major indices, or the full grid if `indices` is None."""
        return self if indices is None else GridSubset(self, indices)


@dataclass(eq=False)
class GridSubset(Domain):
    """The cells of `grid` with the row-major `indices`, such as the observed pixels of an image."""

    grid: Grid
    indices: Array

    @property
    @override
    def size(self) -> int:
        return len(self.indices)

    @property
    @override
    def points(self) -> Array:
        return np.column_stack(np.unravel_index(self.indices, self.grid.shape)) * self.grid.cell_sizes

    @property
    @override
    def grid_embedding(self) -> tuple[Shape, Array]:
        return self.grid.shape, self.indices
