"""Triangular meshes in the plane, with quadratic (P2) finite elements."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, depth_first_order
from scipy.spatial import Delaunay
from skfem import Basis, ElementTriP2, MeshTri

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.geometry.grid import Grid
from bayescli.linalg.operators import SparseArray

# The barycentric coordinates of a three-point quadrature rule that is exact for quadratics. Point i represents the
# third of the triangle that is nearest to vertex i.
_QUADRATURE_POINTS = (1 + 3 * np.eye(3)) / 6
# A triangle is degenerate if its area is at most this fraction of its squared diameter.
_MIN_RELATIVE_AREA = 1e-9
# The allowance for rounding in comparisons of dimensionless quantities of order one.
_ROUNDING_TOLERANCE = 1e-9
# Boundary angles, in radians, that agree to this many decimals give a single node.
_ANGLE_DECIMALS = 12
# Ring k of a disc mesh has about k times this many nodes, which makes the triangles nearly equilateral.
_NODES_PER_RING_LEVEL = 6
# Overlap areas are estimated from this many sample points per pixel width.
_SAMPLES_PER_PIXEL = 3


def compute_circle_points(radius: float, angles: Array) -> Array:
    """Return the points at `angles`, in radians, on a circle about the origin, with shape (*angles.shape, 2)."""
    return radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def compute_cross_product(left: Array, right: Array) -> Array:
    """Return the scalar cross product of vectors in the plane, which have shape (..., 2)."""
    return left[..., 0] * right[..., 1] - left[..., 1] * right[..., 0]


class TriangleMesh:
    """A mesh with the (x, y) of each node in a row of `points`, and the nodes of each triangle in a row of `triangles`.

    `areas` and `diameters` give the area and the longest edge of each triangle.
    """

    def __init__(self, points: Array, triangles: Array) -> None:
        self._mesh = MeshTri(points.T.copy(), triangles.T.copy())
        self.points = points
        self.triangles = self._mesh.t.T
        vertices = points[self.triangles]
        edges = vertices - np.roll(vertices, 1, axis=1)
        self.areas = abs(compute_cross_product(edges[:, 0], edges[:, 1])) / 2
        self.diameters = np.linalg.norm(edges, axis=2).max(axis=1)

    @classmethod
    def from_user_arrays(cls, points: Array, triangles: Array) -> Self:
        """Return the mesh without its unused nodes. Raise `SpecError` if it is degenerate or disconnected."""
        used_nodes, renumbered = np.unique(triangles, return_inverse=True)
        mesh = cls(points[used_nodes], renumbered.reshape(-1, 3))
        is_degenerate = ~(mesh.areas > _MIN_RELATIVE_AREA * mesh.diameters**2)
        if is_degenerate.any():
            vertex = mesh.points[mesh.triangles[is_degenerate][0, 0]]
            raise SpecError(f"the triangle at {vertex.tolist()} has zero area. Remove it, or move its nodes.")
        adjacency = _build_adjacency_matrix(mesh._mesh.facets, used_nodes.size)
        component_count = connected_components(adjacency, directed=False)[0]
        # A node with more than two boundary edges is a point at which two parts merely touch.
        if component_count > 1 or np.bincount(mesh._boundary_edges.ravel()).max() > 2:
            raise SpecError("the mesh is not connected. Merge coincident nodes, and remove detached parts.")
        return mesh

    @classmethod
    def create_disc(cls, radius: float, edge_length: float, angles: Array) -> Self:
        """Return a disc mesh about the origin, with edges of about `edge_length` and boundary nodes at `angles`."""
        arc_starts = np.unique(np.round(angles % (2 * np.pi), _ANGLE_DECIMALS))
        arc_angles = np.diff(arc_starts, append=arc_starts[0] + 2 * np.pi)
        edge_counts = np.ceil(arc_angles * radius / min(edge_length, radius / 2) - _ROUNDING_TOLERANCE).astype(int)
        boundary_angles = [
            start + angle * np.arange(count) / count
            for start, angle, count in zip(arc_starts, arc_angles, edge_counts, strict=True)
        ]
        rings = [compute_circle_points(radius, np.concatenate(boundary_angles)), np.zeros((1, 2))]
        level_count = int(np.ceil(radius / edge_length))
        for level in range(1, level_count):
            # A ring with enough nodes gets the rotational symmetry of `angles`, which come in pairs. The
            # discretisation error then has that symmetry too.
            target_count = _NODES_PER_RING_LEVEL * level
            symmetry_order = len(angles) // 2 if target_count > len(angles) / 2 else 1
            node_count = symmetry_order * round(target_count / symmetry_order)
            ring_angles = angles[:2].mean() + 2 * np.pi * np.arange(node_count) / node_count
            rings.append(compute_circle_points(radius * level / level_count, ring_angles))
        points = np.vstack(rings)
        return cls(points, Delaunay(points).simplices)

    def refine(self, compute_max_diameters: Callable[[Array], Array], radius: float | None = None) -> TriangleMesh:
        """Return a refinement in which no triangle exceeds the `compute_max_diameters` of its centroid.

        If `radius` is not None, boundary nodes are projected onto the circle of that radius about the origin.
        """
        centroids = self.points[self.triangles].mean(axis=1)
        marked_indices = np.flatnonzero(self.diameters > compute_max_diameters(centroids))
        if not marked_indices.size:
            return self
        refined_mesh = self._mesh.refined(marked_indices)
        points = refined_mesh.p.T.copy()
        if radius:
            boundary_nodes = refined_mesh.boundary_nodes()
            points[boundary_nodes] *= radius / np.linalg.norm(points[boundary_nodes], axis=1, keepdims=True)
        return TriangleMesh(points, refined_mesh.t.T).refine(compute_max_diameters, radius)

    def trace_boundary(self) -> BoundaryCurve:
        """Return the outer boundary, which is the loop through the leftmost node."""
        adjacency = _build_adjacency_matrix(self._boundary_edges, len(self.points))
        nodes = depth_first_order(adjacency, self.points[:, 0].argmin(), directed=False)[0]
        is_clockwise = compute_cross_product(self.points[nodes], self.points[np.roll(nodes, -1)]).sum() < 0
        if is_clockwise:
            nodes = nodes[::-1]
        return BoundaryCurve(nodes, self.points[nodes])

    def build_gradient(self) -> SparseArray:
        """Return the matrix from the degrees of freedom to ∂/∂x at every quadrature point, followed by ∂/∂y."""
        basis = self._basis
        # The shape is (basis function, axis, triangle, quadrature point).
        derivatives = np.array([function.grad for (function,) in basis.basis])
        row_count = derivatives[0].size
        rows, columns = np.broadcast_arrays(
            np.arange(row_count).reshape(derivatives[0].shape), basis.element_dofs[:, None, :, None]
        )
        return sparse.csr_array((derivatives.ravel(), (rows.ravel(), columns.ravel())), (row_count, basis.N))

    def build_boundary_interpolation(self, boundary: BoundaryCurve, arc_lengths: Array) -> SparseArray:
        """Return the matrix from the degrees of freedom to the values at `arc_lengths` along `boundary`.

        At the fraction t of an edge, the start, end and midpoint have the weights (1-t)(1-2t), t(2t-1) and 4t(1-t).
        """
        edge_indices, t = boundary.locate_edges(arc_lengths)
        start_nodes = boundary.nodes[edge_indices]
        end_nodes = np.roll(boundary.nodes, -1)[edge_indices]
        midpoint_dofs = sparse.csr_array((self._basis.facet_dofs[0], self._mesh.facets), (len(self.points),) * 2)
        columns = np.concatenate([start_nodes, end_nodes, (midpoint_dofs + midpoint_dofs.T)[start_nodes, end_nodes]])
        weights = np.concatenate([(1 - t) * (1 - 2 * t), t * (2 * t - 1), 4 * t * (1 - t)])
        return sparse.csr_array((weights, (np.tile(np.arange(t.size), 3), columns)), (t.size, self._basis.N))

    def compute_overlap_areas(self, grid: Grid) -> SparseArray:
        """Return the approximate area that each third of each triangle (row) has in each pixel of `grid` (column).

        The rows follow the quadrature points. Row 0 of the image is its top.
        """
        subdivisions = np.ceil(_SAMPLES_PER_PIXEL * self.diameters / grid.cell_sizes.min()).astype(int)
        contributions = [
            self._sample_overlap_areas(grid, np.flatnonzero(subdivisions == subdivision), subdivision)
            for subdivision in np.unique(subdivisions)
        ]
        return sum(contributions[1:], contributions[0])

    def _sample_overlap_areas(self, grid: Grid, triangle_indices: Array, subdivision: int) -> SparseArray:
        """Return the overlap areas of some triangles, each of which is divided into `subdivision`² equal triangles."""
        top = grid.extent[0, 1]
        left = grid.extent[1, 0]
        barycentric = _compute_subtriangle_centroids(subdivision)
        x, y = (barycentric @ self.points[self.triangles[triangle_indices]]).T
        pixel_coordinates = np.array([(top - y) / grid.cell_sizes[0], (x - left) / grid.cell_sizes[1]]).astype(int)
        pixel_indices = np.ravel_multi_index(tuple(pixel_coordinates), grid.shape, mode="clip")
        # A sample belongs to its nearest vertex. In a tie, its area is divided equally.
        is_nearest = barycentric > barycentric.max(axis=1, keepdims=True) - _ROUNDING_TOLERANCE
        sample_indices, vertex_indices = np.nonzero(is_nearest)
        areas = np.outer(1 / is_nearest.sum(axis=1)[sample_indices], self.areas[triangle_indices] / subdivision**2)
        rows = (3 * triangle_indices + vertex_indices[:, None]).ravel()
        columns = pixel_indices[sample_indices].ravel()
        return sparse.csr_array((areas.ravel(), (rows, columns)), (3 * len(self.areas), int(np.prod(grid.shape))))

    @property
    def _boundary_edges(self) -> Array:
        return self._mesh.facets[:, self._mesh.boundary_facets()]

    @cached_property
    def _basis(self) -> Basis:
        return Basis(self._mesh, ElementTriP2(), quadrature=(_QUADRATURE_POINTS[:, 1:].T, np.full(3, 1 / 6)))


class BoundaryCurve:
    """A closed polygon through the mesh nodes `nodes`, whose coordinates `points` run anticlockwise.

    A position on the curve is its arc length from the first node, modulo `length`.
    """

    def __init__(self, nodes: Array, points: Array) -> None:
        self.nodes = nodes
        self._points = points
        self._edges = np.roll(points, -1, axis=0) - points
        self._edge_lengths = np.linalg.norm(self._edges, axis=1)
        self.node_arc_lengths = np.cumsum(self._edge_lengths) - self._edge_lengths
        self.length = float(self._edge_lengths.sum())

    def locate_edges(self, arc_lengths: Array) -> tuple[Array, Array]:
        """Return the index of the edge that contains each position, and the position as a fraction of that edge."""
        wrapped = arc_lengths % self.length
        edge_indices = np.searchsorted(self.node_arc_lengths, wrapped, side="right") - 1
        return edge_indices, (wrapped - self.node_arc_lengths[edge_indices]) / self._edge_lengths[edge_indices]

    def compute_points(self, arc_lengths: Array) -> Array:
        """Return the coordinates of the positions `arc_lengths`, with shape (*arc_lengths.shape, 2)."""
        edge_indices, fractions = self.locate_edges(arc_lengths)
        return self._points[edge_indices] + fractions[..., None] * self._edges[edge_indices]

    def project_points(self, points: Array) -> Array:
        """Return the arc length of the position on the curve that is nearest to each row of `points`."""
        offsets = points[:, None] - self._points
        fractions = np.clip(np.vecdot(offsets, self._edges) / self._edge_lengths**2, 0, 1)
        edge_indices = np.linalg.norm(offsets - fractions[..., None] * self._edges, axis=2).argmin(axis=1)
        nearest_fractions = fractions[np.arange(len(points)), edge_indices]
        return self.node_arc_lengths[edge_indices] + nearest_fractions * self._edge_lengths[edge_indices]

    def find_ray_crossings(self, angles: Array) -> Array:
        """Return the arc length at which a ray from the centroid at each of `angles`, in radians, last crosses."""
        doubled_areas = compute_cross_product(self._points, self._edges)
        centroid = doubled_areas @ (2 * self._points + self._edges) / (3 * doubled_areas.sum())
        directions = compute_circle_points(1, angles)[:, None]
        offsets = self._points - centroid
        determinants = compute_cross_product(directions, self._edges)
        edge_fractions = compute_cross_product(offsets, directions) / determinants
        distances = compute_cross_product(offsets, self._edges) / determinants
        distances = np.where(abs(edge_fractions - 0.5) <= 0.5 + _ROUNDING_TOLERANCE, distances, -np.inf)
        max_distances = distances.max(axis=1)
        has_no_crossing = max_distances <= 0
        if has_no_crossing.any():
            degrees = np.degrees(angles[has_no_crossing][0])
            raise SpecError(f"the mesh has no boundary at {degrees:g} degrees from its centroid.")
        return self.project_points(centroid + max_distances[:, None] * directions[:, 0])


def _build_adjacency_matrix(edges: Array, node_count: int) -> SparseArray:
    """Return the graph of `edges`, which has shape (2, edge count)."""
    return sparse.csr_array((np.ones(edges.shape[1]), edges), (node_count, node_count))


def _compute_subtriangle_centroids(subdivision: int) -> Array:
    """Return the barycentric coordinates of the centroids of the `subdivision`² equal parts of a triangle."""
    lattice = np.indices((subdivision, subdivision)).reshape(2, -1).T
    upright = lattice[lattice.sum(axis=1) < subdivision] + 1 / 3
    inverted = lattice[lattice.sum(axis=1) < subdivision - 1] + 2 / 3
    coordinates = np.vstack([upright, inverted]) / subdivision
    return np.column_stack([coordinates, 1 - coordinates.sum(axis=1)])
