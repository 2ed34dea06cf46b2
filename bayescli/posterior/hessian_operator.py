"""The Hessian of an objective at one point as a matrix-free operator, and Gaussian approximations of single terms."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Normaliser, Term
from bayescli.graph import Node, Program, build_gradient
from bayescli.graph.linear import take
from bayescli.linalg.jacobian import linearise
from bayescli.linalg.operators import LinearOperator
from bayescli.posterior.objective import Objective, build_energy, linearise_terms

# This many probes estimate each element of the diagonal to about 20%.
_DIAGONAL_SAMPLE_COUNT = 48
# A Hessian is diagonal if its product with a random vector matches that of its row sums to this relative error.
_DIAGONALITY_TOLERANCE = 1e-9
# A safeguarded curvature is at least the squared gradient divided by this number, which limits the Newton step to
# 10 standard deviations.
_MAX_SQUARED_STEP = 100
# The fixed cost of a Gauss-Newton product, in nanoseconds.
_MATVEC_OVERHEAD_NS = 1e5


def approximate_by_gaussian(
    term: EnergyTerm, x: Node, point: Array, safeguarded: bool = False, bounds: tuple[Array, Array] | None = None
) -> GaussianTerm | None:
    """Return the Gaussian with the gradient and curvature of `term` at `point`.

    Return None unless the term is separable and convex there. With `safeguarded`, a nonconvex term gets a positive
    curvature, and a `Normaliser` need not be separable. With the `bounds` of `x`, an energy without a potential gets a
    Gaussian whose mean is within them, since the energy does not fall any further outside.
    """
    if not term.potential or term.scale_nodes:
        return _approximate_graph(term, x, point, safeguarded, bounds)
    if not term.potential.has_curvature:
        return None
    argument = term.potential.argument
    (values,) = Program([x], [argument])(point)
    gradient, curvature = term.potential.compute_curvature(values, safeguarded)
    if not np.all(curvature > 0):
        return None
    return GaussianTerm(argument, values - gradient / curvature, DiagonalCovariance(curvature**-0.5), key=term.key)


def _approximate_graph(
    term: EnergyTerm, x: Node, point: Array, safeguarded: bool, bounds: tuple[Array, Array] | None
) -> GaussianTerm | None:
    """Approximate an energy of unknown structure by automatic differentiation with respect to `x`."""
    gradient, hessian = linearise(build_gradient(term.node, x), x, point)
    probe = np.random.default_rng(0).uniform(1, 2, x.size)
    curvature, probe_product = hessian.matvec(np.array([np.ones(x.size), probe]))
    indices = np.flatnonzero((curvature != 0) | (gradient != 0))
    may_be_coupled = safeguarded and isinstance(term, Normaliser)
    if not (may_be_coupled or np.allclose(probe_product, curvature * probe, rtol=_DIAGONALITY_TOLERANCE, atol=0)):
        return None
    if safeguarded:
        curvature = np.maximum(abs(curvature), gradient**2 / _MAX_SQUARED_STEP)
    if bounds:
        # Near a bound the density decays as an exponential does, whose variance is the inverse of its squared gradient.
        distances = np.where(gradient > 0, point - bounds[0], bounds[1] - point)
        curvature = np.maximum(curvature, np.fmin(abs(gradient) / distances, gradient**2))
    if not (indices.size and np.all(curvature[indices] > 0)):
        return None
    mean = point[indices] - gradient[indices] / curvature[indices]
    if bounds:
        mean = np.clip(mean, bounds[0][indices], bounds[1][indices])
    return GaussianTerm(take(x, indices), mean, DiagonalCovariance(curvature[indices] ** -0.5), key=term.key)


class HessianOperator:
    """The curvature of `objective` at `point`.

    Its Gauss-Newton approximation is the sum of the precisions of `blocks`, plus the exact Hessian of the terms that
    have no least-squares form.
    """

    def __init__(self, objective: Objective, point: Array) -> None:
        self._objective = objective
        self._point = point
        terms = [self._to_least_squares(term) for term in objective.terms]
        self.blocks = linearise_terms(terms, objective.x, point)
        self._remainder = self._build_hessian([term for term in terms if isinstance(term, EnergyTerm)])

    @property
    def is_least_squares(self) -> bool:
        """Whether `blocks` hold the entire Gauss-Newton curvature."""
        return self._remainder is None

    @property
    def exact_cost_ratio(self) -> float:
        """The cost of a product with the exact Hessian, divided by that of a Gauss-Newton product."""
        if not self._exact_hessian:
            return 0
        block_cost_ns = sum(block.matrix.cost_ns + block.covariance.cost_ns for block in self.blocks)
        return self._exact_hessian.cost_ns / (block_cost_ns + _MATVEC_OVERHEAD_NS)

    def matvec(self, directions: Array, exact: bool = False) -> Array:
        """Multiply `directions` by the exact Hessian, or by default by its Gauss-Newton approximation.

        That approximation omits the second derivatives of the residuals, and uses the Fisher information of scales.
        """
        if exact and self._exact_hessian:
            return self._exact_hessian.matvec(directions)
        remainder_product = self._remainder.matvec(directions) if self._remainder else np.zeros(directions.shape)
        return sum((block.apply_precision(directions) for block in self.blocks), remainder_product)

    def estimate_diagonal(self, rng: np.random.Generator) -> Array:
        """Return a Monte Carlo estimate of the curvature of each element, which is 0 only where the curvature is 0."""
        sum_of_squares = sum(self.draw_probe(rng) ** 2 for _ in range(_DIAGONAL_SAMPLE_COUNT))
        return np.asarray(sum_of_squares) / _DIAGONAL_SAMPLE_COUNT

    def draw_probe(self, rng: np.random.Generator) -> Array:
        """Draw a vector whose covariance is the curvature, or about its diagonal for terms outside `blocks`."""
        size = self._point.size
        probe = np.zeros(size)
        for block in self.blocks:
            probe += block.apply_precision_factor(rng.choice([-1.0, 1.0], block.covariance.whitened_size))
        if self._remainder:
            magnitudes = np.sqrt(abs(self._remainder.matvec(rng.choice([-1.0, 1.0], size))))
            probe += magnitudes * rng.choice([-1, 1], size)
        return probe

    def _to_least_squares(self, term: Term) -> Term:
        """Return a Gaussian term with about the curvature of `term`, or `term` itself if there is none."""
        if isinstance(term, GaussianTerm):
            return term
        if term.fisher_vector:
            size = term.fisher_vector.size
            return GaussianTerm(term.fisher_vector, np.zeros(size), DiagonalCovariance(np.ones(size)))
        return approximate_by_gaussian(term, self._objective.x, self._point) or term

    def _build_hessian(self, terms: Sequence[Term]) -> LinearOperator | None:
        if not terms:
            return None
        x = self._objective.x
        _, hessian = linearise(build_gradient(build_energy(terms), x), x, self._point)
        return hessian

    @cached_property
    def _exact_hessian(self) -> LinearOperator | None:
        return self._build_hessian(self._objective.terms)
