"""The Laplace distribution, and the potential that it shares with total variation."""

from dataclasses import dataclass
from typing import override

import numpy as np

from bayescli.core.arrays import Array, Order, Shape
from bayescli.distributions.noise_sampler import NoiseModel, NoiseSampler
from bayescli.distributions.potentials import Potential, ResidualPotential
from bayescli.distributions.scalar import ElementwiseDistribution, build_location_scale_noise_model, standardise
from bayescli.distributions.terms import Term
from bayescli.distributions.truncation import compute_laplace_log_mass
from bayescli.graph import Node
from bayescli.graph.elementwise import log, real_abs, sqrt
from bayescli.graph.linear import reduce_sum, reshape
from bayescli.settings import ArraySetting


class Laplace(ElementwiseDistribution):
    """The density `exp(-abs(x - mean) / scale)`, for each element x."""

    support_bounds = -np.inf, np.inf
    has_all_moments = True
    mean: ArraySetting = 0
    """The mean, which is also the median and the mode."""
    scale: ArraySetting
    """The mean absolute deviation from `mean`, or [`auto`](hyperparameters.md#the-rules-for-auto)."""

    @override
    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        return parameters["location"] + parameters["scale"] * rng.laplace(size=size)

    @override
    def build_energies(self, x: Node, **parameters: Node) -> Node:
        return real_abs(standardise(x, parameters))

    @override
    def build_potential(self, x: Node, **parameters: Node) -> Potential:
        return NormPotential(standardise(x, parameters))

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        return log(parameters["scale"])

    @override
    def build_log_mass(self, lower: Array, upper: Array, **parameters: Node) -> Node:
        return compute_laplace_log_mass(lower, upper, parameters["location"], parameters["scale"])

    @override
    def build_noise_model(self, term: Term, residual: Node, order: Order) -> NoiseModel:
        return build_location_scale_noise_model(LaplaceSampler(), term, residual)


@dataclass(eq=False)
class NormPotential(ResidualPotential):
    """The sum of the Euclidean norms of the columns of the argument, reshaped to `group_size` rows."""

    group_size: int = 1

    is_convex = True
    is_smooth = False
    is_homogeneous = True
    has_conjugate_prox = True
    is_gaussian_mixture = True

    @override
    def build_energy(self) -> Node:
        if self.group_size == 1:
            return reduce_sum(real_abs(self.argument))
        groups = reshape(self.argument, (self.group_size, self.argument.size // self.group_size))
        return reduce_sum(sqrt(reduce_sum(groups**2, [0])))

    @property
    @override
    def is_l1_norm(self) -> bool:
        return self.group_size == 1

    def _compute_group_norms(self, values: Array) -> Array:
        if self.group_size == 1:
            return abs(values)
        groups = values.reshape(self.group_size, -1)
        return np.sqrt(np.einsum("ki,ki->i", groups, groups))

    @override
    def evaluate(self, values: Array) -> float:
        return float(self._compute_group_norms(values).sum())

    @override
    def evaluate_conjugate(self, dual: Array) -> float:
        return 0

    @override
    def apply_conjugate_prox(self, dual: Array, step: float) -> Array:
        # The conjugate is the indicator of the unit ball of each group, so its proximal map is a projection.
        if self.group_size == 1:
            return np.clip(dual, -1, 1, out=dual)
        norms = self._compute_group_norms(dual)
        groups = dual.reshape(self.group_size, -1)
        groups /= np.maximum(norms, 1, out=norms)
        return dual

    @override
    def draw_mixture_weights(self, values: Array, rng: np.random.Generator) -> Array:
        if self.group_size == 1:
            return _draw_inverse_gaussian(abs(values), rng)
        # The elements of a group have a common weight.
        groups = values.reshape(len(values), self.group_size, -1)
        norms = np.sqrt(np.einsum("cki,cki->ci", groups, groups))
        return np.tile(_draw_inverse_gaussian(norms, rng), self.group_size)

    @property
    @override
    def excess_optimism(self) -> float:
        return 1

    @override
    def estimate_scale_factor(self, values: Array, residual_dof: float) -> float:
        return float(abs(values).sum() / residual_dof)


def _draw_inverse_gaussian(norms: Array, rng: np.random.Generator) -> Array:
    """Draw with mean 1 / `norms` and shape 1 (Michael, Schucany and Haas, 1976), stably down to a norm of 0."""
    half_chi_squared = rng.standard_normal(norms.shape) ** 2 / 2
    inverse_roots = norms + half_chi_squared + np.sqrt(half_chi_squared * (half_chi_squared + 2 * norms))
    is_smaller_root = rng.random(norms.shape) * (inverse_roots + norms) <= inverse_roots
    return np.where(is_smaller_root, 1 / inverse_roots, inverse_roots / norms**2)


class LaplaceSampler(NoiseSampler):
    """Draws independent Laplace noise."""

    @override
    def draw_data(self, centres: Array, scales: Array, rng: np.random.Generator) -> Array:
        return centres + scales * rng.laplace(size=centres.shape)

    @override
    def compute_stds(self, centres: Array, scales: Array) -> Array:
        return scales * np.sqrt(2) + 0 * centres
