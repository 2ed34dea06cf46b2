"""The interface of non-Gaussian energies whose structure solvers can exploit.

Solvers query the capability flags of a potential and never its class.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self, override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.graph import Node
from bayescli.graph.linear import reduce_sum

# The smallest factor by which one update may change a noise scale.
MIN_SCALE_FACTOR = 0.01


@dataclass(eq=False)
class Potential(ABC):
    """An energy φ(v) of the vector v = `argument`, with one summand for each element or each small group of elements.

    The minimum of φ is 0, so the objective is half the deviance plus the energy of the prior. Any scale is already
    divided out of `argument`. As a prior, a potential must be proper unless it declares `is_shift_invariant`.

    Only `build_energy` is required. Newton's method and the general samplers differentiate its graph. Each flag
    enables further methods, and obliges the subclass to implement the members that its comment names.
    """

    argument: Node

    is_convex: ClassVar[bool] = False
    # False if φ is not differentiable where an element or a group of v is 0.
    is_smooth: ClassVar[bool] = True
    # Whether φ grows so slowly that each outlier can create a local minimum.
    is_heavy_tailed: ClassVar[bool] = False
    # Whether φ(c v) = c φ(v) for all c > 0.
    is_homogeneous: ClassVar[bool] = False
    # Whether this is an improper prior that leaves exactly one direction free: adding a constant to its unknown.
    is_shift_invariant: ClassVar[bool] = False
    # Whether v is a mean, and φ is infinite where an element is negative. Requires `strictly_positive_mask`.
    has_nonnegative_domain: ClassVar[bool] = False
    # Enables splitting, and `auto` hyperparameters of Gaussian terms. Requires `compute_curvature`.
    has_curvature: ClassVar[bool] = False
    # Implies `is_convex`. Requires `evaluate`, `evaluate_conjugate` and `apply_conjugate_prox`.
    has_conjugate_prox: ClassVar[bool] = False
    # Whether exp(-φ) is a mixture of exp(-Σ w v² / 2) over the weights w. Requires `draw_mixture_weights`.
    is_gaussian_mixture: ClassVar[bool] = False
    # Whether Stein's unbiased risk estimate applies to this likelihood. Requires `perturb_data` and `estimate_dof`.
    supports_sure: ClassVar[bool] = False
    # Whether the data that the potential stores can be replaced by a graph. Requires `build_batched_energy`.
    supports_batched_data: ClassVar[bool] = False

    @abstractmethod
    def build_energy(self) -> Node:
        """Return the scalar graph of φ(`argument`). It must be infinite or NaN outside the domain of φ."""

    def build_fisher_vector(self) -> Node | None:
        """Return a vector whose Jacobian J makes JᵀJ a substitute for the Hessian, or None to use the Hessian."""
        return None

    def build_residual(self) -> Node:
        """Return a vector that is 0 where the energy is minimal. Start points are fitted to it by least squares."""
        return self.argument

    def compute_typical_stds(self) -> Array:
        """Return the order of magnitude by which each element of the argument varies under exp(-φ)."""
        return np.ones(self.argument.size)

    @property
    def is_l1_norm(self) -> bool:
        """Whether φ(v) = Σ |v|, which is linear wherever bounds fix the signs of v."""
        return False

    @property
    def strictly_positive_mask(self) -> Array:
        """The elements of the argument for which the energy is infinite at 0 as well as below 0."""
        raise NotImplementedError

    def compute_curvature(self, values: Array, safeguarded: bool) -> tuple[Array, Array]:
        """Return the gradient of φ and the diagonal of its Hessian at v = `values`.

        With `safeguarded`, the curvature is positive and large enough for a Newton step far from the minimum.
        """
        raise NotImplementedError

    @property
    def initial_dual_step(self) -> float:
        """The first dual step size of primal-dual splitting: the typical ratio of the gradient of φ to v."""
        return 1.0

    def evaluate(self, values: Array) -> float:
        """Return φ(v) at the vector v = `values`."""
        raise NotImplementedError

    def evaluate_conjugate(self, dual: Array) -> float:
        """Return the convex conjugate φ*(y) at a vector y = `dual` that `apply_conjugate_prox` returned."""
        raise NotImplementedError

    def apply_conjugate_prox(self, dual: Array, step: float) -> Array:
        """Return the y that minimises `step` φ*(y) + |y - `dual`|² / 2. The array `dual` may be overwritten."""
        raise NotImplementedError

    def draw_mixture_weights(self, values: Array, rng: np.random.Generator) -> Array:
        """Draw the weights w conditional on v = `values`. Both have the shape (chain, element)."""
        raise NotImplementedError

    def perturb_data(self, signs: Array, step: float) -> Self:
        """Return the likelihood of data that are moved by `step` noise scales in the directions `signs`."""
        raise NotImplementedError

    def estimate_dof(self, fitted: Array, refitted: Array, signs: Array, step: float) -> float:
        """Estimate the degrees of freedom of a fit from the argument at the mode before and after `perturb_data`."""
        raise NotImplementedError

    @property
    def excess_optimism(self) -> float:
        """The coefficient c in the optimism 2 d + c d² / n of a fit to n data with d degrees of freedom.

        With heavy tails, a fit through every datum has a larger error on new data than Stein's 2 d allows.
        """
        return 0

    def estimate_scale_factor(self, values: Array, residual_dof: float) -> float:
        """Return the factor by which the scale should grow, from the argument `values` at the mode."""
        return estimate_rms_scale(values, residual_dof)

    def build_batched_energy(self, data: Node) -> tuple[Node, Node | None]:
        """Return the energy and the Fisher vector for the vector `data`. The energy is NaN if the data are invalid."""
        raise NotImplementedError


class ResidualPotential(Potential):
    """A potential of the standardised residual (x - location) / scale, which increases with the data x."""

    supports_sure = True

    @override
    def perturb_data(self, signs: Array, step: float) -> Self:
        return replace(self, argument=self.argument + step * signs)

    @override
    def estimate_dof(self, fitted: Array, refitted: Array, signs: Array, step: float) -> float:
        return estimate_residual_dof(fitted, refitted, signs, step)


class QuadraticPotential(Potential):
    """The energy Σ v² / 2 of a Gaussian term, as a mixture whose weights are all 1."""

    is_convex = True
    is_gaussian_mixture = True

    @override
    def build_energy(self) -> Node:
        return reduce_sum(self.argument**2) / 2

    @override
    def draw_mixture_weights(self, values: Array, rng: np.random.Generator) -> Array:
        return np.ones(values.shape)


def estimate_residual_dof(fitted: Array, refitted: Array, signs: Array, step: float) -> float:
    """Estimate the degrees of freedom of a fit from its standardised residuals before and after a perturbation."""
    return float(signs @ (fitted - refitted) / step)


def estimate_rms_scale(residuals: Array, residual_dof: float, weights: Array | float = 1) -> float:
    """Return the weighted root mean square of `residuals` per degree of freedom, at least `MIN_SCALE_FACTOR`."""
    return max(float(np.sqrt(np.sum(weights * residuals**2) / residual_dof)), MIN_SCALE_FACTOR)
