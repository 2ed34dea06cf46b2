"""A distribution whose energy is a formula."""

from typing import override

from bayescli.core.arrays import Array, describe_shape
from bayescli.core.errors import SpecError, attach_key
from bayescli.distributions.distribution import Distribution, DistributionTarget, build_missing_value_error
from bayescli.distributions.terms import EnergyTerm, Term
from bayescli.graph import (
    Node,
    compute_max_degree,
    find_variables,
    make_variable,
    rewrite_graph,
    sort_topologically,
    substitute,
)
from bayescli.graph.elementwise import Elementwise
from bayescli.graph.linear import Gather, Sum, broadcast, index, reduce_sum, reshape
from bayescli.graph.transforms import fill_missing, restrict_to_indices
from bayescli.settings import BuildContext, Formula


class Energy(Distribution):
    """The density exp(-`energy`). Its normalising constant is never computed."""

    energy: Formula
    """A formula that evaluates to one number. In a prior it may use any unknowns and inputs. In noise it uses the
    residual `r` = g - h and the inputs, and with missing data it must be a sum with one summand for each residual.
    """

    @override
    def is_proper(self, term: Term | None) -> bool:
        return False

    @override
    def build_term(self, context: BuildContext, target: DistributionTarget) -> EnergyTerm:
        with attach_key("energy"):
            energy = self._parse_energy(context, target)
            if energy.size != 1:
                raise SpecError(
                    f"the formula gives {describe_shape(energy.shape)}, not a single number. Wrap it in sum(...)."
                )
            if energy.kind == "complex":
                raise SpecError("the formula is complex. Take real(...) or abs(...).")
            if target.is_noise:
                _check_noise_energy(energy, target.node)
            if target.observed_indices is not None:
                energy = _restrict_to_observed(energy, target.node, target.observed_indices)
            if fill_missing(energy) is not energy:
                raise build_missing_value_error("an input of the formula")
            return EnergyTerm(reshape(energy, ()))

    def _parse_energy(self, context: BuildContext, target: DistributionTarget) -> Node:
        if not target.is_noise:
            return context.parse_formula(self.energy)
        residual = target.node
        if target.is_complex:
            residual = index(residual, (0,)) + 1j * index(residual, (1,))
        return context.parse_formula(self.energy, r=residual)


def _check_noise_energy(energy: Node, residual: Node) -> None:
    """Raise a `SpecError` unless `residual` is the only variable of `energy`."""
    variables = find_variables(energy)
    if residual not in variables:
        raise SpecError("the energy of noise must use the residual r, as in sum(abs(r)) / 0.1.")
    if len(variables) > 1:
        raise SpecError(
            "the energy of noise cannot use an unknown, because its normalising constant would then be needed. "
            "Write it with only r and the inputs, or write the full likelihood as an energy in the prior."
        )


def _restrict_to_observed(energy: Node, residual: Node, observed_indices: Array) -> Node:
    """Omit the missing residuals from `energy`. This is exact only if each residual has a separate summand."""
    restricted_sums: dict[Node, Node] = {}

    def replace_separable_sum(node: Node) -> Node:
        if not isinstance(node.op, Sum) or node.size > 1:
            return node
        summand = node.args[0]
        while summand.shape != residual.shape and isinstance(summand.op, Gather):
            summand = summand.args[0]
        is_elementwise = all(isinstance(part.op, Elementwise) for part in sort_topologically(summand) if part.op)
        if node.args[0].size != residual.size or not is_elementwise:
            return node
        placeholder = make_variable(())
        restricted_sums[placeholder] = reduce_sum(
            restrict_to_indices(broadcast(summand, residual.shape), observed_indices)
        )
        return reshape(placeholder, node.shape)

    (outer,) = rewrite_graph([energy], replace_separable_sum)
    if compute_max_degree([outer], restricted_sums) > 1 or residual in sort_topologically(outer):
        raise SpecError(
            "with missing data the energy must be a sum with one summand for each residual, as in sum(abs(r)), because "
            "coupled residuals cannot be omitted exactly. Remove the missing rows from the data and the model."
        )
    return substitute([outer], restricted_sums)[0]
