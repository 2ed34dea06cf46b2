"""Extraction of a planar triangulation from a mesh file."""

from pathlib import Path
from typing import Any

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files.meshes.formats import FileFinder, read_mesh
from bayescli.files.meshes.polygons import split_into_triangles

# The keys are meshio's cell types without their node count. Higher-order nodes are listed after the corners.
_CORNER_COUNTS = {"triangle": 3, "quad": 4, "VTK_LAGRANGE_TRIANGLE": 3, "VTK_LAGRANGE_QUADRILATERAL": 4}
# A mesh is planar if its extent in z is at most this fraction of its extent in x, which allows for rounding errors.
_PLANARITY_TOLERANCE = 1e-9
# These formats have neither a cell count nor an end marker, so only the geometry reveals a truncated file.
_UNTERMINATED_SUFFIXES = (".obj", ".inp")
# A complete mesh may have this many nodes that are in no cell, such as arc centres and reference points.
_MAX_UNUSED_NODE_COUNT = 4


def read_triangulation(path: Path, find_file: FileFinder) -> tuple[Array, Array]:
    """Return the node coordinates, of shape (nodes, 2), and the triangles' node indices, of shape (triangles, 3)."""
    mesh = read_mesh(path, find_file)
    points = np.asarray(mesh.points, float)
    cell_blocks = [block for block in mesh.cells if block.dim == 2 and len(block)]
    if not cell_blocks or not _is_planar(points):
        raise SpecError(f"{path.name} is not a mesh of triangles, quadrilaterals or polygons in the x-y plane.")
    triangle_blocks = []
    for block in cell_blocks:
        corner_count = _CORNER_COUNTS.get(block.type.rstrip("0123456789"))
        polygons = block.data[:, :corner_count].astype(int)
        if polygons.shape[1] < 3 or polygons.min() < 0 or polygons.max() >= len(points):
            raise SpecError(f"a cell of {path.name} refers to a missing node. Export the mesh again.")
        triangle_blocks.append(split_into_triangles(points[:, :2], polygons))
    # Gmsh repeats a cell for each physical group that contains it.
    triangles = np.unique(np.sort(np.vstack(triangle_blocks)), axis=0)
    if path.suffix.lower() in _UNTERMINATED_SUFFIXES and _may_be_truncated(mesh, triangles):
        raise SpecError(
            f"{path.name} has nodes that are in no cell, or a hole of one triangle, so it may be truncated. "
            "Copy it again or, if it is complete, export it as .msh or .vtu."
        )
    return points[:, :2], triangles


def _is_planar(points: Array) -> bool:
    if points.ndim != 2 or points.shape[1] < 2 or not points.size or not np.isfinite(points).all():
        return False
    extents = np.ptp(points, axis=0)
    return bool(extents[2:].sum() <= _PLANARITY_TOLERANCE * extents[0])


def _may_be_truncated(mesh: Any, triangles: Array) -> bool:
    node_count = len(mesh.points)
    used_nodes = np.unique(np.concatenate([np.ravel(block.data) for block in mesh.cells]))
    return node_count - len(used_nodes) > _MAX_UNUSED_NODE_COUNT or _has_triangular_hole(triangles, node_count)


def _has_triangular_hole(triangles: Array, node_count: int) -> bool:
    """Return whether three boundary edges enclose a missing triangle. Each row of `triangles` must be sorted."""
    from scipy import sparse

    edges, triangle_counts = np.unique(triangles[:, [0, 1, 1, 2, 0, 2]].reshape(-1, 2), axis=0, return_counts=True)
    boundary_edges = edges[triangle_counts == 1]
    adjacency = sparse.csr_array((np.ones(len(boundary_edges)), tuple(boundary_edges.T)), (node_count, node_count))
    # If there are only three boundary edges, they are the outline of a triangular domain.
    return len(boundary_edges) > 3 and bool((adjacency @ adjacency).multiply(adjacency).sum())
