"""A random problem in two independent forms: a spec, and a density in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.random_study.quadrature import Axis


@dataclass
class RandomProblem:
    """A spec without an estimator, and its posterior as a function of points of shape (point, dimension)."""

    # Phrases that describe the random choices.
    features: list[str]
    spec: dict
    axes: list[Axis]
    compute_log_density: Callable
    # It returns each quantity by name, with the shape (point, element): an array if the point determines the quantity,
    # and otherwise its conditional distribution, as a frozen distribution of SciPy.
    compute_quantities: Callable
    # The inverse of the largest mass that a cell of the quadrature may hold.
    resolution: int


def choose(rng, options):
    """Return a random element of the sequence `options`."""
    return options[rng.integers(len(options))]


def draw_unit(rng):
    """Return 1 or, in half of the calls, a power of ten between 1e-6 and 1e6."""
    return 10.0 ** int(rng.integers(-6, 7)) if rng.random() < 0.5 else 1.0


def draw_offset(rng, unit):
    """Return 0 or, in a quarter of the calls, an origin that is up to 10,000 times `unit`."""
    return unit * choose(rng, [-300.0, 20.0, 1e4]) if rng.random() < 0.25 else 0.0
