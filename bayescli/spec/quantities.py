"""Derived quantities and true values, and the missing values that inputs propagate into them."""

from collections.abc import Iterable, Mapping, Sequence

from bayescli.core.arrays import Array, bin_array, describe_first_index, is_refinement
from bayescli.core.errors import SpecError, attach_key, suggest_name
from bayescli.graph import Node, make_constant, substitute
from bayescli.graph.linear import concatenate, imag, real, reshape
from bayescli.graph.singularities import stop_singular_gradients
from bayescli.graph.transforms import fill_all_missing, find_missing_masks
from bayescli.problem import Problem, Quantity
from bayescli.settings import require_positive_scalar
from bayescli.spec.schema import Simulated, Spec
from bayescli.spec.scope import Scope


def evaluate_nodes(nodes: Sequence[Node], problem: Problem, values: Mapping[str, Array]) -> list[Array | None]:
    """Return each of `nodes` at the `values` of the unknowns, or None if it depends on one that `values` lacks."""
    constants = {
        unknown.node: make_constant(values[name]) for name, unknown in problem.unknowns.items() if name in values
    }
    return [node.value for node in substitute(nodes, constants)]


def build_quantity(node: Node) -> Quantity:
    """Return `node` as a real quantity, with a mask of the elements that missing input values reach.

    The missing values are filled in the graph, so that no NaN can propagate into a derivative.
    """
    _check_not_empty(node)
    return _build_quantities([node])[0]


def build_derived_quantities(spec: Spec, scope: Scope, allow_missing: bool) -> dict[str, Quantity]:
    """Return the quantities under `derived`. With `allow_missing`, some but not all elements of each may be missing."""
    nodes: dict[str, Node] = {}
    for name, formula in spec.derived.items():
        with attach_key("derived", name):
            scope.check_new_name(name)
            nodes[name] = scope.parse_unguarded(formula, nodes)
            _check_not_empty(nodes[name])
    quantities = dict(zip(nodes, _build_quantities(stop_singular_gradients(list(nodes.values()))), strict=True))
    for name, quantity in quantities.items():
        mask = quantity.missing_mask
        if mask is not None and mask.any() and (mask.all() or not allow_missing):
            message = f"it is NaN{describe_first_index(mask)}, because an input has a missing value. Fill that in."
            raise SpecError(message, "derived", name)
    return quantities


def read_truth(spec: Spec, scope: Scope, problem: Problem) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the true values in the shape of each quantity, and separately those that are given on a finer grid.

    The truth of a derived quantity is computed from that of the unknowns, unless the spec gives it.
    """
    quantities = problem.quantities
    truth = {}
    fine_grid_truth = {}
    has_second_model = any(isinstance(settings.data, Simulated) for _, settings in spec.keyed_observations)
    for name, source in spec.truth.items():
        if _is_setting_key(name):
            continue
        with attach_key("truth", name):
            if name not in quantities:
                raise SpecError(f"'{name}' is not an unknown or a derived quantity. {suggest_name(name, quantities)}")
            if quantities[name].is_complex:
                raise SpecError(
                    f"'{name}' is complex, and its truth follows from that of the unknowns. Remove this key."
                )
            shape = quantities[name].node.shape
            values = scope.read_array(source) if has_second_model and name in problem.unknowns else None
            if values is not None and is_refinement(values.shape, shape):
                fine_grid_truth[name] = values
                truth[name] = bin_array(values, shape)
            else:
                truth[name] = scope.read_broadcast_array(source, shape)
    if truth:
        truth |= _derive_truth(problem, truth)
    return truth, fine_grid_truth


def read_true_auto_values(spec: Spec, scope: Scope) -> dict[str, float]:
    """Return the entries of `truth` that give the value of an `auto` setting, by its dotted key."""
    values = {}
    for key in filter(_is_setting_key, spec.truth):
        with attach_key("truth", key):
            values[key] = require_positive_scalar(scope.read_array(spec.truth[key]))
    return values


def check_true_auto_keys(true_keys: Iterable[str], auto_keys: list[str]) -> None:
    """Raise `SpecError` if any of `true_keys`, the dotted keys under `truth`, is not among `auto_keys`."""
    for key in true_keys:
        if key not in auto_keys:
            hint = suggest_name(key, auto_keys, "Remove this key.")
            raise SpecError(f"'{key}' is not a setting whose value is auto. {hint}", "truth", key)


def _is_setting_key(name: str) -> bool:
    return "." in name


def _derive_truth(problem: Problem, truth: dict[str, Array]) -> dict[str, Array]:
    """Return the derived quantities that `truth` lacks but determines."""
    quantities = {name: quantity for name, quantity in problem.derived.items() if name not in truth}
    values = evaluate_nodes([quantity.node for quantity in quantities.values()], problem, truth)
    return {
        name: quantity.mask_missing(value)
        for (name, quantity), value in zip(quantities.items(), values, strict=True)
        if value is not None
    }


def _check_not_empty(node: Node) -> None:
    if not node.size:
        raise SpecError("the result is an empty array. Check the slices.")


def _stack_complex_parts(node: Node) -> Node:
    """Return a complex `node` as a real one with a first axis for its two parts, and any other node unchanged."""
    if node.kind != "complex":
        return node
    return concatenate([reshape(get_part(node), (1, *node.shape)) for get_part in (real, imag)])


def _build_quantities(nodes: Sequence[Node]) -> list[Quantity]:
    """Build all quantities in one pass, since each may contain the graphs of all those before it."""
    real_nodes = [_stack_complex_parts(node) for node in nodes]
    filled_nodes = fill_all_missing(real_nodes)
    incomplete_nodes = [node for node, filled in zip(real_nodes, filled_nodes, strict=True) if filled is not node]
    missing_masks = dict(zip(incomplete_nodes, find_missing_masks(incomplete_nodes), strict=True))
    return [
        Quantity(filled, missing_masks.get(real_node), is_complex=node.kind == "complex")
        for node, real_node, filled in zip(nodes, real_nodes, filled_nodes, strict=True)
    ]
