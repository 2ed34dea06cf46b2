"""Multiplicative noise with a lognormal distribution."""

from typing import override

import numpy as np

from bayescli.core.arrays import Array, Order, describe_first_index
from bayescli.core.errors import SpecError, attach_key
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.distribution import Distribution, DistributionTarget
from bayescli.distributions.field import build_hyperparameter
from bayescli.distributions.gaussian import build_gaussian_noise_model
from bayescli.distributions.noise_sampler import NoiseModel
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node
from bayescli.settings import ArraySetting, BuildContext, require_positive


class LogNormalNoise(Distribution):
    """Multiplicative noise for positive data: log g = log h + e, where e is Gaussian."""

    log_std: ArraySetting
    """The standard deviation of e, or [`auto`](hyperparameters.md#the-rules-for-auto)."""

    is_multiplicative = True

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> GaussianTerm:
        scale = build_hyperparameter(context, target, self.log_std, "log_std", is_scalar=False)
        node = target.build_vector()
        with attach_key("log_std"):
            covariance = DiagonalCovariance(
                require_positive(target.read_setting(context, 1 if scale else self.log_std))
            )
        return GaussianTerm(node, np.zeros(node.size), covariance, scale_hyperparameter=scale, domain=target.domain)

    @override
    def check_data(self, data: Array) -> None:
        is_invalid = data <= 0
        if is_invalid.any():
            raise SpecError(
                f"the value is {data[is_invalid][0]:g}{describe_first_index(is_invalid)}, "
                "which lognormal noise cannot give. Write NA for such data, or use gaussian noise."
            )

    @override
    def build_noise_model(self, term: Term, residual: Node, order: Order) -> NoiseModel:
        return build_gaussian_noise_model(term, residual, order, is_multiplicative=True)
