"""The interface of a convex penalty in primal-dual splitting, and the penalties that are not potentials."""

from dataclasses import dataclass
from typing import Protocol, override

import numpy as np

from bayescli.core.arrays import Array


class Penalty(Protocol):
    """A convex function f(v), as primal-dual splitting needs it. A `Potential` with `has_conjugate_prox` is one."""

    @property
    def initial_dual_step(self) -> float:
        """The first dual step size: the typical ratio of the dual variable y to v."""
        return 1.0

    def evaluate(self, values: Array) -> float:
        """Return f(v) at v = `values`."""

    def evaluate_conjugate(self, dual: Array) -> float:
        """Return the convex conjugate f*(y) at a vector y = `dual` that `apply_conjugate_prox` returned."""

    def apply_conjugate_prox(self, dual: Array, step: float) -> Array:
        """Return the y that minimises `step` f*(y) + |y - `dual`|² / 2. The array `dual` may be overwritten."""


@dataclass
class QuadraticPenalty(Penalty):
    """The quadratic f(v) = sum(`weights` v**2) / 2."""

    weights: Array | float

    @property
    @override
    def initial_dual_step(self) -> float:
        return float(np.mean(self.weights))

    @override
    def evaluate(self, values: Array) -> float:
        return float(values @ (self.weights * values)) / 2

    @override
    def evaluate_conjugate(self, dual: Array) -> float:
        return float(dual @ (dual / self.weights)) / 2

    @override
    def apply_conjugate_prox(self, dual: Array, step: float) -> Array:
        dual *= self.weights / (self.weights + step)
        return dual


@dataclass
class BoxIndicator(Penalty):
    """The indicator function of `lower` <= v <= `upper`. It evaluates to 0, since callers project v first."""

    lower: Array
    upper: Array

    @override
    def evaluate(self, values: Array) -> float:
        return 0

    @override
    def evaluate_conjugate(self, dual: Array) -> float:
        return float(np.where(dual > 0, self.upper, np.where(dual < 0, self.lower, 0)) @ dual)

    @override
    def apply_conjugate_prox(self, dual: Array, step: float) -> Array:
        dual -= np.minimum(np.maximum(dual, step * self.lower), step * self.upper)
        return dual
