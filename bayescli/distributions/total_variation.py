"""The total variation prior (Rudin, Osher and Fatemi, 1992)."""

from typing import override

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError, attach_key
from bayescli.distributions.distribution import Distribution, DistributionTarget
from bayescli.distributions.field import build_hyperparameter
from bayescli.distributions.laplace import NormPotential
from bayescli.distributions.smoothness import Spacing, read_grid_steps
from bayescli.distributions.terms import EnergyTerm, Term
from bayescli.distributions.truncation import build_unknown_mass_error
from bayescli.graph import Node
from bayescli.graph.elementwise import log
from bayescli.settings import ArraySetting, BuildContext, require_positive_scalar


class TotalVariation(Distribution):
    """The density exp(-Σ ‖∇f‖ / scale), by forward [differences](spec.md#differences). No difference is taken across
    the boundary.
    """

    scale: ArraySetting
    """The mean magnitude of a difference between neighbours: one number, or
    [`auto`](hyperparameters.md#the-rules-for-auto).
    """
    isotropic: bool = True
    """Whether ‖∇f‖ is the Euclidean norm of the gradient. If not, it is the sum of the absolute components."""
    spacing: Spacing = None
    """The step or the coordinates of each axis. With it, the differences approximate derivatives in its units."""

    @override
    def is_proper(self, term: Term | None) -> bool:
        return False

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> EnergyTerm:
        if len(target.unknown_shapes) > 1 or target.node.size < 2:
            raise SpecError(
                "total_variation applies to one unknown with several elements. "
                "Give that unknown a `shape`, and list this prior under its name only."
            )
        with attach_key("spacing"):
            gradient = target.grid.build_gradient(read_grid_steps(context, target.grid, self.spacing))
        differences = gradient.apply_to(target.build_vector())
        group_size = gradient.axis_count if self.isotropic else 1
        scale = build_hyperparameter(context, target, self.scale, "scale")
        if not scale:
            with attach_key("scale"):
                inverse_scale = 1 / require_positive_scalar(context.read_array(self.scale))
            return EnergyTerm.from_potential(TotalVariationPotential(differences * inverse_scale, group_size))

        def build_normaliser(scale_node: Node) -> Node:
            # The mean level is free, so the integral over the other size - 1 directions grows as that power.
            return (target.node.size - 1) * log(scale_node)

        if not scale.node:
            scale.build_normaliser = build_normaliser
            return EnergyTerm.from_potential(TotalVariationPotential(differences, group_size), scale)
        if target.bounds and not _is_scale_invariant_region(*target.bounds):
            raise build_unknown_mass_error("scale")
        term = EnergyTerm.from_potential(TotalVariationPotential(differences / scale.node, group_size))
        term.normaliser = build_normaliser(scale.node)
        term.scale_nodes = (scale.node,)
        term.has_unknown_settings = True
        return term


class TotalVariationPotential(NormPotential):
    """The sum of the norms of a discrete gradient, which does not change when a constant is added to the field."""

    is_shift_invariant = True


def _is_scale_invariant_region(lower: Array, upper: Array) -> bool:
    """Return whether there is at most one bound, common to all elements, which only restricts the mean level."""
    has_both_bounds = np.isfinite(lower).any() and np.isfinite(upper).any()
    return not has_both_bounds and all(bound.min() == bound.max() for bound in (lower, upper))
