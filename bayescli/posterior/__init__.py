"""The posterior density in the coordinates that solvers use, with its derivatives and approximations."""
