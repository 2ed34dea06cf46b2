"""Errors, limits and utilities that every other package may import."""
