"""Triangulation of polygonal cells: a fan for convex polygons, and ear clipping for the others."""

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.geometry.triangles import compute_cross_product

# Two edges are collinear if the sine of their angle is below this, which allows for single-precision coordinates.
_COLLINEARITY_TOLERANCE = 1e-6


def split_into_triangles(points: Array, polygons: Array) -> Array:
    """Return the node indices, of shape (triangles, 3), of triangles that cover `polygons` exactly.

    `points` has the shape (nodes, 2). Each row of `polygons` lists the corners of one cell in either direction.
    """
    corner_count = polygons.shape[1]
    if corner_count == 3:
        return polygons
    sines = _compute_corner_sines(points[polygons])
    is_convex = (sines > _COLLINEARITY_TOLERANCE).all(axis=1) | (sines < -_COLLINEARITY_TOLERANCE).all(axis=1)
    fan = [[0, corner, corner + 1] for corner in range(1, corner_count - 1)]
    ears = [triangle for polygon in polygons[~is_convex] for triangle in _clip_ears(points, polygon)]
    return np.vstack([polygons[is_convex][:, fan].reshape(-1, 3), *ears])


def _compute_sines(first: Array, second: Array) -> Array:
    """Return the sine of the angle from each vector in `first` to that in `second`, or 0 if either is zero."""
    length_products = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return compute_cross_product(first, second) / np.where(length_products > 0, length_products, 1)


def _compute_corner_sines(corners: Array) -> Array:
    """Return the sine of the anticlockwise turn at each of `corners`, of shape (..., corners, 2)."""
    edges = corners - np.roll(corners, 1, axis=-2)
    return _compute_sines(edges, np.roll(edges, -1, axis=-2))


def _clip_ears(points: Array, polygon: Array) -> list[Array]:
    """Triangulate a polygon that has reflex, collinear or repeated corners, by ear clipping."""
    nodes = polygon[polygon != np.roll(polygon, 1)]
    offsets = points[nodes] - points[polygon[0]]
    is_clockwise = compute_cross_product(offsets, np.roll(offsets, -1, axis=0)).sum() < 0
    if is_clockwise:
        nodes = nodes[::-1]
    triangles = []
    while len(nodes) > 2:
        corner = _find_ear(points[nodes])
        if corner is None:
            raise SpecError(
                f"the cell at {points[polygon[0]].tolist()} intersects itself or has zero area. Correct the mesh."
            )
        triangles.append(nodes.take([corner - 1, corner, corner + 1], mode="wrap"))
        nodes = np.delete(nodes, corner)
    return triangles


def _find_ear(corners: Array) -> int | None:
    """Return a convex corner of an anticlockwise polygon whose closed triangle contains no other corner."""
    for corner in np.flatnonzero(_compute_corner_sines(corners) > _COLLINEARITY_TOLERANCE):
        triangle, other_corners = np.split(np.roll(corners, 1 - corner, axis=0), [3])
        sines = _compute_sines(np.roll(triangle, -1, axis=0) - triangle, other_corners[:, None] - triangle)
        is_inside = (sines > -_COLLINEARITY_TOLERANCE).all(axis=1)
        if not is_inside.any():
            return int(corner)
    return None
