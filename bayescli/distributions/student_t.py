"""Student's t distribution, and the Cauchy distribution as its special case."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from bayescli.core.arrays import Array, Order, Shape
from bayescli.core.errors import SpecError
from bayescli.distributions.noise_sampler import NoiseModel, NoiseSampler
from bayescli.distributions.potentials import Potential, ResidualPotential, estimate_rms_scale
from bayescli.distributions.scalar import ElementwiseDistribution, build_location_scale_noise_model, standardise
from bayescli.distributions.terms import Term
from bayescli.distributions.truncation import compute_cauchy_log_mass
from bayescli.graph import Node, make_constant
from bayescli.graph.elementwise import NAMED_FUNCTIONS, greater, log, log_gamma, where
from bayescli.graph.linear import reduce_sum
from bayescli.settings import ArraySetting

_ARCSINH = next(function for function in NAMED_FUNCTIONS if function.name == "arcsinh")
_LOG1P = next(function for function in NAMED_FUNCTIONS if function.name == "log1p")
# Above this many degrees of freedom, the rounding error of the log-gamma functions exceeds that of their series.
_ASYMPTOTIC_DOF = 1e4
# The weights depend on the scale, and with many outliers each fixed-point iteration changes the scale only slightly.
_SCALE_ITERATION_COUNT = 30
# The excess optimism of a fit is modelled as this coefficient / dof - 0.5.
_EXCESS_OPTIMISM_COEFFICIENT = 2.7


class Cauchy(ElementwiseDistribution):
    """The density `1 / (1 + z²)`, with z = (x - location) / scale, for each element x."""

    support_bounds = -np.inf, np.inf
    location: ArraySetting = 0
    """The median, which is also the mode."""
    scale: ArraySetting
    """The scale that standardises x, or [`auto`](hyperparameters.md#the-rules-for-auto)."""

    @override
    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        return parameters["location"] + parameters["scale"] * rng.standard_t(parameters.get("dof", 1), size)

    @override
    def build_energies(self, x: Node, **parameters: Node) -> Node:
        dof = parameters.get("dof", make_constant(1.0))
        return (dof + 1) / 2 * _LOG1P(((x - parameters["location"]) / parameters["scale"]) ** 2 / dof)

    @override
    def build_potential(self, x: Node, **parameters: Node) -> Potential | None:
        dof = parameters.get("dof", make_constant(1.0)).value
        return None if dof is None else StudentPotential(standardise(x, parameters), dof)

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        return log(parameters["scale"])

    @override
    def build_log_mass(self, lower: Array, upper: Array, **parameters: Node) -> Node | None:
        return compute_cauchy_log_mass(lower, upper, parameters["location"], parameters["scale"])


class StudentT(Cauchy):
    """The density `(1 + z² / dof)^(-(dof + 1) / 2)`, with z = (x - location) / scale, for each element x."""

    dof: ArraySetting
    """The degrees of freedom. A smaller value gives heavier tails."""

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        dof = parameters["dof"]
        exact = log(dof) / 2 + log_gamma(dof / 2) - log_gamma((dof + 1) / 2)
        asymptotic = np.log(2) / 2 + 0.25 / dof
        return log(parameters["scale"]) + where(greater(dof, _ASYMPTOTIC_DOF), asymptotic, exact)

    @override
    def build_log_mass(self, lower: Array, upper: Array, **parameters: Node) -> Node | None:
        location = parameters["location"].value
        if location is None:
            return None
        # By symmetry, a bound at the location removes half of the mass for every scale and dof.
        is_constant = all(np.all(np.isinf(bound) | (bound == location)) for bound in (lower, upper))
        return make_constant(0.0) if is_constant else None

    @override
    def build_noise_model(self, term: Term, residual: Node, order: Order) -> NoiseModel:
        if not isinstance(term.potential, StudentPotential):
            raise SpecError("data cannot be drawn from noise with an unknown dof. Give a number.")
        return build_location_scale_noise_model(StudentSampler(term.potential.dof), term, residual)


@dataclass(eq=False)
class StudentPotential(ResidualPotential):
    """The energy Σ (`dof` + 1) / 2 log(1 + v² / `dof`)."""

    dof: Array

    is_heavy_tailed = True
    has_curvature = True
    is_gaussian_mixture = True

    @override
    def build_energy(self) -> Node:
        return reduce_sum((self.dof + 1) / 2 * log(1 + self.argument**2 / self.dof))

    @override
    def build_fisher_vector(self) -> Node:
        return np.sqrt(self.dof + 1) * _ARCSINH(self.argument / np.sqrt(self.dof))

    def _compute_mean_weights(self, values: Array) -> Array:
        """Return the conditional mean of each mixture weight."""
        return (self.dof + 1) / (self.dof + values**2)

    @override
    def compute_curvature(self, values: Array, safeguarded: bool) -> tuple[Array, Array]:
        weights = self._compute_mean_weights(values)
        curvature = weights if safeguarded else weights * (self.dof - values**2) / (self.dof + values**2)
        return weights * values, curvature

    @override
    def draw_mixture_weights(self, values: Array, rng: np.random.Generator) -> Array:
        return 2 * rng.standard_gamma((self.dof + 1) / 2, values.shape) / (self.dof + values**2)

    @property
    @override
    def excess_optimism(self) -> float:
        return max(_EXCESS_OPTIMISM_COEFFICIENT / self.dof.mean() - 0.5, 0)

    @override
    def estimate_scale_factor(self, values: Array, residual_dof: float) -> float:
        factor = 1.0
        for _ in range(_SCALE_ITERATION_COUNT):
            factor = estimate_rms_scale(values, residual_dof, self._compute_mean_weights(values / factor))
        return factor


@dataclass
class StudentSampler(NoiseSampler):
    """Draws independent Student's t noise, with `dof` degrees of freedom for each datum."""

    dof: Array

    @override
    def draw_data(self, centres: Array, scales: Array, rng: np.random.Generator) -> Array:
        return centres + scales * rng.standard_t(self.dof, centres.shape)

    @override
    def compute_stds(self, centres: Array, scales: Array) -> Array:
        return scales * np.sqrt(self.dof / np.maximum(self.dof - 2, 0)) + 0 * centres

    @override
    def select_data(self, span: slice) -> Self:
        return replace(self, dof=self.dof[span])
