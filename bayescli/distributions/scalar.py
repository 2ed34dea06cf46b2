"""Distributions whose elements are independent, conditional on parameters that may depend on other unknowns."""

from typing import ClassVar, override

import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.errors import SpecError, attach_key, format_key_path
from bayescli.distributions.distribution import Distribution, DistributionTarget
from bayescli.distributions.field import build_dependent_setting
from bayescli.distributions.noise_sampler import NoiseModel, NoiseSampler
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import DirectSampler, EnergyTerm, Hyperparameter, LocationScale, Term
from bayescli.distributions.truncation import build_unknown_mass_error, compute_max_scale, compute_normal_log_mass
from bayescli.graph import Node, build_jvp, make_constant, substitute
from bayescli.graph.elementwise import absorbing_multiply, log, log_gamma
from bayescli.graph.linear import broadcast, reduce_sum
from bayescli.settings import ArraySetting, BuildContext, require_positive

# All other parameters must be positive.
_SIGNED_PARAMETERS = ("log_mean", "location")
_SCALE_PARAMETERS = ("scale", "log_std", "rate")


class ElementwiseDistribution(Distribution):
    """The base class of distributions with independent elements.

    Each field is a parameter, which the methods receive by name with one value for each element. A field named `mean`
    is passed as `location`.
    """

    # The lower and upper bound of the support of each element.
    support_bounds: ClassVar[tuple[float, float]] = 0, np.inf
    # Whether every moment is finite, for any values of the parameters.
    has_all_moments: ClassVar[bool] = False

    def build_energies(self, x: Node, **parameters: Node) -> Node:
        """Return the negative log-density of each element of `x`, without the normalising constant."""
        raise NotImplementedError

    def build_log_normaliser(self, **parameters: Node) -> Node:
        """Return the log of the integral of exp(-energy) for each element, up to a constant."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        """Draw an array of the shape `size`."""
        raise NotImplementedError

    def build_log_mass(self, lower: Array, upper: Array, **parameters: Node) -> Node | None:
        """Return the log of the probability between the bounds, up to a constant, or None if it has no closed form."""
        return None

    def build_potential(self, x: Node, **parameters: Node) -> Potential | None:
        """Return the summed energy as a potential, or None if it is not one. An `auto` scale requires a potential."""
        return None

    @override
    def get_support(self, context: BuildContext, target: DistributionTarget) -> tuple[float, float]:
        return self.support_bounds

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> EnergyTerm:
        parameters = self._build_parameters(context, target)
        x = target.build_vector()
        potential = self.build_potential(x, **parameters)
        term = (
            EnergyTerm.from_potential(potential)
            if potential
            else EnergyTerm(reduce_sum(self.build_energies(x, **parameters)))
        )
        if getattr(self, "scale", None) == "auto":
            if not potential:
                raise SpecError(
                    "the scale of this distribution cannot be auto. Give a number, or make it an unknown.", "scale"
                )
            term.auto_scale = self._build_auto_scale(target, parameters)
        unknown_names = [name for name, node in parameters.items() if node.value is None]
        if unknown_names:
            term.normaliser = self._build_normaliser(
                target, parameters, unknown_names[0], has_auto=bool(term.auto_scale)
            )
            term.has_unknown_settings = True
            term.scale_nodes = tuple(parameters[name] for name in unknown_names if name in _SCALE_PARAMETERS)
            term.fisher_vector = None
        term.is_separable = not unknown_names
        term.has_all_moments = self.has_all_moments
        term.direct_sampler = DirectSampler(x, parameters, self.draw)
        if "log_mean" in parameters and parameters["log_mean"].value is not None:
            term.median = np.exp(parameters["log_mean"].value)
        if term.scale_nodes and "location" in parameters:
            term.location_scale = self._build_location_scale(parameters)
        return term

    def _build_parameters(self, context: BuildContext, target: DistributionTarget) -> dict[str, Node]:
        """Return the graph of each parameter. An `auto` scale is 1 until its value is found."""
        parameters = {}
        for key, source in self:
            if key == "type":
                continue
            name = "location" if key == "mean" else key
            is_auto_scale = key == "scale" and source == "auto" and self.support_bounds[0] < 0
            with attach_key(key):
                node = None if is_auto_scale else build_dependent_setting(context, target, source)
                if node is None:
                    values = target.read_setting(context, 1 if is_auto_scale else source)
                    parameters[name] = make_constant(values if name in _SIGNED_PARAMETERS else require_positive(values))
                else:
                    parameters[name] = target.build_vector(node)
        return parameters

    def _build_auto_scale(self, target: DistributionTarget, parameters: dict[str, Node]) -> Hyperparameter:
        """Return the `auto` scale. Its normaliser includes the mass within the bounds, if that has a closed form."""
        bounds = target.bounds
        location = parameters["location"].value
        if bounds and (
            location is None
            or np.any(bounds[0] == bounds[1])
            or not self.build_log_mass(bounds[0], bounds[1], **parameters)
        ):
            bounds = None

        def bind_scale(scale: Node) -> dict[str, Node]:
            return parameters | {"scale": target.build_vector(scale)}

        def build_normaliser(scale: Node) -> Node:
            normaliser = parameters["scale"].size * log(scale)
            log_masses = self.build_log_mass(bounds[0], bounds[1], **bind_scale(scale)) if bounds else None
            return normaliser + reduce_sum(log_masses) if log_masses else normaliser

        return Hyperparameter(
            ("scale",),
            build_normaliser=build_normaliser,
            build_location_scale=lambda scale: self._build_location_scale(bind_scale(scale)),
            max_value=compute_max_scale(*bounds, np.asarray(location)) if bounds else np.inf,
        )

    def _build_location_scale(self, parameters: dict[str, Node]) -> LocationScale:
        standard_parameters = parameters | {"location": make_constant(0.0), "scale": make_constant(1.0)}

        def build_standard_energy(z: Node) -> Node:
            return reduce_sum(
                self.build_energies(z, **standard_parameters) + self.build_log_normaliser(**standard_parameters)
            )

        return LocationScale(parameters["location"], parameters["scale"], build_standard_energy)

    def _build_normaliser(
        self, target: DistributionTarget, parameters: dict[str, Node], unknown_name: str, has_auto: bool
    ) -> Node | None:
        """Return the log of the mass within the bounds, or None if it is constant. Errors refer to `unknown_name`."""
        log_masses = self.build_log_normaliser(**parameters)
        lower, upper = target.bounds or map(np.array, self.support_bounds)
        if np.any(lower > self.support_bounds[0]) or np.any(upper < self.support_bounds[1]):
            log_probabilities = self.build_log_mass(lower, upper, **parameters)
            if not log_probabilities or has_auto or np.any(lower == upper):
                key = "mean" if unknown_name == "location" and hasattr(self, "mean") else unknown_name
                raise build_unknown_mass_error(key)
            log_masses += log_probabilities
        return reduce_sum(broadcast(log_masses, target.build_vector().shape)) if log_masses.value is None else None


class LogNormal(ElementwiseDistribution):
    """The logarithm of each element is Gaussian."""

    has_all_moments = True
    log_mean: ArraySetting = 0
    """The mean of the logarithm, which is the logarithm of the median."""
    log_std: ArraySetting
    """The standard deviation of the logarithm."""

    @override
    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        return np.exp(parameters["log_mean"] + parameters["log_std"] * rng.standard_normal(size))

    @override
    def build_energies(self, x: Node, **parameters: Node) -> Node:
        return log(x) + ((log(x) - parameters["log_mean"]) / parameters["log_std"]) ** 2 / 2

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        return log(parameters["log_std"])

    @override
    def build_log_mass(self, lower: Array, upper: Array, **parameters: Node) -> Node:
        return compute_normal_log_mass(np.log(lower), np.log(upper), parameters["log_mean"], parameters["log_std"])


class Gamma(ElementwiseDistribution):
    """The density `x^(shape - 1) exp(-rate x)`, for each element x > 0."""

    has_all_moments = True
    shape: ArraySetting
    """The shape parameter. The mean is shape / rate."""
    rate: ArraySetting
    """The rate parameter, which is the inverse of the scale."""

    @override
    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        return rng.standard_gamma(parameters["shape"], size) / parameters["rate"]

    @override
    def build_energies(self, x: Node, **parameters: Node) -> Node:
        return parameters["rate"] * x - absorbing_multiply(parameters["shape"] - 1, log(x))

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        return log_gamma(parameters["shape"]) - parameters["shape"] * log(parameters["rate"])


class InverseGamma(ElementwiseDistribution):
    """The density `x^(-shape - 1) exp(-scale / x)`, for each element x > 0."""

    shape: ArraySetting
    """The shape parameter of the gamma distribution of 1 / x."""
    scale: ArraySetting
    """The rate parameter of the gamma distribution of 1 / x."""

    @override
    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        return parameters["scale"] / rng.standard_gamma(parameters["shape"], size)

    @override
    def build_energies(self, x: Node, **parameters: Node) -> Node:
        return parameters["scale"] / x + (parameters["shape"] + 1) * log(x)

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        return log_gamma(parameters["shape"]) - parameters["shape"] * log(parameters["scale"])


class Beta(ElementwiseDistribution):
    """The density `x^(a - 1) (1 - x)^(b - 1)`, for each element x between 0 and 1."""

    support_bounds = 0, 1
    a: ArraySetting
    """The first shape parameter. The mean is a / (a + b)."""
    b: ArraySetting
    """The second shape parameter. A larger a + b gives a narrower density."""

    @override
    def draw(self, rng: np.random.Generator, size: Shape, **parameters: Array) -> Array:
        return rng.beta(parameters["a"], parameters["b"], size)

    @override
    def build_energies(self, x: Node, **parameters: Node) -> Node:
        return absorbing_multiply(1 - parameters["a"], log(x)) + absorbing_multiply(1 - parameters["b"], log(1 - x))

    @override
    def build_log_normaliser(self, **parameters: Node) -> Node:
        return log_gamma(parameters["a"]) + log_gamma(parameters["b"]) - log_gamma(parameters["a"] + parameters["b"])


def standardise(x: Node, parameters: dict[str, Node]) -> Node:
    """Return the graph of (`x` - location) / scale.

    A scale that is common to all elements is applied as one number, so that an operator in `x` keeps its structure.
    """
    location = parameters["location"]
    scale = parameters["scale"]
    if location.value is None or location.value.any():
        x = x - location
    return x / scale if scale.value is None or np.ptp(scale.value) else x * (1 / scale.value.flat[0])


def build_location_scale_noise_model(sampler: NoiseSampler, term: Term, residual: Node) -> NoiseModel:
    """Return the noise model of a likelihood whose potential has the argument (`residual` - location) / scale."""
    assert isinstance(term, EnergyTerm)
    assert term.potential
    argument = term.potential.argument
    at_zero = {residual: make_constant(np.zeros(residual.shape))}
    (offset,) = substitute([argument], at_zero)
    (inverse_scale,) = substitute([build_jvp(argument, residual, make_constant(np.ones(residual.shape)))], at_zero)
    auto_scale_key = format_key_path((*term.key, *term.auto_scale.key)) if term.auto_scale else None
    return NoiseModel(sampler, -offset / inverse_scale, 1 / inverse_scale, auto_scale_key=auto_scale_key)
