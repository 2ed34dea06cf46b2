"""Graphs for priors and noise whose hyperparameters are unknowns: their normalising constants and non-centred forms."""

from collections.abc import Sequence

import numpy as np

from bayescli.core.arrays import Array
from bayescli.covariance.base import DiagonalCovariance
from bayescli.covariance.kernels import KernelCovariance
from bayescli.covariance.linear_maps import ColouringMap
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Term
from bayescli.graph import Node, make_constant
from bayescli.graph.black_box_op import apply_function
from bayescli.graph.elementwise import log
from bayescli.graph.linear import apply_linear_map, flatten, index, reduce_sum, reshape, slice_vector
from bayescli.graph.products import matmul

# The cost of the Cholesky factor of a kernel of n elements, in nanoseconds, is overhead + entry n² + n³ / rate.
_FACTOR_OVERHEAD_NS = 5e3
_FACTOR_ENTRY_NS = 20
_FACTOR_OPERATIONS_PER_NS = 10


def expand_hyperparameters(terms: Sequence[Term]) -> list[Term]:
    """Return `terms` with each Gaussian whose scale or length depends on unknowns replaced by equivalent terms.

    These are an energy for each part of its log normalising constant, and a Gaussian with a constant covariance.
    """
    expanded_terms: list[Term] = []
    for term in terms:
        if isinstance(term, GaussianTerm):
            assert not term.normaliser
            expanded_terms += _expand_gaussian(term) if term.scale_nodes else [term]
        else:
            expanded_terms.append(term)
    return expanded_terms


def _expand_gaussian(term: GaussianTerm) -> list[Term]:
    terms: list[Term] = []
    node = term.deviation
    covariance = term.covariance
    if term.scale_hyperparameter and term.scale_hyperparameter.node:
        scale = term.scale_hyperparameter.node
        node /= scale
        log_scales = flatten(log(scale))
        elements_per_scale = 1 if scale.ndim else covariance.rank
        fisher_vector = elements_per_scale**0.5 * log_scales
        terms.append(EnergyTerm(elements_per_scale * reduce_sum(log_scales), fisher_vector=fisher_vector))
    if term.length_hyperparameter and term.length_hyperparameter.node:
        size = node.size
        inverse_factor = _build_cholesky_factor(term, term.length_hyperparameter.node, is_inverted=True)
        node = matmul(reshape(inverse_factor, (size, size)), node)
        covariance = DiagonalCovariance(np.ones(size))
        diagonal = slice_vector(inverse_factor, slice(None, None, size + 1))
        terms.append(EnergyTerm(-reduce_sum(log(diagonal))))
    return [*terms, GaussianTerm(node, np.zeros(node.size), covariance, term.scale, key=term.key)]


def count_latent_elements(term: Term) -> int:
    """Return the number of coordinates in the non-centred parameterisation of the prior `term`."""
    if isinstance(term, EnergyTerm):
        assert term.location_scale
        return term.location_scale.location.size
    if term.length_hyperparameter:
        return term.mean.size
    return term.covariance.factorised.latent_size + len(get_flat_directions(term))


def get_flat_directions(term: GaussianTerm) -> Array:
    """Return the null space of an improper prior, shaped (direction, size).

    In the non-centred parameterisation each direction has one coordinate, after those of the white noise.
    """
    return np.asarray(term.covariance.get_null_space())


def build_noncentred_prior(term: Term, latent: Node) -> tuple[Node, Term]:
    """Return the variable of the prior `term` as a graph of `latent` and hyperparameters, and the latent prior."""
    if isinstance(term, EnergyTerm):
        assert term.location_scale
        location, scale, build_standard_energy = term.location_scale
        return location + scale * latent, EnergyTerm(build_standard_energy(latent))
    flat_directions = get_flat_directions(term)
    flat_count = len(flat_directions)
    centre = term.mean_node or make_constant(term.mean)
    white_noise = latent
    if flat_count:
        centre += matmul(make_constant(flat_directions.T), slice_vector(latent, slice(-flat_count, None)))
        white_noise = slice_vector(latent, slice(-flat_count))
    scale_node = term.scale_hyperparameter.node if term.scale_hyperparameter else None
    latent_prior = GaussianTerm(white_noise, np.zeros(white_noise.size), DiagonalCovariance(np.ones(white_noise.size)))
    return centre + (scale_node or term.scale) * _colour(term, white_noise), latent_prior


def _colour(term: GaussianTerm, white_noise: Node) -> Node:
    """Return the graph of C `white_noise`, where CCᵀ is the covariance of `term` at a scale of 1."""
    if term.length_hyperparameter and term.length_hyperparameter.node:
        size = term.mean.size
        factor = _build_cholesky_factor(term, term.length_hyperparameter.node, is_inverted=False)
        return matmul(reshape(factor, (size, size)), white_noise)
    if isinstance(term.covariance, DiagonalCovariance):
        return white_noise * (term.covariance.common_std or term.covariance.std)
    return apply_linear_map(ColouringMap(term.covariance.factorised, white_noise.size), white_noise)


def _build_cholesky_factor(term: GaussianTerm, length: Node, is_inverted: bool) -> Node:
    """Return the flattened Cholesky factor of the kernel of `term`, or its inverse, as a graph of `length`."""
    kernel = term.covariance
    assert isinstance(kernel, KernelCovariance)
    size = term.mean.size

    def compute_entries(lengths: Array) -> Array:
        is_valid = lengths > 0
        factors = kernel.compute_cholesky_factors(np.where(is_valid, lengths, 1)[:, 0])
        if is_inverted:
            factors = np.linalg.inv(factors)
        return np.where(is_valid, factors.reshape(len(lengths), -1), np.nan)

    cost_ns = _FACTOR_OVERHEAD_NS + _FACTOR_ENTRY_NS * size**2 + size**3 / _FACTOR_OPERATIONS_PER_NS
    return apply_function(compute_entries, index(length, (None,)), size**2, cost_ns)
