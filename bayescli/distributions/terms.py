"""The terms of a posterior: one factor of its density for each likelihood and each prior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import KeyPath
from bayescli.covariance.base import Covariance, DiagonalCovariance
from bayescli.covariance.linear_maps import WhiteningMap
from bayescli.distributions.potentials import Potential
from bayescli.geometry.domain import Domain
from bayescli.graph import Node, find_variables, substitute
from bayescli.graph.linear import apply_linear_map, concatenate


@dataclass(eq=False)
class Hyperparameter:
    """A scale or a correlation length whose value the spec does not give."""

    # The path of the setting within the block of its distribution.
    key: KeyPath
    # A graph of the unknowns, or None for `auto`.
    node: Node | None = None
    # The remaining fields describe an `auto` scale as an unknown, and each function takes the graph of that scale.
    # The first returns what the scale adds to the `normaliser` of its term.
    build_normaliser: Callable[[Node], Node] | None = None
    build_location_scale: Callable[[Node], LocationScale] | None = None
    # Beyond this scale, a prior that is normalised between two bounds is nearly uniform.
    max_value: float = np.inf


@dataclass(eq=False)
class GaussianTerm:
    """The factor N(`node`; `mean`, `scale`² `covariance`), where `node` is a vector-valued graph of the unknowns."""

    node: Node
    mean: Array
    covariance: Covariance
    scale: float = 1.0
    # These replace `scale` and the correlation length of a kernel.
    scale_hyperparameter: Hyperparameter | None = None
    length_hyperparameter: Hyperparameter | None = None
    # The locations of the elements of `node`, if they are those of one array in row-major order.
    domain: Domain | None = None
    # The path of the distribution in the spec.
    key: KeyPath = ()
    # A mean that depends on unknowns. It is already subtracted in `node`.
    mean_node: Node | None = None
    # The log of the mass within the unknown's bounds, where that depends on other unknowns. See `Normaliser`.
    normaliser: Node | None = None

    potential: ClassVar[None] = None

    @property
    def has_unknown_settings(self) -> bool:
        """Whether the mean, the scale or the length depends on unknowns."""
        return bool(self.mean_node or self.scale_nodes)

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The scale and the length, where they are `auto` or depend on unknowns."""
        return [
            hyperparameter
            for hyperparameter in (self.scale_hyperparameter, self.length_hyperparameter)
            if hyperparameter
        ]

    @property
    def scale_nodes(self) -> tuple[Node, ...]:
        """The graphs of the scale and the length, where they depend on unknowns."""
        return tuple(hyperparameter.node for hyperparameter in self.hyperparameters if hyperparameter.node)

    @property
    def nodes(self) -> list[Node]:
        """The graphs that the Gaussian density depends on."""
        return [self.node, *self.scale_nodes]

    @property
    def deviation(self) -> Node:
        """The graph of `node` - `mean`."""
        return self.node - self.mean if self.mean.any() else self.node

    @property
    def whitened(self) -> Node:
        """The graph of the whitened deviation. The energy is half its squared norm."""
        covariance = self.covariance
        if isinstance(covariance, DiagonalCovariance):
            weights = 1 / (self.scale * (covariance.common_std or covariance.std))
            return self.deviation if np.all(weights == 1) else self.deviation * weights
        whitened = apply_linear_map(WhiteningMap(covariance), self.deviation)
        return whitened if self.scale == 1 else whitened / self.scale

    def with_scale(self, scale: float) -> Self:
        """Return the term with its scale fixed at `scale`."""
        return replace(self, scale=scale, scale_hyperparameter=None)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Draw values of `node`, shaped (`count`, size)."""
        return self.mean + self.scale * self.covariance.draw(rng, count)

    def substitute(self, replacements: Mapping[Node, Node]) -> Self:
        """Return the term with `replacements` applied to all of its graphs."""
        substituted = _substitute_jointly([*self.nodes, self.mean_node, self.normaliser], replacements)

        def substitute_hyperparameter(hyperparameter: Hyperparameter | None) -> Hyperparameter | None:
            return replace(hyperparameter, node=substituted.get(hyperparameter.node)) if hyperparameter else None

        return replace(
            self,
            node=substituted[self.node],
            scale_hyperparameter=substitute_hyperparameter(self.scale_hyperparameter),
            length_hyperparameter=substitute_hyperparameter(self.length_hyperparameter),
            mean_node=substituted.get(self.mean_node),
            normaliser=substituted.get(self.normaliser),
        )


class LocationScale(NamedTuple):
    """A prior written as `location` + `scale` z, for its non-centred parameterisation."""

    location: Node
    scale: Node
    # Maps the graph of z to the graph of its energy.
    build_standard_energy: Callable[[Node], Node]


class DirectSampler(NamedTuple):
    """The means to draw the elements of a prior independently, conditional on its parameters."""

    # The vector that the prior describes.
    node: Node
    parameters: dict[str, Node]
    # It is called as draw(rng, shape, **parameter_values).
    draw: Callable[..., Array]


@dataclass(eq=False)
class EnergyTerm:
    """The factor exp(-`node` - `normaliser`), where `node` is a scalar graph of the unknowns."""

    node: Node
    # The path of the distribution in the spec.
    key: KeyPath = ()
    # The scale parameters that depend on unknowns.
    scale_nodes: tuple[Node, ...] = ()
    # A vector whose Jacobian J makes JᵀJ the Fisher information, which substitutes for the Hessian of `node`.
    fisher_vector: Node | None = None
    # Set for a location-scale prior whose scale depends on unknowns.
    location_scale: LocationScale | None = None
    # The median of a prior, where it is known.
    median: Array | None = None
    # The structure of `node`, where it is known.
    potential: Potential | None = None
    # Set if the scale of the potential is `auto`. The argument of the potential then has a scale of 1.
    auto_scale: Hyperparameter | None = None
    # Whether this is a prior with known parameters and independent elements.
    is_separable: bool = False
    # The method `substitute` does not change the graphs of this sampler.
    direct_sampler: DirectSampler | None = None
    # The log of the integral of exp(-`node`), where that depends on other unknowns. See `Normaliser`.
    normaliser: Node | None = None
    has_unknown_settings: bool = False
    # Whether this is a prior whose family has every moment.
    has_all_moments: bool = False

    @classmethod
    def from_potential(cls, potential: Potential, auto_scale: Hyperparameter | None = None) -> Self:
        """Return the term whose energy is that of `potential`."""
        return cls(
            potential.build_energy(),
            fisher_vector=potential.build_fisher_vector(),
            potential=potential,
            auto_scale=auto_scale,
        )

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The scale, if it is `auto`."""
        return [self.auto_scale] if self.auto_scale else []

    @property
    def nodes(self) -> list[Node]:
        """The graphs that the density depends on."""
        return [self.node, self.normaliser] if self.normaliser else [self.node]

    def with_scale(self, scale: float) -> Self:
        """Return the term with `scale` as the value of its `auto` scale."""
        assert self.potential
        assert not self.normaliser
        potential = replace(self.potential, argument=self.potential.argument * (1 / scale))
        return replace(self.from_potential(potential), key=self.key)

    def substitute(self, replacements: Mapping[Node, Node]) -> Self:
        """Return the term with `replacements` applied to its energy, normaliser, Fisher vector and potential."""
        potential = self.potential
        argument = potential.argument if potential else None
        substituted = _substitute_jointly([*self.nodes, self.fisher_vector, argument], replacements)
        return replace(
            self,
            node=substituted[self.node],
            fisher_vector=substituted.get(self.fisher_vector),
            potential=replace(potential, argument=substituted[argument]) if potential else None,
            normaliser=substituted.get(self.normaliser),
        )


class Normaliser(EnergyTerm):
    """The log of another term's normalising constant, as a function of the unknowns in that term's settings.

    Solvers receive it as a separate term without a `potential`. A solver that relies on the structure of every term
    therefore cannot omit it: the solver either evaluates `node` or is not applicable.
    """


Term = GaussianTerm | EnergyTerm


def _substitute_jointly(nodes: Sequence[Node | None], replacements: Mapping[Node, Node]) -> dict[Node | None, Node]:
    """Map each of `nodes` to its substitute in one pass, so that common subgraphs are still evaluated once."""
    present_nodes = [node for node in nodes if node]
    return dict(zip(present_nodes, substitute(present_nodes, replacements), strict=True))


def split_normalisers(terms: Sequence[Term]) -> list[Term]:
    """Return `terms` with each `normaliser` moved to a `Normaliser` after its term, unless it is constant."""
    separate_terms: list[Term] = []
    for term in terms:
        separate_terms.append(replace(term, normaliser=None) if term.normaliser else term)
        if term.normaliser and find_variables(term.normaliser):
            separate_terms.append(Normaliser(term.normaliser))
    return separate_terms


def list_potentials(terms: Sequence[Term]) -> list[Potential]:
    """Return the potential of each of `terms` that has one."""
    return [term.potential for term in terms if term.potential]


def has_heavy_tails(terms: Sequence[Term]) -> bool:
    """Return whether any of `terms` has a heavy-tailed potential."""
    return any(potential.is_heavy_tailed for potential in list_potentials(terms))


def has_nonsmooth_potential(terms: Sequence[Term]) -> bool:
    """Return whether any of `terms` has a potential that is not differentiable at 0."""
    return any(not potential.is_smooth for potential in list_potentials(terms))


def has_residual(term: Term) -> bool:
    """Return whether `term` is Gaussian or has a potential, as `get_argument` and `build_residuals` require."""
    return isinstance(term, GaussianTerm) or term.potential is not None


def get_argument(term: Term) -> Node:
    """Return the whitened residual of a Gaussian term, or the argument of the potential of any other term."""
    if isinstance(term, GaussianTerm):
        return term.whitened
    assert term.potential
    return term.potential.argument


def build_residuals(terms: Sequence[Term]) -> Node:
    """Return one vector of the residuals of `terms`, whose sum of squares has a curvature even if a term has none."""
    return concatenate([term.potential.build_residual() if term.potential else get_argument(term) for term in terms])
