"""An inverse problem as the spec defines it: unknowns, observations and priors, as graphs of the unknowns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bayescli.core.arrays import Array, Order
from bayescli.core.errors import KeyPath, format_key_path
from bayescli.distributions.noise_sampler import NoiseModel
from bayescli.distributions.terms import GaussianTerm, Term
from bayescli.graph import Node, find_variables, substitute
from bayescli.graph.black_box_op import find_black_box_models, has_black_box
from bayescli.result import Note


@dataclass(eq=False)
class Unknown:
    """An array to infer, whose graph variable is `node`. The other arrays are flattened in row-major order."""

    name: str
    node: Node
    # The bounds include the support of the prior. An element whose bounds are equal is fixed.
    lower: Array
    upper: Array
    start: Array | None
    # The mean or the median of the prior, where that is known and not 0.
    prior_centre: Array | None = None
    # Whether this is the logarithm of an `auto` value, which is integrated over and is not in the results.
    is_promoted: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether any element has a finite bound."""
        return bool(self.lower.max() > -np.inf or self.upper.min() < np.inf)

    @property
    def free_mask(self) -> Array:
        """The mask of the elements that are not fixed by equal bounds."""
        return self.lower < self.upper

    @property
    def has_free_elements(self) -> bool:
        """Whether any element is not fixed by equal bounds."""
        return bool(self.free_mask.any())


@dataclass(eq=False)
class Quantity:
    """A function of the unknowns whose estimate is reported."""

    node: Node
    # The elements that depend on a missing input, which are reported as NaN.
    missing_mask: Array | None = None
    # The noise that is added to a predicted measurement.
    noise: NoiseModel | None = None
    # If true, `node` has a first axis for the real and the imaginary part.
    is_complex: bool = False

    @property
    def flat_missing_mask(self) -> Array:
        """The mask of the missing elements in row-major order, even if there are none."""
        return np.isnan(self.mask_missing(np.zeros(self.node.shape))).ravel()

    def mask_missing(self, values: Array) -> Array:
        """Return `values` with NaN at the missing elements."""
        return values if self.missing_mask is None else np.where(self.missing_mask, np.nan, values)

    def mask_missing_covariance(self, covariance: Array, order: Order) -> Array:
        """Return `covariance` with NaN in the rows and columns of the missing elements, flattened in `order`."""
        if self.missing_mask is None:
            return covariance
        is_missing = self.missing_mask.ravel(order)
        return np.where(is_missing | is_missing[:, None], np.nan, covariance)


def substitute_quantities(quantities: list[Quantity], replacements: dict[Node, Node]) -> list[Quantity]:
    """Apply `replacements` to all `quantities` in one pass, so that a model that several use is still run once."""
    nodes = [quantity.node for quantity in quantities]
    nodes += [quantity.noise.scale for quantity in quantities if quantity.noise]
    substituted = dict(zip(nodes, substitute(nodes, replacements), strict=True))
    new_quantities = []
    for quantity in quantities:
        noise = replace(quantity.noise, scale=substituted[quantity.noise.scale]) if quantity.noise else None
        new_quantities.append(replace(quantity, node=substituted[quantity.node], noise=noise))
    return new_quantities


@dataclass(eq=False)
class Observation:
    """One set of data with its forward model `prediction` and its likelihood `term`."""

    # Missing data are NaN.
    data: Array
    prediction: Quantity
    term: Term
    # The number of data that are not missing.
    data_count: int
    is_simulated: bool
    # Whether the residual is log g - log h rather than g - h.
    is_multiplicative: bool = False
    # Whether the potential of `term` stores the data, so that `term` is not a function of the residual.
    embeds_data: bool = False
    # Whether the noise was enlarged to cover model error, so that the residuals do not measure its level.
    has_inflated_noise: bool = False
    # The `approximation_error` block of the spec, until it is added to the noise.
    approximation: PendingApproximationError | None = None
    # A function from true values of the unknowns to new data with the same missing elements.
    simulate_data: Callable[[dict[str, Array], np.random.Generator], Array] | None = None
    # In a `ProblemStack` whose data differ: the graphs of the data and of the residual. `data` is then a placeholder.
    stacked_nodes: tuple[Node, Node] | None = None

    def join_complex_parts(self, values: Array) -> Array:
        """Convert `values` in the shape of `data` to a complex array, if the data are complex."""
        return values[0] + 1j * values[1] if self.prediction.is_complex else values


@dataclass(eq=False)
class PendingApproximationError:
    """The error of an approximate forward model, which has not yet been added to the noise. It is not an exception."""

    # The accurate model minus the approximate one, in the layout of the noise vector.
    difference: Node
    # The unknowns and the prior to draw them from, without data.
    prior_problem: Problem
    draw_count: int | None
    key: KeyPath


@dataclass(eq=False)
class Prior:
    """One factor `term` of the prior of the unknowns `names`."""

    names: tuple[str, ...]
    term: Term


@dataclass(eq=False)
class Problem:
    """The unknowns, observations and priors that define a posterior, and the quantities to report."""

    unknowns: dict[str, Unknown]
    observations: list[Observation]
    priors: list[Prior]
    # The order in which the matrices of the spec and of the results flatten arrays.
    order: Order
    derived: dict[str, Quantity] = field(default_factory=dict)
    truth: dict[str, Array] = field(default_factory=dict)
    # The arrays that locate the elements in space, under their names in the results.
    coordinate_arrays: dict[str, Array] = field(default_factory=dict)
    # The true values that are specified on a finer grid than their unknown.
    fine_grid_truth: dict[str, Array] = field(default_factory=dict)
    # The value at which data are simulated for each `auto` setting that `truth` lists, by its dotted key.
    true_auto_values: dict[str, float] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    # For each prior distribution: its unknowns, and a function that tests whether it is proper, which may be slow.
    propriety_tests: list[tuple[tuple[str, ...], Callable[[], bool]]] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The number of elements of all unknowns, including fixed ones."""
        return sum(unknown.node.size for unknown in self.unknowns.values())

    @property
    def data_count(self) -> int:
        """The number of data that are not missing."""
        return sum(observation.data_count for observation in self.observations)

    @property
    def terms(self) -> list[Term]:
        """The terms of the likelihood, followed by those of the priors."""
        return [*(observation.term for observation in self.observations), *(prior.term for prior in self.priors)]

    @property
    def quantities(self) -> dict[str, Quantity]:
        """The unknowns and the derived quantities, by name."""
        return {name: Quantity(unknown.node) for name, unknown in self.unknowns.items()} | self.derived

    @property
    def improper_names(self) -> list[str]:
        """The unknowns whose prior is not known to be proper. A prior of type `energy` needs finite bounds."""
        proper_names = {name for names, is_proper in self.propriety_tests if is_proper() for name in names}
        return [
            name
            for name, unknown in self.unknowns.items()
            if name not in proper_names and not np.isfinite([unknown.lower, unknown.upper]).all()
        ]

    @property
    def has_proper_prior(self) -> bool:
        """Whether the prior of every unknown is known to be proper."""
        return not self.improper_names

    @property
    def has_black_box_model(self) -> bool:
        """Whether a prediction comes from a black box: the user's code, or an integrator."""
        return has_black_box(*self._prediction_nodes)

    @property
    def has_derivatives(self) -> bool:
        """Whether every forward model can be differentiated without finite differences."""
        black_boxes = find_black_box_models(*self._prediction_nodes).values()
        return all(black_box.has_jacobian or black_box.is_matrix_free for black_box in black_boxes)

    @property
    def hyperparameter_names(self) -> list[str]:
        """The free unknowns that set a scale or a length, and enter no prediction and no Gaussian mean."""
        variables = find_variables(*(node for term in self.terms for node in term.scale_nodes))
        mean_nodes = [term.mean_node for term in self.terms if isinstance(term, GaussianTerm) and term.mean_node]
        variables -= find_variables(*mean_nodes, *self._prediction_nodes)
        return [
            name for name, unknown in self.unknowns.items() if unknown.node in variables and unknown.has_free_elements
        ]

    @property
    def promoted_names(self) -> list[str]:
        """The unknowns that are the logarithms of `auto` values. They follow those of the spec."""
        return [name for name, unknown in self.unknowns.items() if unknown.is_promoted]

    @property
    def auto_keys(self) -> list[str]:
        """The dotted spec key of each setting that is `auto`."""
        return [
            format_key_path((*term.key, *hyperparameter.key))
            for term in self.terms
            for hyperparameter in term.hyperparameters
            if hyperparameter.node is None
        ]

    @property
    def _prediction_nodes(self) -> list[Node]:
        return [observation.prediction.node for observation in self.observations]

    def get_prior_names(self, term: Term) -> tuple[str, ...]:
        """Return the names of the unknowns whose prior `term` is. The tuple is empty for a likelihood."""
        return next((prior.names for prior in self.priors if prior.term.key == term.key), ())

    def extract_prior_subproblem(self, nodes: set[Node]) -> Problem:
        """Return a problem without data for the unknowns `nodes`, their priors, and all that those priors depend on."""
        nodes = set(nodes)
        node_count = -1
        priors: list[Prior] = []
        while len(nodes) > node_count:
            node_count = len(nodes)
            priors = [prior for prior in self.priors if any(self.unknowns[name].node in nodes for name in prior.names)]
            nodes |= find_variables(*(node for prior in priors for node in prior.term.nodes))
            nodes |= {self.unknowns[name].node for prior in priors for name in prior.names}
        unknowns = {name: unknown for name, unknown in self.unknowns.items() if unknown.node in nodes}
        tests = [(names, is_proper) for names, is_proper in self.propriety_tests if unknowns.keys() & set(names)]
        return Problem(unknowns, [], priors, self.order, propriety_tests=tests)

    def split_independent_priors(self) -> list[Problem]:
        """Return a problem without data for each group of unknowns that are dependent under the prior."""
        groups = {unknown.node: {unknown.node} for unknown in self.unknowns.values()}
        for prior in self.priors:
            prior_variables = find_variables(*prior.term.nodes, *(self.unknowns[name].node for name in prior.names))
            coupled_nodes = prior_variables & groups.keys()
            largest_group = max((groups[node] for node in coupled_nodes), key=len)
            for node in coupled_nodes:
                if groups[node] is not largest_group:
                    largest_group |= groups[node]
                    groups |= dict.fromkeys(groups[node], largest_group)
        subproblems = {id(group): Problem({}, [], [], self.order) for group in groups.values()}
        subproblem_by_name = {name: subproblems[id(groups[unknown.node])] for name, unknown in self.unknowns.items()}
        for name, unknown in self.unknowns.items():
            subproblem_by_name[name].unknowns[name] = unknown
        for prior in self.priors:
            subproblem_by_name[prior.names[0]].priors.append(prior)
        for names, is_proper in self.propriety_tests:
            for subproblem in {subproblem_by_name[name] for name in names if name in subproblem_by_name}:
                subproblem.propriety_tests.append((names, is_proper))
        return list(subproblems.values())

    def fix_hyperparameters(
        self,
        values: Mapping[str, Array],
        starts: Mapping[str, Array] | None = None,
        fix_term: Callable[[Term], Term] | None = None,
    ) -> Problem:
        """Return this problem with the unknowns in `values` fixed by equal bounds, and with new `starts`.

        `fix_term` rewrites a term so that it has numbers in place of its hyperparameters. If it is given, it is applied
        to every term, and the priors of the fixed unknowns, which are constant, are dropped.
        """
        unknowns = dict(self.unknowns)
        for name, start in (starts or {}).items():
            unknowns[name] = replace(unknowns[name], start=start.ravel())
        for name, value in values.items():
            unknowns[name] = replace(unknowns[name], lower=value.ravel(), upper=value.ravel())
        if fix_term is None:
            return replace(self, unknowns=unknowns)
        observations = [replace(observation, term=fix_term(observation.term)) for observation in self.observations]
        free_priors = [prior for prior in self.priors if not values.keys() >= set(prior.names)]
        priors = [replace(prior, term=fix_term(prior.term)) for prior in free_priors]
        return replace(self, unknowns=unknowns, observations=observations, priors=priors)


@dataclass(eq=False)
class ProblemStack:
    """Many problems as one `problem`, whose graphs depend on the variable `row`: the index of a problem."""

    problem: Problem
    row: Node
    # The graphs of the starts and of the true values that differ between the problems.
    starts: dict[str, Node]
    truth: dict[str, Node]
