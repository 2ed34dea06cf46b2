"""The `diffusion` forward model: a steady diffusion equation, as in groundwater flow or heat conduction."""

from dataclasses import dataclass
from typing import Annotated, Any, override

import numpy as np
from pydantic import BeforeValidator, PlainValidator
from scipy import sparse

from bayescli.core.arrays import Array, Shape, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.forward.base import ForwardOperator, build_setting_node
from bayescli.geometry.grid import Grid
from bayescli.geometry.mesh import StructuredMesh
from bayescli.graph import Node, make_constant
from bayescli.graph.linear import flatten, reshape
from bayescli.linalg.operators import SparseOperator
from bayescli.pde.conduction import ConductionSystem
from bayescli.settings import (
    ArraySetting,
    ArraySource,
    BuildContext,
    Formula,
    PositiveInt,
    Settings,
    build_validation_error,
    validate_array_source,
    validate_item,
)


class InflowSettings(Settings):
    """A Neumann boundary condition, which specifies the flux through a side."""

    flux: ArraySetting
    """The inward flux: one number, or one for each node of the side."""


# The condition on one side: a value of u (Dirichlet) or a flux (Neumann).
SideCondition = ArraySource | InflowSettings


def _validate_side(value: object) -> Any:
    if value == "insulated":
        return InflowSettings.model_validate({"flux": 0})
    if isinstance(value, dict) and "flux" in value:
        return InflowSettings.model_validate(value)
    return validate_array_source(value)


def _validate_boundary(value: object) -> Any:
    """Return one condition for all sides, or a pair of conditions for each axis."""
    if not isinstance(value, list):
        return _validate_side(value)
    is_nested = bool(value) and all(isinstance(pair, list) for pair in value)
    pairs = value if is_nested else [value]
    if any(len(pair) != 2 for pair in pairs):
        raise build_validation_error(
            "give one condition for all sides, or [low, high] for each axis, as in [[1, 0], [insulated, 0]]."
        )
    return [[validate_item(axis, _validate_side, side) for side in pair] for axis, pair in enumerate(pairs)]


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


class WellsSettings(Settings):
    """Point sources and sinks."""

    points: ArraySetting
    """The positions, with a row of coordinates for each well."""
    rates: ArraySetting
    """The flow rate of each well. A positive rate injects, and a negative rate extracts."""


@dataclass(frozen=True)
class _NodalBoundaryData:
    """The boundary conditions as vectors with one element for each mesh node."""

    is_dirichlet: Array
    # The value of u at the Dirichlet nodes, and 0 at all others.
    dirichlet_values: Node
    # The contribution of the Neumann conditions to the load vector.
    neumann_load: Node


class DiffusionModel(ForwardOperator):
    """h is the solution u of the [steady diffusion equation](equations.md#diffusion) -∇·(a∇u) = source at the
    measurement points. The domain is an interval or a rectangle.
    """

    points: ArraySetting
    """The measurement points, with a row of coordinates for each. Coordinates are in axis order: the first runs along
    the first axis of the coefficient array.
    """
    coefficient: Formula | None = None
    """The diffusion coefficient a, which is constant in each cell. The default is the unknown itself. h is undefined
    unless a is positive everywhere.
    """
    source: ArraySetting = 0
    """The source term: one number, or an array whose equal cells cover the extent."""
    wells: WellsSettings | None = None
    """Point sources, which are added to `source`."""
    boundary: Annotated[SideCondition | list[list[SideCondition]], PlainValidator(_validate_boundary)] = 0
    """One boundary condition for all sides, or `[low, high]` for each axis. A condition is a value of u (Dirichlet),
    `insulated`, or an inward flux `{flux: q}` (Neumann). A value or flux may have one number for each node of its side.
    """
    mesh: Annotated[list[PositiveInt], BeforeValidator(_wrap_in_list)] | None = None
    """The number of finite elements along each axis, which must be a multiple of the coefficient's shape. The default
    is the smallest multiple that is at least 32, or at least 128 in one dimension.
    """

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        unknown = self.get_operand(context)
        with attach_key("coefficient"):
            coefficient = unknown if self.coefficient is None else context.parse_formula(self.coefficient)
            if coefficient.ndim not in (1, 2) or coefficient.kind == "complex":
                raise SpecError(
                    f"the coefficient is {describe_shape(coefficient.shape)}. Give a real array with 1 or 2 axes."
                )
        extent = context.get_grid(unknown if unknown.ndim == coefficient.ndim else coefficient).extent
        with attach_key("mesh"):
            mesh = StructuredMesh(Grid(coefficient.shape, extent), self.mesh)
        with attach_key("boundary"):
            boundary = self._build_boundary_data(context, mesh)
        with attach_key("points"):
            interpolation = mesh.build_interpolation(context.read_array(self.points, squeeze=False))
        ordering = mesh.band_ordering
        free_nodes = ordering[~boundary.is_dirichlet[ordering]]
        if not free_nodes.size:
            raise SpecError("every node lies on the boundary. Give a finer mesh.", "mesh")

        coefficient = flatten(coefficient)
        restriction = SparseOperator(sparse.eye_array(mesh.node_count, format="csr")[free_nodes])
        load = restriction.apply_to(boundary.neumann_load + self._build_source_load(context, mesh))
        gradient_matrix, weight_matrix = mesh.build_stiffness_factors()
        free_gradient_matrix = gradient_matrix[:, free_nodes]
        lifting = boundary.dirichlet_values
        if lifting.value is None or lifting.value.any():
            # Non-zero Dirichlet values move to the right-hand side.
            fluxes = SparseOperator(weight_matrix).apply_to(coefficient) * SparseOperator(gradient_matrix).apply_to(
                lifting
            )
            load -= SparseOperator(free_gradient_matrix.T).apply_to(fluxes)
        free_values = ConductionSystem(free_gradient_matrix, weight_matrix).build_solution(coefficient, load)
        return SparseOperator(interpolation[:, free_nodes]).apply_to(free_values) + SparseOperator(
            interpolation
        ).apply_to(lifting)

    def _build_source_load(self, context: BuildContext, mesh: StructuredMesh) -> Node:
        """Return the load vector of `source` and `wells`, with one element for each node."""
        with attach_key("source"):
            source = context.build_dependent_node(self.source, None)
            if source is None:
                source = make_constant(context.read_array(self.source))
            if source.size == 1:
                source = reshape(source, (1,) * mesh.axis_count)
            if source.ndim != mesh.axis_count:
                raise SpecError(
                    f"the source is {describe_shape(source.shape)}. "
                    "Give one number, or an array that covers the extent."
                )
            load = SparseOperator(mesh.build_load_matrix(source.shape)).apply_to(flatten(source))
        if self.wells:
            with attach_key("wells", "points"):
                interpolation = mesh.build_interpolation(context.read_array(self.wells.points, squeeze=False))
            with attach_key("wells", "rates"):
                rates = build_setting_node(context, self.wells.rates, interpolation.shape[:1])
                load += SparseOperator(interpolation.T).apply_to(rates)
        return load

    def _build_boundary_data(self, context: BuildContext, mesh: StructuredMesh) -> _NodalBoundaryData:
        pairs = self.boundary if isinstance(self.boundary, list) else [[self.boundary] * 2] * mesh.axis_count
        if len(pairs) != mesh.axis_count:
            raise SpecError(f"give [low, high] for each of the {mesh.axis_count} axes.")
        dirichlet_side_counts = np.zeros(mesh.node_count)
        dirichlet_sums = make_constant(np.zeros(mesh.node_count))
        neumann_load = make_constant(np.zeros(mesh.node_count))
        for axis, pair in enumerate(pairs):
            for end, condition in zip((0, -1), pair, strict=True):
                nodes, weights = mesh.get_side(axis, end)
                scatter = SparseOperator(sparse.eye_array(mesh.node_count, format="csc")[:, nodes])
                if isinstance(condition, InflowSettings):
                    flux = build_setting_node(context, condition.flux, nodes.shape)
                    neumann_load += scatter.apply_to(flux * weights)
                else:
                    dirichlet_sums += scatter.apply_to(build_setting_node(context, condition, nodes.shape))
                    dirichlet_side_counts[nodes] += 1
        if not dirichlet_side_counts.any():
            raise SpecError(
                "with a flux on every side, u is determined only up to a constant. Give the value of u on one side."
            )
        # A corner between two Dirichlet sides takes the mean of their values.
        dirichlet_values = dirichlet_sums / np.maximum(dirichlet_side_counts, 1)
        return _NodalBoundaryData(dirichlet_side_counts > 0, dirichlet_values, neumann_load)
