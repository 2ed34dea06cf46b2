"""Optimisers that find the modes of an objective and verify that they are modes."""
