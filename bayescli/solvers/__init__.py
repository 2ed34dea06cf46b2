"""Numerical solvers. They operate on a posterior and never see a task or a spec."""
