"""Finite-element solvers for elliptic partial differential equations."""
