"""Estimates of linear-Gaussian problems."""
