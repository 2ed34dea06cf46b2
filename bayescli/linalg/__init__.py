"""Linear operators, bases, matrix factorisations and iterative solvers."""
