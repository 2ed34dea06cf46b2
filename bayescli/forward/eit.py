"""The `eit` forward model: electrical impedance tomography in two dimensions."""

from typing import Annotated, Literal, Self, override

import numpy as np
from pydantic import Field, model_validator
from scipy import sparse
from scipy.spatial import KDTree

from bayescli.core.arrays import Array, Shape, describe_shape, squeeze_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.forward.base import ForwardOperator, build_setting_node
from bayescli.geometry.grid import Grid
from bayescli.geometry.triangles import TriangleMesh, compute_circle_points
from bayescli.graph import Node, make_constant
from bayescli.graph.linear import flatten
from bayescli.graph.products import matmul
from bayescli.linalg.operators import SparseArray
from bayescli.pde.electrodes import build_resistance_matrix
from bayescli.settings import (
    ArraySetting,
    ArraySource,
    BuildContext,
    Formula,
    PositiveFloat,
    PositiveInt,
    Settings,
    build_validation_error,
    require_positive,
)

# The shape of the conductivity image, in pixels, if the spec declares no unknown.
_DEFAULT_IMAGE_SHAPE = (48, 48)
# The default and the maximum of (radius / `element_size`).
_DEFAULT_ELEMENTS_PER_RADIUS = 5
_MAX_ELEMENTS_PER_RADIUS = 40
_MAX_ELECTRODES = 256
# The nodes of a disc mesh are this many times closer than `element_size`, which bounds a triangle's longest edge.
_NODE_SPACING_DIVISOR = 1.6
# Near an electrode's end, the element size is the distance from that end multiplied by a grading rate. The rate is this
# multiple of (`element_size` / radius), up to the maximum.
_GRADING_RATE_FACTOR = 8
_MAX_GRADING_RATE = 1.6
# Electrodes touch unless the distance between their starts exceeds this multiple of the width.
_MIN_PITCH_TO_WIDTH = 1.000001
# The unknown's extent may fall short of the body by this fraction of the body's coordinate range.
_EXTENT_TOLERANCE = 1e-4
# A current pattern may sum to this fraction of its total absolute current. The residual is then subtracted.
_MAX_CURRENT_IMBALANCE = 1e-3


class ElectrodesSettings(Settings):
    """The positions of the electrodes. Give `count`, `first` and `direction` for electrodes that are equally spaced
    along the boundary, or else give `angles`. Angles are in degrees, anticlockwise from the x axis, about the centroid
    of the body.
    """

    width: ArraySetting
    """The length of an electrode along the boundary: one number, or one for each electrode."""
    count: Annotated[PositiveInt, Field(ge=2, le=_MAX_ELECTRODES)] | None = None
    """The number of electrodes."""
    first: float | None = None
    """The angle of the centre of the first electrode. 90 is the top."""
    direction: Literal["clockwise", "anticlockwise", "counterclockwise"] | None = None
    """The direction in which the electrodes are numbered."""
    angles: ArraySetting | None = None
    """The angle of the centre of each electrode, for up to 256 electrodes."""

    @model_validator(mode="after")
    def _check_position_keys(self) -> Self:
        for key in ("count", "first", "direction"):
            if (getattr(self, key) is None) == (self.angles is None):
                raise build_validation_error(
                    "give either count, first (90 is the top) and direction, or only angles.", key
                )
        return self

    def read_angles(self, context: BuildContext) -> Array:
        """Return the specified angles in degrees: those of all electrodes, or only that of the first."""
        if self.angles is None:
            return np.array([self.first])
        with attach_key("angles"):
            angles = context.read_array(self.angles)
            if angles.ndim != 1 or not 2 <= angles.size <= _MAX_ELECTRODES:
                raise SpecError(
                    f"the value is {describe_shape(angles.shape)}. Give a list of 2 to {_MAX_ELECTRODES} angles."
                )
        return angles

    def compute_intervals(self, context: BuildContext, centres: Array, perimeter: float) -> Array:
        """Return the arc lengths at which each electrode starts and ends, with shape (electrode count, 2).

        `centres` are the arc lengths of the angles from `read_angles`, on a boundary of length `perimeter`.
        """
        if self.count:
            sign = -1 if self.direction == "clockwise" else 1
            centres = centres + np.arange(self.count) * perimeter / self.count * sign
        with attach_key("width"):
            widths = require_positive(context.read_broadcast_array(self.width, centres.shape))
            intervals = centres[:, None] + np.outer(widths, [-0.5, 0.5])
            starts = intervals[:, 0] % perimeter
            order = np.argsort(starts)
            pitches = np.diff(starts[order], append=starts.min() + perimeter)
            if (pitches <= _MIN_PITCH_TO_WIDTH * widths[order]).any():
                raise SpecError(
                    f"the electrodes touch on a boundary of length {perimeter:g}. Give the widths in the same unit."
                )
        return intervals


class ReferenceSettings(Settings):
    """A reference measurement of a body with known conductivity. The model's residual for that body is added to h,
    which cancels most errors in the geometry and the contact impedances. The noise is then that of two measurements.
    """

    data: ArraySetting
    """The reference voltages, with the same shape as the data."""
    conductivity: Formula
    """The conductivity at which the reference voltages were measured."""


class EitModel(ForwardOperator):
    """h is the voltages of the complete electrode model of
    [electrical impedance tomography](instruments/impedance-tomography.md#the-eit-model), with shape (measurement,
    current pattern). Row 0 of a conductivity image is its top.
    """

    electrodes: ElectrodesSettings
    """The positions and widths of the electrodes on the boundary."""
    contact_impedance: ArraySetting
    """The contact impedance z, for all electrodes or for each: numbers, an unknown, or a `{formula: …}`. The model adds
    10⁻⁵ width / (mean conductivity), so z may be 0.
    """
    currents: ArraySetting
    """The injected currents, with a row for each electrode and a column for each pattern. Each column sums to 0."""
    measurements: ArraySetting | None = None
    """The measurement patterns, with a row for each electrode and a column of weights for each measurement. By default
    the potential of each electrode is measured.
    """
    conductivity: Formula | None = None
    """The conductivity: a real image, or one number. The default is the unknown itself. The model adds 10⁻⁶ times its
    mean, so it may be 0 in some pixels.
    """
    radius: PositiveFloat | None = None
    """The radius of a circular body that is centred on the origin. Give either this key or `mesh`."""
    mesh: str | None = None
    """A file with a planar mesh of triangles or quadrilaterals, in a format that meshio reads, such as `.msh` or
    `.vtu`.
    """
    element_size: PositiveFloat | None = None
    """The maximum edge length of a triangle. The default is 1/5 of the radius, and the minimum is 1/40. A mesh from a
    file is refined to this size but never coarsened, and its radius is that of a disc with the same area.
    """
    reference: ReferenceSettings | None = None
    """Data measured at a known conductivity, which are used to correct the model."""

    @model_validator(mode="after")
    def _check_body_keys(self) -> Self:
        if (self.radius is None) == (self.mesh is None):
            raise build_validation_error("give either the radius of a disc or a mesh file, but not both.")
        return self

    @override
    def infer_unknown_shape(self, context: BuildContext, data_shape: Shape) -> Shape:
        return _DEFAULT_IMAGE_SHAPE

    @override
    def compute_domain_extent(self, context: BuildContext) -> Array:
        points = np.outer([-1, 1], [self.radius] * 2) if self.radius else self._read_mesh(context).points
        # Points are (x, y), but the axes of an image are (y, x).
        return np.array([points.min(axis=0), points.max(axis=0)]).T[::-1]

    @override
    def compute_domain_mask(self, context: BuildContext, grid: Grid) -> Array | None:
        if len(grid.shape) != 2:
            return None
        mesh, _ = self._build_mesh(context)
        covered_areas = mesh.compute_overlap_areas(grid).sum(axis=0)
        return covered_areas.reshape(grid.shape) > grid.cell_sizes.prod() / 2

    @override
    def build_output(self, context: BuildContext, data_shape: Shape | None) -> Node:
        mesh, endpoints = self._build_mesh(context)
        electrode_count = len(endpoints)
        with attach_key("contact_impedance"):
            contact_impedance = build_setting_node(context, self.contact_impedance, (electrode_count,))
            if contact_impedance.value is not None and contact_impedance.value.min() < 0:
                raise SpecError(f"the value is {contact_impedance.value.min():g}. Give a non-negative value.")
        with attach_key("currents"):
            currents = _read_patterns(context, self.currents, electrode_count)
            _check_charge_conservation(currents)
        with attach_key("measurements"):
            measurements = _read_patterns(context, self.measurements, electrode_count)
        # Zero-sum patterns make the voltages independent of the grounded electrode, whose row can then be dropped.
        currents = _subtract_column_means(currents)[:-1]
        measurements = _subtract_column_means(measurements)[:-1]

        def build_voltages(formula: str | None) -> Node:
            with attach_key("conductivity"):
                conductivity = self.get_operand(context) if formula is None else context.parse_formula(formula)
                _check_conductivity(conductivity)
                areas = self._compute_overlap_areas(context, mesh, conductivity)
            resistances = build_resistance_matrix(mesh, endpoints, areas, flatten(conductivity), contact_impedance)
            return matmul(matmul(make_constant(measurements.T), resistances), make_constant(currents))

        if not self.reference:
            return build_voltages(self.conductivity)
        with attach_key("reference"):
            reference_prediction = build_voltages(self.reference.conductivity)
            with attach_key("data"):
                reference_data = context.read_array(self.reference.data, allow_missing=True)
                if squeeze_shape(reference_data.shape) != squeeze_shape(reference_prediction.shape):
                    raise SpecError(
                        f"the reference data are {describe_shape(reference_data.shape)}. "
                        f"Give {describe_shape(reference_prediction.shape)}, which is the shape of the data."
                    )
        voltages = build_voltages(self.conductivity)
        return voltages + (reference_data.reshape(reference_prediction.shape) - reference_prediction)

    def _read_mesh(self, context: BuildContext) -> TriangleMesh:
        assert self.mesh
        with attach_key("mesh"):
            return TriangleMesh.from_user_arrays(*context.read_mesh(self.mesh))

    def _build_mesh(self, context: BuildContext) -> tuple[TriangleMesh, Array]:
        """Return the graded mesh, and the endpoints of the electrodes with shape (electrode, end, coordinate)."""
        if self.radius:
            radius = self.radius
        else:
            mesh = self._read_mesh(context)
            radius = np.sqrt(mesh.areas.sum() / np.pi)
        element_size = self.element_size or radius / _DEFAULT_ELEMENTS_PER_RADIUS
        min_element_size = radius / _MAX_ELEMENTS_PER_RADIUS
        if element_size < min_element_size:
            raise SpecError(
                f"the value {element_size:g} is below the limit. Give {min_element_size:.3g} or more.", "element_size"
            )
        with attach_key("electrodes"):
            angles = np.radians(self.electrodes.read_angles(context))
            if self.radius:
                end_angles = self.electrodes.compute_intervals(context, radius * angles, 2 * np.pi * radius) / radius
                mesh = TriangleMesh.create_disc(radius, element_size / _NODE_SPACING_DIVISOR, end_angles.ravel())
                endpoints = compute_circle_points(radius, end_angles)
            else:
                boundary = mesh.trace_boundary()
                centres = boundary.find_ray_crossings(angles)
                intervals = self.electrodes.compute_intervals(context, centres, boundary.length)
                endpoints = boundary.compute_points(intervals)

        # The current density peaks at the ends of the electrodes, so the mesh is graded toward them.
        endpoint_tree = KDTree(endpoints.reshape(-1, 2))
        finest_size = element_size**3 / radius**2
        grading_rate = min(_GRADING_RATE_FACTOR * element_size / radius, _MAX_GRADING_RATE)

        def compute_max_diameters(points: Array) -> Array:
            distances = endpoint_tree.query(points)[0]
            return np.minimum(element_size, np.maximum(grading_rate * distances, finest_size))

        return mesh.refine(compute_max_diameters, self.radius), endpoints

    def _compute_overlap_areas(self, context: BuildContext, mesh: TriangleMesh, conductivity: Node) -> SparseArray:
        """Return the area that each quadrature point of `mesh` (row) has in each element of `conductivity` (column)."""
        if conductivity.size == 1:
            return sparse.csr_array(np.repeat(mesh.areas / 3, 3)[:, None])
        unknown = self.get_operand(context)
        body_extent = self.compute_domain_extent(context)
        extent = context.get_grid(unknown).extent if unknown.ndim == 2 else body_extent
        tolerance = _EXTENT_TOLERANCE * np.ptp(body_extent)
        if (extent[:, 0] > body_extent[:, 0] + tolerance).any() or (extent[:, 1] < body_extent[:, 1] - tolerance).any():
            raise SpecError(
                f"the body spans {body_extent.tolist()} in y and x, which exceeds the unknown's `extent`. "
                "Remove that key."
            )
        return mesh.compute_overlap_areas(Grid(conductivity.shape, extent))


def _check_conductivity(conductivity: Node) -> None:
    if conductivity.kind == "complex":
        raise SpecError("the conductivity is complex, but the model needs a real conductivity. Use real(...).")
    if conductivity.ndim != 2 and conductivity.size > 1:
        raise SpecError(f"the conductivity is {describe_shape(conductivity.shape)}. Give an image, or one number.")
    if conductivity.value is not None:
        require_positive(conductivity.value)


def _read_patterns(context: BuildContext, source: ArraySource | None, electrode_count: int) -> Array:
    """Return current or measurement patterns with shape (electrode, pattern). The default is the identity matrix."""
    patterns = np.eye(electrode_count) if source is None else context.read_array(source, squeeze=False)
    if patterns.size == electrode_count:
        patterns = patterns.reshape(-1, 1)
    if patterns.ndim != 2 or len(patterns) != electrode_count:
        raise SpecError(
            f"the value is {describe_shape(patterns.shape)}, but there are {electrode_count} electrodes. "
            "Give a row for each electrode, and a column for each pattern."
        )
    return patterns


def _check_charge_conservation(currents: Array) -> None:
    sums = currents.sum(axis=0)
    is_unbalanced = abs(sums) > _MAX_CURRENT_IMBALANCE * abs(currents).sum(axis=0)
    if is_unbalanced.any():
        raise SpecError(
            f"column {is_unbalanced.argmax()} sums to {sums[is_unbalanced][0]:g}. "
            "The currents of each pattern must sum to 0."
        )


def _subtract_column_means(patterns: Array) -> Array:
    return patterns - patterns.sum(axis=0) / len(patterns)
