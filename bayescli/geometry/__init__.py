"""Grids, meshes and ray integrals."""
