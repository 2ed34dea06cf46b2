"""Settings that depend on unknowns, and the mean and truncation that all Gaussian distributions have in common."""

import numpy as np

from bayescli.core.arrays import Array, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.covariance.base import Covariance, DiagonalCovariance
from bayescli.distributions.distribution import Distribution, DistributionTarget, build_missing_value_error
from bayescli.distributions.terms import GaussianTerm, Hyperparameter
from bayescli.distributions.truncation import build_unknown_mass_error, compute_max_scale, compute_normal_log_mass
from bayescli.graph import Node, find_variables, make_constant
from bayescli.graph.linear import reduce_sum, reshape
from bayescli.graph.transforms import fill_missing, find_missing_mask
from bayescli.settings import ArraySetting, ArraySource, BuildContext


def build_dependent_setting(context: BuildContext, target: DistributionTarget, source: ArraySource) -> Node | None:
    """Return the graph of a setting that depends on other unknowns or on the prediction, or None for a constant."""
    node = context.build_dependent_node(source, target.prediction)
    if node is None:
        return None
    if node.size == 1:
        node = reshape(node, ())
    if node.kind == "complex":
        raise SpecError("the value is complex, but this setting must be real. Take abs(...) or real(...).")
    shape = target.shape
    trailing_axes = zip(reversed(node.shape), reversed(shape), strict=False)
    if node.ndim > len(shape) or any(length not in (1, target_length) for length, target_length in trailing_axes):
        raise SpecError(
            f"the value is {describe_shape(node.shape)}, which does not broadcast to {describe_shape(shape)}. "
            "Change its shape."
        )
    if find_variables(node) & find_variables(target.node):
        raise SpecError(
            "the value depends on an unknown that this prior describes. Give that unknown a separate prior."
        )
    filled_node = fill_missing(node)
    if filled_node is not node and find_missing_mask(target.build_vector(node)).any():
        raise build_missing_value_error("an input of this setting")
    return filled_node


def build_hyperparameter(
    context: BuildContext, target: DistributionTarget, source: ArraySource | None, *key: str, is_scalar: bool = True
) -> Hyperparameter | None:
    """Return the hyperparameter for the setting at `key`, or None if the setting is absent or constant.

    With `is_scalar`, a setting that depends on unknowns must be one number.
    """
    if source is None:
        return None
    if source == "auto":
        return Hyperparameter(key)
    with attach_key(*key):
        node = build_dependent_setting(context, target, source)
        if node is None:
            return None
        if node.ndim and is_scalar:
            raise SpecError(
                f"the value depends on an unknown and is {describe_shape(node.shape)}. It must be one number."
            )
    return Hyperparameter(key, target.build_vector(node) if node.ndim else node)


class GaussianField(Distribution):
    """The base class of Gaussian distributions, whose mean, scale and length may depend on unknowns."""

    mean: ArraySetting = 0
    """The mean: one number for all elements, or one for each."""

    def build_centred_term(
        self, context: BuildContext, target: DistributionTarget, covariance: Covariance
    ) -> GaussianTerm:
        """Return the term with this distribution's mean, with `covariance` and with a scale of 1."""
        node = target.build_vector()
        with attach_key("mean"):
            mean_node = build_dependent_setting(context, target, self.mean)
            if mean_node is None:
                return GaussianTerm(node, target.read_setting(context, self.mean), covariance, domain=target.domain)
        mean_node = target.build_vector(mean_node)
        return GaussianTerm(
            node - mean_node, np.zeros(node.size), covariance, domain=target.domain, mean_node=mean_node
        )

    def add_truncation_normaliser(self, term: GaussianTerm, target: DistributionTarget) -> GaussianTerm:
        """Return `term` with the log mass within the bounds as its normaliser, if that depends on unknowns."""
        if not target.bounds:
            return term
        lower, upper = target.bounds
        # The mass of a cone whose apex is the mean does not depend on a common scale.
        is_cone = all(np.all(np.isinf(bound) | (bound == term.mean)) for bound in (lower, upper))
        if not term.has_unknown_settings:
            return term if is_cone else _add_auto_normaliser(term, lower, upper)
        error_key = term.hyperparameters[0].key if term.hyperparameters else ("mean",)
        if not np.all(lower < upper):
            raise build_unknown_mass_error(*error_key)
        scale_node = term.scale_hyperparameter.node if term.scale_hyperparameter else None
        if is_cone and not (term.mean_node or term.length_hyperparameter or (scale_node and scale_node.ndim)):
            return term
        has_auto = any(hyperparameter.node is None for hyperparameter in term.hyperparameters)
        if not isinstance(term.covariance, DiagonalCovariance) or has_auto:
            raise build_unknown_mass_error(*error_key)
        std = (scale_node or make_constant(term.scale)) * term.covariance.std
        mean = term.mean_node or make_constant(term.mean)
        term.normaliser = reduce_sum(compute_normal_log_mass(lower, upper, mean, std))
        return term


def _add_auto_normaliser(term: GaussianTerm, lower: Array, upper: Array) -> GaussianTerm:
    """Return `term` with the log mass within the bounds as a function of its `auto` std, if that has a closed form."""
    hyperparameter = term.scale_hyperparameter
    covariance = term.covariance
    if not (hyperparameter and isinstance(covariance, DiagonalCovariance) and np.all(lower < upper)):
        return term

    def build_normaliser(scale: Node) -> Node:
        return reduce_sum(compute_normal_log_mass(lower, upper, make_constant(term.mean), scale * covariance.std))

    hyperparameter.build_normaliser = build_normaliser
    hyperparameter.max_value = compute_max_scale(lower, upper, term.mean)
    return term
