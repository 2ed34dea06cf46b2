"""Constructors for the blocks of a spec."""

# MAP without the correction of its intervals, for tests of the mode or of the Laplace approximation itself.
UNCORRECTED_MAP = {"type": "MAP", "interval": "gaussian"}
# MAP without any uncertainty, for tests of the mode alone.
POINT_MAP = {"type": "MAP", "spread": False}


def make_gaussian(**settings):
    """Return the block of a Gaussian distribution with `settings`."""
    return {"type": "gaussian"} | settings


def make_energy(formula):
    """Return the block of a distribution whose negative log-density is `formula`."""
    return {"type": "energy", "energy": formula}


def make_formula_model(formula):
    """Return the block of a forward model that evaluates `formula`."""
    return {"type": "formula", "formula": formula}


def make_matrix_model(matrix):
    """Return the block of a forward model that multiplies the unknown by `matrix`."""
    return {"type": "matrix", "matrix": matrix}


def make_covariance(rng, size, scale=1.0):
    """Return a random (size, size) covariance matrix with unequal variances and substantial correlations."""
    factor = rng.normal(size=(size, 2 * size)) * rng.uniform(0.5, 2, (size, 1))
    return scale**2 * factor @ factor.T / (2 * size)
