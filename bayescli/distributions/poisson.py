"""The Poisson likelihood of counts."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, override

import numpy as np

from bayescli.core.arrays import Array, Order, describe_first_index
from bayescli.core.errors import SpecError, attach_key
from bayescli.distributions.distribution import Distribution, DistributionTarget
from bayescli.distributions.field import build_dependent_setting
from bayescli.distributions.noise_sampler import NoiseModel, NoiseSampler
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import EnergyTerm, Term
from bayescli.graph import Node, elementwise, make_constant
from bayescli.graph.linear import reduce_sum
from bayescli.settings import ArraySetting, BuildContext

# NumPy draws 64-bit integers, and rejects a mean near their maximum.
_MAX_MEAN = 1e18
# Lower bounds, in counts, that keep the curvature finite and positive and the dual step finite.
_MIN_SAFEGUARDED_MEAN = 1e-9
_MIN_CURVATURE_COUNT = 1e-6
_MIN_AVERAGE_COUNT = 1e-3


class Poisson(Distribution):
    """Poisson counts whose mean is h + `background`. The mean cannot be negative."""

    background: ArraySetting = 0
    """The mean count where the prediction h is 0."""

    embeds_data = True

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> EnergyTerm:
        assert target.prediction
        with attach_key("background"):
            background = self._build_background(context, target)
        mean = target.build_vector(target.prediction)
        if background is not None:
            mean = mean + background
        return EnergyTerm.from_potential(PoissonPotential(mean, target.get_observed_data()))

    def _build_background(self, context: BuildContext, target: DistributionTarget) -> Node | Array | None:
        """Return the background of each observed datum, or None if it is 0 everywhere."""
        node = build_dependent_setting(context, target, self.background)
        if node:
            return target.build_vector(node)
        values = target.read_setting(context, self.background)
        is_negative = values < 0
        if is_negative.any():
            raise SpecError(
                f"the value is {values[is_negative][0]:g}{describe_first_index(is_negative)}. "
                "Give a mean count of at least 0."
            )
        return values if values.any() else None

    @override
    def check_data(self, data: Array) -> None:
        is_negative = data < 0
        if is_negative.any():
            raise SpecError(
                f"the value is {data[is_negative][0]:g}{describe_first_index(is_negative)}, but a count cannot be "
                "negative. Give the raw counts, and specify what was subtracted as `background`."
            )

    @override
    def list_data_warnings(self, data: Array) -> list[str]:
        if not np.any(data % 1 > 0):
            return []
        return ["some counts are not integers. If they were scaled, the uncertainties are wrong by that factor."]

    @override
    def build_noise_model(self, term: Term, residual: Node, order: Order) -> NoiseModel:
        assert term.potential
        return NoiseModel(PoissonSampler(), term.potential.argument, make_constant(1.0), shift_includes_prediction=True)


@dataclass(eq=False)
class PoissonPotential(Potential):
    """Half the Poisson deviance, Σ v - g - g log(v / g), of the means v for the counts g.

    It is undefined for a negative mean, even where the count is 0.
    """

    counts: Array

    is_convex = True
    has_nonnegative_domain = True
    has_curvature = True
    has_conjugate_prox = True
    supports_sure = True
    supports_batched_data = True

    @override
    def build_energy(self) -> Node:
        return _build_energy_and_fisher_vector(self.argument, make_constant(self.counts))[0]

    @override
    def build_fisher_vector(self) -> Node:
        return _build_energy_and_fisher_vector(self.argument, make_constant(self.counts))[1]

    @override
    def build_batched_energy(self, data: Node) -> tuple[Node, Node]:
        energy, fisher_vector = _build_energy_and_fisher_vector(self.argument, data)
        nan_if_negative = 0 * reduce_sum(elementwise.sqrt(data))
        return energy + nan_if_negative, fisher_vector

    @override
    def build_residual(self) -> Node:
        return self.argument - self.counts

    @override
    def compute_typical_stds(self) -> Array:
        return np.sqrt(np.maximum(self.counts, 1))

    @property
    @override
    def strictly_positive_mask(self) -> Array:
        return self.counts > 0

    @override
    def compute_curvature(self, values: Array, safeguarded: bool) -> tuple[Array, Array]:
        if safeguarded:
            means = np.maximum(values, _MIN_SAFEGUARDED_MEAN)
            return 1 - self.counts / means, np.maximum(self.counts, means) / means**2
        # A count of 0 has no curvature, but a Gaussian approximation needs a positive one.
        means = np.where(self.counts > 0, values, np.maximum(values, 1))
        return 1 - self.counts / means, np.maximum(self.counts, _MIN_CURVATURE_COUNT) / means**2

    @cached_property
    def _nonzero_indices(self) -> Array:
        return np.flatnonzero(self.counts)

    @cached_property
    def _nonzero_counts(self) -> Array:
        return self.counts[self._nonzero_indices]

    @property
    @override
    def initial_dual_step(self) -> float:
        return 1 / max(float(self.counts.mean()), _MIN_AVERAGE_COUNT)

    @override
    def evaluate(self, values: Array) -> float:
        # Iterates may leave a mean slightly negative where the count is 0. It contributes its absolute value.
        zero_count_energy = abs(values) @ (self.counts == 0)
        ratios = values[self._nonzero_indices] / self._nonzero_counts
        return float(zero_count_energy + self._nonzero_counts @ (ratios - 1 - np.log(ratios)))

    @override
    def evaluate_conjugate(self, dual: Array) -> float:
        return -float(self._nonzero_counts @ np.log1p(-dual[self._nonzero_indices]))

    @override
    def apply_conjugate_prox(self, dual: Array, step: float) -> Array:
        return (1 + dual - np.sqrt((dual - 1) ** 2 + 4 * step * self.counts)) / 2

    @override
    def perturb_data(self, signs: Array, step: float) -> Self:
        return replace(self, counts=np.maximum(self.counts + step * np.sqrt(self.counts) * signs, 0))

    @override
    def estimate_dof(self, fitted: Array, refitted: Array, signs: Array, step: float) -> float:
        return float(np.nansum(np.sqrt(self.counts) * signs * np.log(refitted / fitted)) / step)


def _build_energy_and_fisher_vector(mean: Node, counts: Node) -> tuple[Node, Node]:
    is_nonzero = elementwise.greater(counts, 0)
    is_zero = 1 - is_nonzero
    ratio = mean * (is_nonzero / (counts + is_zero)) + is_zero
    # Both summands use the same rounded ratio, so that its error cancels however large the counts are.
    half_deviance = counts * (ratio - 1 - elementwise.log(ratio)) + is_zero * mean
    energy = reduce_sum(half_deviance - elementwise.log(elementwise.greater_equal(mean, 0)))
    return energy, elementwise.sqrt(counts) * elementwise.log(mean + is_zero)


class PoissonSampler(NoiseSampler):
    """Draws counts whose means are the centres. The draw for an invalid mean is NaN."""

    @override
    def draw_data(self, centres: Array, scales: Array, rng: np.random.Generator) -> Array:
        is_valid = _is_valid_mean(centres)
        return np.where(is_valid, rng.poisson(np.where(is_valid, centres, 0)), np.nan)

    @override
    def compute_stds(self, centres: Array, scales: Array) -> Array:
        return np.sqrt(centres)

    @override
    def clip_centres(self, centres: Array) -> Array:
        return np.maximum(centres, 0)

    @override
    def check_centres(self, centres: Array) -> None:
        is_invalid = ~_is_valid_mean(centres)
        if is_invalid.any():
            raise SpecError(
                f"the mean count is {centres[is_invalid][0]:g}{describe_first_index(is_invalid)} at the truth. "
                "Change the truth."
            )


def _is_valid_mean(means: Array) -> Array:
    return (means >= 0) & (means < _MAX_MEAN)
