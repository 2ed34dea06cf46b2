"""Methods that solve the problems of `each` as one batch.

`linear` reuses one factorisation, and `nonlinear` runs one vectorised descent. A problem whose batched solution is not
reliable is left to be solved individually.
"""
