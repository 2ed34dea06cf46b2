"""The vector of coordinates that represents the free elements of some unknowns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from bayescli.core.arrays import Array, Order, Shape, format_element_name, iter_slices
from bayescli.core.errors import SpecError
from bayescli.covariance.base import DiagonalCovariance
from bayescli.covariance.kernels import KernelCovariance
from bayescli.distributions.terms import EnergyTerm, GaussianTerm, Term
from bayescli.geometry.domain import Domain
from bayescli.geometry.grid import Grid
from bayescli.graph import Node, Program, find_variables, make_constant, make_variable, substitute
from bayescli.graph.linear import reshape, scatter, slice_vector, split, unflatten
from bayescli.posterior.normalisation import build_noncentred_prior, count_latent_elements, get_flat_directions
from bayescli.problem import Prior, Unknown

# The priors that get a non-centred parameterisation:
# - "none": no prior.
# - "shifted": no prior, but the coordinates of a kernel field with an unknown mean are its deviations from that mean.
# - "smooth": the Gaussians that are too ill-conditioned to invert, or have an unknown length.
# - "whitened": those, and also the priors with correlations or with an unknown scale.
PriorParameterisation = Literal["none", "shifted", "smooth", "whitened"]


@dataclass(eq=False)
class _CoordinateBlock:
    """A contiguous range of coordinates, and the unknowns that it represents."""

    unknowns: list[Unknown]
    shape: Shape
    lower: Array
    upper: Array
    # It is NaN where the spec gives no start.
    start: Array
    # The prior whose latent variables the coordinates are, or None if they are the free elements of one unknown.
    noncentred_term: Term | None = None


class Coordinates:
    """The vector `x` that determines `unknowns`, with its bounds `lower` and `upper` and its `start`.

    Fixed elements have no coordinate. The unknowns of a prior that `parameterisation` selects are mean + C z, and their
    coordinates are the latent variables z. Conditional on the hyperparameters both maps are affine, so they preserve
    modes and Gaussian uncertainties. `excluded_nodes` holds the graphs of any other unknowns that the priors use.
    """

    def __init__(
        self,
        unknowns: Sequence[Unknown],
        priors: Sequence[Prior],
        order: Order,
        parameterisation: PriorParameterisation = "none",
        excluded_nodes: Mapping[Node, Node] | None = None,
    ) -> None:
        self._unknowns = unknowns
        self._blocks = _build_blocks({unknown.name: unknown for unknown in unknowns}, priors, order, parameterisation)
        self.lower = _concatenate([block.lower for block in self._blocks])
        self.upper = _concatenate([block.upper for block in self._blocks])
        self.start = _concatenate([block.start for block in self._blocks])
        self.x = make_variable(self.lower.shape)
        # The priors that are reparameterised, and the priors of their latent variables, which replace them.
        self.noncentred_terms = [block.noncentred_term for block in self._blocks if block.noncentred_term]
        self.latent_terms: list[Term] = []
        # The variable of each unknown, mapped to its graph of `x`.
        self.declared: dict[Node, Node] = {}
        block_nodes = split(self.x, [block.lower.size for block in self._blocks])
        for block, block_node in zip(self._blocks, block_nodes, strict=True):
            term = block.noncentred_term
            if not term:
                self.declared[block.unknowns[0].node] = _insert_fixed_elements(block.unknowns[0], block_node)
            elif parameterisation == "shifted" and isinstance(term, GaussianTerm):
                self.declared[block.unknowns[0].node] = reshape(block_node + (term.mean_node or 0), block.shape)
                self.latent_terms.append(replace(term, node=block_node, mean_node=None))
            else:
                self._add_noncentred_block(block.unknowns, term, block_node, order)
        self.declared = _resolve_dependencies(self.declared, excluded_nodes or {})

    @cached_property
    def domains(self) -> list[Domain]:
        """The domain of each nonempty block of coordinates. Solvers use only its topology, so the cells are unit."""
        return [Grid.with_unit_cells(block.shape) for block in self._blocks if block.lower.size]

    def get_domains(self, size: int) -> list[Domain]:
        """Return the domains for an objective over `size` of the coordinates. A proper subset is one flat vector."""
        return self.domains if size == self.x.size else [Grid.with_unit_cells((size,))]

    def apply_shift(self, elements: Array) -> Array:
        """Map the free elements of the unknowns to the coordinates of the parameterisation "none" or "shifted"."""
        program = Program([self.x], [self.declared[unknown.node] for unknown in self._unknowns])
        # The program adds each mean to the elements, so this expression subtracts it.
        return 2 * elements - self._gather_free_elements(program(elements))

    def to_point(self, values: Mapping[str, Array]) -> Array:
        """Map the `values` of the unknowns to the coordinates of the parameterisation "none" or "shifted"."""
        return self.apply_shift(self._gather_free_elements([values[unknown.name] for unknown in self._unknowns]))

    def get_mask(self, names: Collection[str]) -> Array:
        """Return the mask of the coordinates that belong to the unknowns in `names`."""
        return _concatenate([np.full(block.lower.size, block.unknowns[0].name in names) for block in self._blocks]) > 0

    def list_element_names(self) -> list[str]:
        """Return the name of each free element, which is that of its coordinate unless a prior is non-centred."""
        return [
            format_element_name(unknown.name, unknown.node.shape, int(flat_index))
            for unknown in self._unknowns
            for flat_index in np.flatnonzero(unknown.free_mask)
        ]

    def _gather_free_elements(self, arrays: Sequence[Array]) -> Array:
        pairs = zip(arrays, self._unknowns, strict=True)
        return _concatenate([array.ravel()[unknown.free_mask] for array, unknown in pairs])

    def _add_noncentred_block(self, unknowns: list[Unknown], term: Term, latent: Node, order: Order) -> None:
        vector, latent_prior = build_noncentred_prior(term, latent)
        vector_order = _get_vector_order(term, unknowns, order)
        for unknown, span in zip(unknowns, iter_slices(unknown.node.size for unknown in unknowns), strict=True):
            self.declared[unknown.node] = unflatten(slice_vector(vector, span), unknown.node.shape, vector_order)
        self.latent_terms.append(latent_prior)


def is_shifted(prior: Prior) -> bool:
    """Return whether `prior` is a kernel with an unknown mean, which the parameterisation "shifted" subtracts."""
    term = prior.term
    if not isinstance(term, GaussianTerm) or not isinstance(term.covariance, KernelCovariance):
        return False
    return bool(len(prior.names) == 1 and term.domain and term.mean_node)


def _resolve_dependencies(graphs: dict[Node, Node], excluded_nodes: Mapping[Node, Node]) -> dict[Node, Node]:
    """Substitute `graphs` into each other, because the settings of a prior may be unknowns that are non-centred too."""
    resolved = dict(excluded_nodes)
    pending = dict(graphs)
    while pending:
        ready = [variable for variable, graph in pending.items() if not find_variables(graph) & pending.keys()]
        if not ready:
            raise SpecError("the settings of these priors depend on each other cyclically. Remove the cycle.", "prior")
        resolved |= zip(ready, substitute([pending.pop(variable) for variable in ready], resolved), strict=True)
    return {variable: resolved[variable] for variable in graphs}


def _get_vector_order(term: Term, unknowns: list[Unknown], spec_order: Order) -> Order:
    """Return the order in which the vector of the prior `term` flattens its `unknowns`."""
    return "C" if (isinstance(term, EnergyTerm) or term.domain) and len(unknowns) == 1 else spec_order


def _concatenate(parts: list[Array]) -> Array:
    """Concatenate any number of vectors. A single one is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0), *parts])


def _insert_fixed_elements(unknown: Unknown, free_elements: Node) -> Node:
    """Return the graph of `unknown` in its shape, from the vector of its `free_elements`."""
    if free_elements.size == unknown.node.size:
        return reshape(free_elements, unknown.node.shape)
    free_mask = unknown.free_mask
    fixed_values = np.where(free_mask, 0, unknown.lower)
    if not free_mask.any():
        return reshape(make_constant(fixed_values), unknown.node.shape)
    return reshape(scatter(free_elements, np.flatnonzero(free_mask), free_mask.size) + fixed_values, unknown.node.shape)


def _build_blocks(
    unknowns: dict[str, Unknown], priors: Sequence[Prior], order: Order, parameterisation: PriorParameterisation
) -> list[_CoordinateBlock]:
    """Return the blocks in the order of their first unknowns."""
    blocks: dict[str, _CoordinateBlock] = {}
    for prior in priors:
        if not unknowns.keys() >= set(prior.names) or not _is_reparameterised(prior, parameterisation):
            continue
        term = prior.term
        prior_unknowns = [unknowns[name] for name in prior.names]
        is_bounded = any(unknown.is_bounded for unknown in prior_unknowns)
        if parameterisation == "shifted":
            if not is_bounded:
                blocks[prior.names[0]] = replace(_build_centred_block(prior_unknowns[0]), noncentred_term=term)
        elif not is_bounded and prior.names[0] not in blocks:
            blocks |= dict.fromkeys(prior.names, _build_noncentred_block(prior_unknowns, term, order))
        elif isinstance(term, GaussianTerm) and not term.covariance.can_whiten:
            raise SpecError(
                "a numerically singular covariance cannot be combined with bounds or with another singular covariance. "
                "Add a small term to its diagonal, or use a less smooth kernel.",
                *term.key,
            )
    return list(dict.fromkeys(blocks.get(name) or _build_centred_block(unknown) for name, unknown in unknowns.items()))


def _is_reparameterised(prior: Prior, parameterisation: PriorParameterisation) -> bool:
    term = prior.term
    if parameterisation == "none":
        return False
    if parameterisation == "shifted":
        return is_shifted(prior)
    if isinstance(term, EnergyTerm):
        return parameterisation == "whitened" and term.location_scale is not None
    if parameterisation == "whitened":
        is_correlated = not isinstance(term.covariance, DiagonalCovariance)
        if (term.scale_nodes or is_correlated) and term.covariance.get_null_space() is not None:
            return True
    return bool(term.length_hyperparameter) or term.covariance.is_ill_conditioned


def _get_start(unknown: Unknown) -> Array:
    return np.broadcast_to(np.nan, unknown.node.size) if unknown.start is None else unknown.start


def _build_centred_block(unknown: Unknown) -> _CoordinateBlock:
    free_mask = unknown.free_mask
    if free_mask.all():
        return _CoordinateBlock([unknown], unknown.node.shape, unknown.lower, unknown.upper, _get_start(unknown))
    start = _get_start(unknown)[free_mask]
    return _CoordinateBlock([unknown], start.shape, unknown.lower[free_mask], unknown.upper[free_mask], start)


def _build_noncentred_block(unknowns: list[Unknown], term: Term, spec_order: Order) -> _CoordinateBlock:
    order = _get_vector_order(term, unknowns, spec_order)
    starts = np.concatenate([_get_start(unknown).reshape(unknown.node.shape).ravel(order) for unknown in unknowns])
    size = count_latent_elements(term)
    latent_start = np.zeros(size)
    if isinstance(term, GaussianTerm) and not (term.hyperparameters or term.mean_node or np.isnan(starts).all()):
        latent_start = _fit_latent_variables(term, np.nan_to_num(starts - term.mean))
    return _CoordinateBlock(unknowns, (size,), np.full(size, -np.inf), np.full(size, np.inf), latent_start, term)


def _fit_latent_variables(term: GaussianTerm, deviation: Array) -> Array:
    """Return latent variables of the prior `term` that give approximately `deviation` from its mean."""
    covariance = term.covariance.factorised
    flat_directions = get_flat_directions(term)
    flat_coefficients = np.linalg.lstsq(flat_directions.T, deviation)[0]
    penalised_part = deviation - flat_coefficients @ flat_directions
    white_noise = covariance.colour_adjoint(covariance.solve_regularised(penalised_part)) / term.scale
    # The coloured noise may have a component along the flat directions too.
    coloured_coefficients = np.linalg.lstsq(flat_directions.T, term.scale * covariance.colour(white_noise))[0]
    return np.append(white_noise, flat_coefficients - coloured_coefficients)
