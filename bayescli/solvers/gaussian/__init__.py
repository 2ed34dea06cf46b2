"""Solvers of linear-Gaussian systems. `selection` registers them and chooses the cheapest."""
