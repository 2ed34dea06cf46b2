"""A posterior with Gaussian priors of unknown scale or length, split into its hyperparameters and a latent vector.

Conditional on the hyperparameters θ, the values w of the other unknowns are affine in their non-centred coordinates y.
A fixed quadratic approximation of the likelihood in w, which is equivalent to Gaussian pseudo-data, then gives a
Gaussian approximation y = m(θ) + L(θ) u for every θ. The residual u is nearly independent of θ whether the data are
weak or strong, and the change of variables is exact however poor the approximation is. See Christensen, Roberts and
Sköld (2006), and Murray and Adams (2010).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm, Term, split_normalisers
from bayescli.graph import Node, Program, build_jvp, compute_max_degree, find_variables, make_variable, substitute
from bayescli.graph.elementwise import log
from bayescli.graph.linear import concatenate, flatten, reduce_sum
from bayescli.posterior.coordinates import Coordinates
from bayescli.posterior.normalisation import expand_hyperparameters
from bayescli.posterior.objective import Objective
from bayescli.posterior.posterior import Posterior
from bayescli.posterior.unbounded import UnconstrainingTransform
from bayescli.problem import Problem

# The hyperparameters move without gradients, which suits up to this many.
MAX_HYPERPARAMETER_COUNT = 8
# The Hessian of the likelihood is averaged over at most this many draws.
_HESSIAN_DRAW_COUNT = 24
# A direction is omitted if its eigenvalue, in a Hessian with a unit diagonal, is smaller.
_MIN_EIGENVALUE = 1e-13
# This fraction of the diagonal, for each latent element, keeps a precision matrix positive definite under rounding.
_RIDGE_PER_ELEMENT = 1e-14
# A nonsmooth potential is approximated by a Gaussian of this std: that of a Laplace distribution with a scale of 1.
_NONSMOOTH_STD = 2**0.5
# Triangular matrices of more rows are inverted in blocks, which takes a fraction of the time of an LU factorisation.
_MAX_DIRECT_INVERSE_SIZE = 16
# The cost of conditioning on one θ with n latent elements, in nanoseconds, is entry n² + n³ / rate.
_CONDITIONING_ENTRY_NS = 40
_CONDITIONING_OPERATIONS_PER_NS = 3


@dataclass(frozen=True)
class PseudoData:
    """A quadratic approximation in w of each group of terms, at a noise scale of 1 for a group that has one."""

    # The point of expansion, which holds θ and w in the layout of `LatentGaussianModel.outer`.
    centre: Array
    # A typical y whose white noise is 0.
    origin: Array
    # Shaped (group, element of w).
    gradients: Array
    # The derivatives of the gradients with respect to θ, shaped (group, element of w, hyperparameter).
    cross_derivatives: Array
    # For each group, a matrix S for which SᵀS is the Hessian.
    hessian_factors: Sequence[Array]


@dataclass
class Conditionals:
    """For each chain, the maps y = `mean` + `factor` u and w = `offset` + `jacobian` (y - origin) at its θ."""

    hyperparameters: Array
    mean: Array
    factor: Array
    # The log of the determinant of the inverse of `factor`. It is infinite where θ is invalid.
    log_determinant: Array
    offset: Array
    jacobian: Array

    def copy_rows(self, rows: Array, source: Conditionals) -> None:
        """Overwrite `rows` with the same rows of `source`."""
        for name, array in vars(self).items():
            array[rows] = getattr(source, name)[rows]


def has_unknown_length(problem: Problem) -> bool:
    """Return whether the correlation length of a prior is unknown, so that each evaluation factorises its kernel."""
    return any(isinstance(prior.term, GaussianTerm) and prior.term.length_hyperparameter for prior in problem.priors)


def find_hyperparameters(posterior: Posterior) -> set[Node] | None:
    """Return the unknowns that form θ for a whitened joint `posterior`, or None if it has no such structure.

    They are the scales and lengths, and any unknown that is bounded or that a prior's mean depends on nonlinearly.
    """
    problem = posterior.problem
    latent_priors = [prior for prior in problem.priors if prior.term in posterior.coordinates.noncentred_terms]
    terms = [prior.term for prior in latent_priors if isinstance(prior.term, GaussianTerm)]
    if len(terms) < len(latent_priors) or problem.has_black_box_model:
        return None
    nodes = find_variables(*(node for term in terms for node in term.scale_nodes))
    if not nodes:
        return None
    hyperparameter_names = problem.hyperparameter_names
    latent_names = {name for prior in latent_priors for name in prior.names}
    for name, unknown in problem.unknowns.items():
        if unknown.is_bounded or (name in hyperparameter_names and name not in latent_names):
            nodes.add(unknown.node)
    for mean_node in (term.mean_node for term in terms if term.mean_node):
        variables = find_variables(mean_node) - nodes
        if compute_max_degree([mean_node], variables) > 1:
            nodes |= variables
    unknowns = [unknown for unknown in problem.unknowns.values() if unknown.node in nodes]
    count = sum(np.count_nonzero(unknown.free_mask) for unknown in unknowns)
    is_nested = any(unknown.name in latent_names for unknown in unknowns)
    return nodes if 0 < count <= MAX_HYPERPARAMETER_COUNT and not is_nested else None


class LatentGaussianModel:
    """The whitened joint `posterior` in the coordinates θ and u.

    The points of the chains hold θ at `hyperparameter_mask` and y elsewhere. Their elements in `transformed_mask` are
    logs or logits. `outer` is the energy of θ and w, without the priors of the white noise in y.
    """

    def __init__(self, posterior: Posterior, nodes: set[Node], transformed_mask: Array) -> None:
        problem = posterior.problem
        names = [name for name, unknown in problem.unknowns.items() if unknown.node in nodes]
        latent_unknowns = [unknown for unknown in problem.unknowns.values() if unknown.node not in nodes]
        hyperparameters = Coordinates([problem.unknowns[name] for name in names], [], problem.order)
        latent = Coordinates(latent_unknowns, problem.priors, problem.order, "whitened", hyperparameters.declared)
        self.hyperparameter_mask = posterior.coordinates.get_mask(names)
        self.latent_size = latent.x.size
        white_prior = Objective(latent.latent_terms, latent.x, latent.lower, latent.upper)
        # It is 1 for the white noise, and 0 for the other elements of y.
        self._prior_precisions = white_prior.evaluate_with_gradients(np.ones((1, self.latent_size)))[1][0]

        other_priors = [prior for prior in problem.priors if prior.term not in latent.noncentred_terms]
        declared = Posterior(replace(problem, priors=other_priors), with_prior=True, is_joint=True)
        self._outer_mask = declared.coordinates.get_mask(names)
        outer_transformed_mask = np.zeros(declared.size, bool)
        outer_transformed_mask[self._outer_mask] = transformed_mask[self.hyperparameter_mask]
        self._transform = UnconstrainingTransform(declared.objective, outer_transformed_mask)
        self.outer = self._transform.objective
        self._is_scale = hyperparameters.get_mask(problem.hyperparameter_names)
        self._groups, noise_scales = self._group_terms(declared, nodes)

        values = concatenate([flatten(latent.declared[unknown.node]) for unknown in latent_unknowns])
        direction = make_variable(latent.x.shape)
        log_scales = [reduce_sum(log(node)) / node.size for node in substitute(noise_scales, hyperparameters.declared)]
        inputs = [hyperparameters.x, latent.x]
        self._value_program = Program(inputs, [values, *log_scales])
        self._map_program = Program([*inputs, direction], [build_jvp(values, latent.x, direction), values, *log_scales])

    @property
    def conditioning_cost_ns(self) -> float:
        """The cost of `condition` for one θ."""
        size = self.latent_size
        factorisation_ns = _CONDITIONING_ENTRY_NS * size**2 + size**3 / _CONDITIONING_OPERATIONS_PER_NS
        return self._value_program.cost_ns + factorisation_ns

    def fit_pseudo_data(self, points: Array) -> PseudoData:
        """Average the gradient and the Hessian of each group over `points` of the chains, shaped (point, element)."""
        hyperparameters = points[:, self.hyperparameter_mask]
        latent = points[:, ~self.hyperparameter_mask]
        values, *log_scales = self._value_program(self._to_bounded(hyperparameters), latent)
        outer_points = self._join(hyperparameters, values)
        is_value = ~self._outer_mask
        subset = slice(None, None, -(-len(points) // _HESSIAN_DRAW_COUNT))
        gradients = []
        hessians = []
        for (exact, smooth), weights in zip(self._groups, _compute_weights(log_scales, len(points)), strict=True):
            group_gradients = exact.evaluate_with_gradients(outer_points)[1] / weights[:, None]
            gradients.append(_average_finite(group_gradients)[is_value])
            group_hessians = smooth.compute_hessians(outer_points[subset], exact=False) / weights[subset, None, None]
            hessians.append(_average_finite(group_hessians)[is_value])
        return PseudoData(
            centre=outer_points.mean(axis=0),
            origin=(1 - self._prior_precisions) * latent.mean(axis=0),
            gradients=np.array(gradients),
            # The weights of the groups already describe the dependence on a scale.
            cross_derivatives=np.array(hessians)[..., self._outer_mask] * ~self._is_scale,
            hessian_factors=[_factorise_positive_part(hessian[:, is_value]) for hessian in hessians],
        )

    def condition(self, hyperparameters: Array, data: PseudoData) -> Conditionals:
        """Return the Gaussian approximation of y for each row of `hyperparameters`."""
        count = len(hyperparameters)
        identity = np.eye(self.latent_size)
        arguments = self._to_bounded(hyperparameters)[:, None], data.origin, identity
        transposed_jacobians, *outputs = self._map_program(*arguments)
        offsets, *log_scales = (output[:, 0] for output in outputs)
        displacements = offsets - data.centre[~self._outer_mask]
        shifts = hyperparameters - data.centre[self._outer_mask]
        precisions = np.tile(identity * self._prior_precisions, (count, 1, 1))
        gradients = np.zeros(offsets.shape)
        for index, weights in enumerate(_compute_weights(log_scales, count)):
            factor = data.hessian_factors[index]
            rows = transposed_jacobians @ factor.T
            precisions += weights[:, None, None] * (rows @ rows.mT)
            change = displacements @ factor.T @ factor + shifts @ data.cross_derivatives[index].T
            gradients += weights[:, None] * (data.gradients[index] + change)
        diagonals = np.einsum("cii->ci", precisions)
        is_valid = (np.isfinite(diagonals) & (diagonals > 0)).all(axis=1)
        precisions[~is_valid] = identity
        diagonals *= 1 + _RIDGE_PER_ELEMENT * self.latent_size
        triangles = np.linalg.cholesky(precisions)
        inverses = _invert_lower_triangles(triangles)
        steps = np.vecmat(np.matvec(inverses, np.matvec(transposed_jacobians, gradients)), inverses)
        log_determinants = np.where(is_valid, np.log(triangles.diagonal(0, 1, 2)).sum(axis=1), np.inf)
        jacobians = transposed_jacobians.copy().mT
        return Conditionals(
            hyperparameters.copy(), data.origin - steps, inverses.mT, log_determinants, offsets.copy(), jacobians
        )

    def to_residuals(self, conditionals: Conditionals, points: Array) -> Array:
        """Return u for `points` of the chains, which must have the hyperparameters of `conditionals`."""
        deviations = points[:, ~self.hyperparameter_mask] - conditionals.mean
        return np.linalg.solve(conditionals.factor, deviations[..., None])[..., 0]

    def to_points(self, conditionals: Conditionals, residuals: Array) -> Array:
        """Return the points of the chains whose u is `residuals`."""
        points = np.empty((len(residuals), self.hyperparameter_mask.size))
        points[:, self.hyperparameter_mask] = conditionals.hyperparameters
        points[:, ~self.hyperparameter_mask] = conditionals.mean + np.matvec(conditionals.factor, residuals)
        return points

    def evaluate(self, conditionals: Conditionals, data: PseudoData, residuals: Array) -> tuple[Array, Array]:
        """Return the energy of θ and u = `residuals` up to a constant, and its gradient with respect to u."""
        latent = conditionals.mean + np.matvec(conditionals.factor, residuals)
        values = conditionals.offset + np.matvec(conditionals.jacobian, latent - data.origin)
        outer_points = self._join(conditionals.hyperparameters, values)
        energies, gradients = self.outer.evaluate_with_gradients(outer_points)
        white_noise = self._prior_precisions * latent
        energies = energies + np.vecdot(white_noise, white_noise) / 2 + conditionals.log_determinant
        is_valid = np.isfinite(energies)
        if self.outer.is_bounded:
            is_valid &= self.outer.contains(outer_points)
        latent_gradients = np.vecmat(gradients[:, ~self._outer_mask], conditionals.jacobian) + white_noise
        return np.where(is_valid, energies, np.inf), np.vecmat(latent_gradients, conditionals.factor)

    def _group_terms(
        self, declared: Posterior, nodes: set[Node]
    ) -> tuple[list[tuple[Objective, Objective]], list[Node]]:
        """Return each group's energy with a smooth substitute, and the noise scale of each group after the first."""
        groups = [list(declared.priors)]
        noise_scales = []
        for observation in declared.problem.observations:
            term = observation.term
            terms = expand_hyperparameters(split_normalisers([term.substitute(declared.coordinates.declared)]))
            has_scale = bool(term.scale_hyperparameter if isinstance(term, GaussianTerm) else term.scale_nodes)
            if has_scale and find_variables(term.scale_nodes[0]) <= nodes:
                groups.append(terms)
                noise_scales.append(term.scale_nodes[0])
            else:
                groups[0] += terms

        def build_objective(terms: list[Term]) -> Objective:
            return self._transform.transform_objective(Objective(terms, declared.x, declared.lower, declared.upper))

        pairs = [(build_objective(terms), build_objective(list(map(_smooth_term, terms)))) for terms in groups]
        return pairs, noise_scales

    def _join(self, hyperparameters: Array, values: Array | float) -> Array:
        points = np.empty((len(hyperparameters), self._outer_mask.size))
        points[:, self._outer_mask] = hyperparameters
        points[:, ~self._outer_mask] = values
        return points

    def _to_bounded(self, hyperparameters: Array) -> Array:
        return self._transform.to_declared(self._join(hyperparameters, 0.0))[:, self._outer_mask]


def _compute_weights(log_scales: Sequence[Array], count: int) -> list[Array]:
    """Return the factor on the energy of each group for `count` points: 1 for the first, and then 1 / scale²."""
    return [np.ones(count), *(np.exp(-2 * log_scale) for log_scale in log_scales)]


def _smooth_term(term: Term) -> Term:
    if term.potential is None or term.potential.is_smooth:
        return term
    argument = term.potential.argument
    return GaussianTerm(argument, np.zeros(argument.size), DiagonalCovariance(np.full(argument.size, _NONSMOOTH_STD)))


def _average_finite(arrays: Array) -> Array:
    """Return the mean over the first axis, with 0 for each value that is not finite."""
    return np.where(np.isfinite(arrays), arrays, 0).mean(axis=0)


def _factorise_positive_part(hessian: Array) -> Array:
    """Return S, shaped (rank, size), such that SᵀS is the symmetric `hessian` without its negative eigenvalues."""
    scales = np.sqrt(abs(hessian.diagonal()))
    divisors = np.where(scales > 0, scales, np.inf)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / divisors / divisors[:, None])
    is_positive = eigenvalues > _MIN_EIGENVALUE
    return np.sqrt(eigenvalues[is_positive, None]) * eigenvectors.T[is_positive] * scales


def _invert_lower_triangles(triangles: Array) -> Array:
    """Return the inverse of each lower triangular matrix of `triangles`, which is shaped (matrix, size, size)."""
    size = triangles.shape[-1]
    if size <= _MAX_DIRECT_INVERSE_SIZE:
        # The LU factorisation of an upper triangle swaps no rows, so this is back substitution.
        return np.linalg.inv(triangles.mT).mT
    half = size // 2
    inverses = np.zeros(triangles.shape)
    inverses[:, :half, :half] = _invert_lower_triangles(triangles[:, :half, :half])
    inverses[:, half:, half:] = _invert_lower_triangles(triangles[:, half:, half:])
    inverses[:, half:, :half] = -inverses[:, half:, half:] @ triangles[:, half:, :half] @ inverses[:, :half, :half]
    return inverses
