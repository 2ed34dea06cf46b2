"""Priors with a constant density."""

from typing import override

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, attach_key
from bayescli.distributions.distribution import Distribution, DistributionTarget
from bayescli.distributions.terms import Term
from bayescli.settings import ArraySetting, BuildContext


class Flat(Distribution):
    """A constant density within the bounds of the unknown. It is improper unless both bounds are finite."""

    @override
    def is_proper(self, term: Term | None) -> bool:
        return False


class Uniform(Distribution):
    """A constant density between `lower` and `upper`."""

    lower: ArraySetting
    """The lower bound: one number for all elements, or one for each."""
    upper: ArraySetting
    """The upper bound: one number for all elements, or one for each."""

    @override
    def get_support(self, context: BuildContext, target: DistributionTarget) -> tuple[Array, Array]:
        with attach_key("lower"):
            lower = target.read_setting(context, self.lower)
        with attach_key("upper"):
            upper = target.read_setting(context, self.upper)
        if (lower > upper).any():
            raise SpecError("upper is less than lower. Swap them.", "upper")
        return lower, upper
