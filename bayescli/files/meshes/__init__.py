"""The reader for planar meshes, which converts every two-dimensional cell to triangles."""
