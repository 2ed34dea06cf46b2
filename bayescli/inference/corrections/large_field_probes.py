"""Random probes of the leading terms by which the posterior of a field differs from its Laplace approximation.

Write the energy as a sum of φ(a(x)) over its terms, with the score s = φ' and the Jacobian J of a, and let C be the
Laplace covariance at the mode m. The gradient at m + d is J(m + d)ᵀ s(m + d). Where the data are precise, a draw d
leaves the curved set on which the model fits them, and the product of the changes in J and in s is huge, although the
marginals may be right. That is why importance weights and plain Stein estimates fail. So the probes split the gradient:

- Without that product, one Newton step with C moves a draw back onto the set, by an amount that stays bounded as the
  noise vanishes. This is the first iteration of randomise-then-optimise (Bardsley et al., 2014).
- To first order, the mean of the product is the gradient of half the log determinant of the Gauss-Newton Hessian. It is
  a trace, which is estimated with probes from the prior, because their variance stays bounded too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bayescli.core.arrays import Array, iter_blocks, iter_slices
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node, Program, build_vjp, make_variable
from bayescli.graph.linear import concatenate, flatten
from bayescli.inference.summaries.uncertainty import GaussianUncertainty
from bayescli.linalg.jacobian import linearise
from bayescli.posterior.objective import Objective, build_energy, linearise_terms
from bayescli.posterior.posterior import Posterior
from bayescli.posterior.residual_block import ResidualBlock

# The relative tolerance of iterative solves with the Laplace precision.
_SOLVE_TOLERANCE = 1e-3
# In Laplace stds. The difference quotient of the Jacobian moves some element this far. That averages the derivative
# over about the width of the posterior, and stays within any bound that is acceptable.
_MAX_DIFFERENCE_STEP = 2.3
# The draws of a prior are no better probes than those of the posterior if they are typically this many times as wide.
_MAX_PRIOR_WIDTH_RATIO = 30
# The number of elements in the arrays of one batch of gradients.
_BATCH_ELEMENT_COUNT = 2**21
# The evaluations of the model and its adjoint, and the solves with the Laplace precision, for each probe.
_GRADIENTS_PER_PROBE = 3
_SOLVES_PER_PROBE = 5


class Probes(NamedTuple):
    """Laplace draws and their corrections, each shaped (probe, coordinate)."""

    # The draws minus the mode.
    deviations: Array
    # The parts of the Newton step from a draw that change sign with the deviation, and that do not.
    odd_steps: Array
    even_steps: Array
    # Unbiased estimates of the shift of the mean by the log determinant.
    determinant_shifts: Array


class _ScoredArgument(NamedTuple):
    """The vector a of one term."""

    node: Node
    # Maps values of a to the gradient of φ and the diagonal of its Hessian.
    differentiate: Callable[[Array], tuple[Array, Array]]


class FieldProber:
    """Draws `Probes` for `posterior`, whose Laplace approximation at the mode `point` is `uncertainty`."""

    def __init__(self, posterior: Posterior, point: Array, uncertainty: GaussianUncertainty) -> None:
        self._point = point
        self._objective = posterior.objective
        self._gaussian = uncertainty.gaussian
        priors = _select_direct_priors(posterior, point)
        # These are exactly quadratic, and are never evaluated, because a kernel may be too large or singular to invert.
        self._prior_blocks = list(priors.values())
        terms = [term for term in posterior.terms if term not in priors]
        self._other_terms = terms
        # The Laplace precision of the other terms, or None if only that of the priors is available.
        self._other_blocks = None
        if uncertainty.system:
            pairs = zip(posterior.terms, uncertainty.system.terms, strict=True)
            self._other_blocks = [block for term, block in pairs if term not in priors]
        self._arguments = _list_scored_arguments(terms, self._objective)
        vector = concatenate([argument.node for argument in self._arguments])
        cotangent = make_variable(vector.shape)
        x = posterior.x
        self._program = Program([x, cotangent], [vector, build_vjp(vector, x, cotangent), build_energy(terms)])
        values, self._jacobian = linearise(vector, x, point)
        (self._scores,), (self._curvatures,) = self._differentiate(values[None])

    @property
    def probe_cost_ns(self) -> float:
        """The counted work of one probe."""
        gradient_ns = self._program.cost_ns + self._jacobian.cost_ns
        return _GRADIENTS_PER_PROBE * gradient_ns + _SOLVES_PER_PROBE * self._gaussian.cost_ns

    def draw_probes(self, rng: np.random.Generator, count: int) -> Probes:
        """Return `count` independent probes. The steps are NaN for a draw at which the density is zero."""
        deviations = self._gaussian.draw_deviations(rng, count, _SOLVE_TOLERANCE)
        steps = self.compute_newton_steps(np.vstack([deviations, -deviations]))
        forward, backward = np.split(steps, 2)
        shifts = self._sample_determinant_shifts(deviations, rng)
        return Probes(deviations, (forward - backward) / 2, (forward + backward) / 2, shifts)

    def build_objective_without_direct_priors(self) -> Objective:
        """Return the energy of all terms except the Gaussian priors on the coordinates themselves."""
        return Objective(self._other_terms, self._objective.x, self._objective.lower, self._objective.upper)

    def apply_prior_precision(self, deviations: Array, laplace_products: Array) -> Array:
        """Return `deviations` times the direct priors' precision, given their products with the Laplace precision."""
        if self._other_blocks is None:
            return _apply_precision(self._prior_blocks, deviations)
        return laplace_products - _apply_precision(self._other_blocks, deviations)

    def _differentiate(self, values: Array) -> tuple[Array, Array]:
        """Return the scores and the curvatures of all terms, for each row of `values` of their arguments."""
        spans = iter_slices(argument.node.size for argument in self._arguments)
        parts = [argument.differentiate(values[:, span]) for argument, span in zip(self._arguments, spans, strict=True)]
        scores, curvatures = zip(*parts, strict=True)
        return np.hstack(scores), np.hstack(curvatures)

    def _evaluate(self, points: Array, cotangents: Array) -> list[Array]:
        """Return the arguments, the products of the transposed Jacobian with `cotangents`, and the energies."""
        spans = iter_blocks(len(points), self._program.max_array_size, _BATCH_ELEMENT_COUNT)
        batches = [self._program(points[span], cotangents[span]) for span in spans]
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    def compute_newton_steps(self, deviations: Array) -> Array:
        """Return -C times the part of the gradient that the Gaussian lacks, without the product of the two changes."""
        points = np.clip(self._point + deviations, self._objective.lower, self._objective.upper)
        values, products, energies = self._evaluate(points, np.tile(self._scores, (len(points), 1)))
        scores, _ = self._differentiate(values)
        gradients = products + self._jacobian.rmatvec(scores - 2 * self._scores)
        is_defined = np.isfinite(energies + gradients.sum(axis=1))[:, None]
        steps = -self._solve_for_excess(np.where(is_defined, gradients, 0), points - self._point)
        return np.where(is_defined, steps, np.nan)

    def _solve_for_excess(self, gradients: Array, deviations: Array, tolerance: float = _SOLVE_TOLERANCE) -> Array:
        """Return C (`gradients` - H `deviations`), where H is the Laplace precision without the direct priors."""
        if self._other_blocks is None:
            prior_gradients = _apply_precision(self._prior_blocks, deviations)
            return self._gaussian.apply_covariance(gradients + prior_gradients, tolerance) - deviations
        return self._gaussian.apply_covariance(gradients - _apply_precision(self._other_blocks, deviations), tolerance)

    def _sample_determinant_shifts(self, deviations: Array, rng: np.random.Generator) -> Array:
        """Return estimates of -C times the gradient of half the log determinant.

        That gradient is the mean of the derivative of J along u, transposed and applied to φ'' J w, for any random pair
        with E[u wᵀ] = C. A prior draw u, and the part w of it that the data leave undetermined, give the rows of C
        under that prior. A Laplace draw gives the other rows.
        """
        stds = np.sqrt(np.mean(deviations**2, axis=0))
        prior_draws = np.zeros(deviations.shape)
        remainders = deviations.copy()
        for block in self._prior_blocks:
            covariance = block.covariance
            draws = block.scale * covariance.draw(rng, len(deviations))
            if np.median(abs(draws) / stds[block.indices]) > _MAX_PRIOR_WIDTH_RATIO:
                continue
            prior_draws[:, block.indices] = draws
            elements = deviations[:, block.indices]
            # The draws of an improper prior lack its null space.
            remainders[:, block.indices] -= (
                elements if covariance.is_proper else covariance.matvec(covariance.solve(elements))
            )
        gradients = np.zeros(deviations.shape)
        if prior_draws.any():
            undetermined_parts = prior_draws + self._solve_for_excess(0 * prior_draws, prior_draws, tolerance=0)
            gradients += self._differentiate_jacobian(prior_draws, undetermined_parts, stds)
        if remainders.any():
            gradients += self._differentiate_jacobian(remainders, deviations, stds)
        is_defined = np.isfinite(gradients).all(axis=1, keepdims=True)
        shifts = -self._gaussian.apply_covariance(np.where(is_defined, gradients, 0), _SOLVE_TOLERANCE)
        return np.where(is_defined, shifts, np.nan)

    def _differentiate_jacobian(self, directions: Array, partners: Array, stds: Array) -> Array:
        """Return the derivative of Jᵀ along each of `directions`, applied to φ'' J times its row of `partners`."""
        cotangents = self._curvatures * self._jacobian.matvec(partners)
        steps = _MAX_DIFFERENCE_STEP / np.max(abs(directions) / stds, axis=1, keepdims=True)
        points = np.clip(self._point + steps * directions, self._objective.lower, self._objective.upper)
        _, products, _ = self._evaluate(points, cotangents)
        return (products - self._jacobian.rmatvec(cotangents)) / steps


def _select_direct_priors(posterior: Posterior, point: Array) -> dict[Term, ResidualBlock]:
    """Return Gaussian priors on disjoint sets of the coordinates themselves, with their blocks."""
    blocks: dict[Term, ResidualBlock] = {}
    is_covered = np.zeros(point.size, bool)
    for term in posterior.priors:
        if isinstance(term, GaussianTerm) and term not in posterior.objective.nonlinear_terms:
            (block,) = linearise_terms([term], posterior.x, point)
            if block.is_on_coordinates and term.covariance.has_known_rank and not is_covered[block.indices].any():
                blocks[term] = block
                is_covered[block.indices] = True
    return blocks


def _list_scored_arguments(terms: Sequence[Term], objective: Objective) -> list[_ScoredArgument]:
    """Return the argument of each term. The coordinates are that of all energies whose structure is unknown."""
    arguments = []
    unstructured_terms = []
    for term in terms:
        if isinstance(term, GaussianTerm):
            arguments.append(_ScoredArgument(term.whitened, lambda values: (values, np.ones(values.shape))))
        elif term.potential and term.potential.has_curvature and not term.scale_nodes:
            differentiate = partial(_differentiate_potential, term.potential)
            arguments.append(_ScoredArgument(flatten(term.potential.argument), differentiate))
        else:
            unstructured_terms.append(term)
    unstructured = Objective(unstructured_terms, objective.x, objective.lower, objective.upper)

    def differentiate_unstructured(points: Array) -> tuple[Array, Array]:
        # The Jacobian of this argument is constant, so its curvature is not needed.
        zeros = np.zeros(points.shape)
        return (unstructured.evaluate_with_gradients(points)[1] if unstructured_terms else zeros), zeros

    return [*arguments, _ScoredArgument(objective.x, differentiate_unstructured)]


def _differentiate_potential(potential: Potential, values: Array) -> tuple[Array, Array]:
    scores, curvatures = zip(*(potential.compute_curvature(row, safeguarded=False) for row in values), strict=True)
    return np.array(scores), np.array(curvatures)


def _apply_precision(blocks: Sequence[ResidualBlock], rows: Array) -> Array:
    return sum((block.apply_precision(rows) for block in blocks), np.zeros(rows.shape))
