"""The implementations of `Method`: when each applies, what it costs, and which module runs it."""

from typing import override

from bayescli.core.errors import SpecError
from bayescli.core.limits import MAX_MARGINAL_MODE_SCALES
from bayescli.core.thresholds import MAX_LOW_DIMENSIONAL_SIZE
from bayescli.distributions.terms import EnergyTerm, Normaliser, list_potentials
from bayescli.graph.black_box_op import find_black_box_models
from bayescli.graph.transforms import smooth_nonsmooth_ops
from bayescli.inference import applicability, memory
from bayescli.inference.base import CostEstimate, Method
from bayescli.inference.task import Task
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import Unsupported
from bayescli.solvers.gaussian.selection import GAUSSIAN_SOLVERS, Workload
from bayescli.solvers.mcmc import SAMPLERS

# Elements. A larger nonsmooth, nonconvex problem is solved by splitting instead of by smoothing its objective.
_MAX_NONCONVEX_SMOOTHING_SIZE = 30
# The predicted number of linear solves in the search for each hyperparameter, and in the quadrature over all scales.
_SOLVES_PER_HYPERPARAMETER = 20
_QUADRATURE_SOLVE_COUNT = 30
# Vectors as large as the reported quantities, which hold the Gaussian mixture over the quadrature nodes.
_MIXTURE_VECTOR_COUNT = 80
# Draws of a Markov chain are correlated, so this many are assumed to be stored for each effective draw.
_DRAWS_PER_EFFECTIVE_DRAW = 4


class ClosedFormMethod(Method):
    """The exact posterior of a linear-Gaussian problem, computed by the Gaussian solver called `name`."""

    estimator_types = ("MAP", "ML", "CM", "MCMC")
    is_general = False

    @override
    def estimate_cost(self, task: Task, cost_bound: float) -> CostEstimate | Unsupported:
        if task.proposal:
            return Unsupported("the spec defines a proposal")
        unsupported_reason = applicability.explain_missing_closed_form(task)
        if unsupported_reason:
            return Unsupported(unsupported_reason)
        estimator_type = task.estimator.type
        has_unknown_scales = task.posterior.scale_coordinates.x.size > 0
        chain_count = 0
        draws_per_chain = 0
        if estimator_type == "MCMC":
            chain_count, draws_per_chain = applicability.choose_independent_draw_counts(task.sampling_options)
        draw_count = chain_count * draws_per_chain
        solve_count = 1
        if estimator_type != "ML" and task.hyperparameters:
            solve_count = _SOLVES_PER_HYPERPARAMETER * len(task.hyperparameters)
            if has_unknown_scales:
                solve_count += draw_count + _QUADRATURE_SOLVE_COUNT
        needs_variances = estimator_type != "MCMC" and task.estimator.requires_uncertainty(task.posterior.problem.size)
        workload = Workload(needs_variances, solve_count, draw_count)
        solver_cost = GAUSSIAN_SOLVERS[self.name].estimate_cost(task.posterior.linear_system, workload, cost_bound)
        if isinstance(solver_cost, Unsupported):
            return solver_cost
        element_count = solver_cost.element_count
        if has_unknown_scales and estimator_type == "CM":
            element_count += _MIXTURE_VECTOR_COUNT * task.reported_size
        if estimator_type == "MAP" and applicability.list_nonlinear_derived_names(task):
            element_count += memory.count_correction_elements(task)
        if chain_count:
            element_count += memory.count_draw_elements(task, chain_count, draws_per_chain)
        return CostEstimate(
            f"{_describe_closed_form(task)}; {solver_cost.description}",
            solver_cost.penalised_cost_ns,
            memory.estimate_bytes(task, element_count),
            memory.estimate_disk_bytes(task, draw_count),
        )

    @override
    def run(self, task: Task) -> Estimate:
        from bayescli.inference.closed_form.estimate import estimate_closed_form

        estimate = estimate_closed_form(task, self.name)
        # The interval stage draws from the same solver.
        estimate.diagnostics["method"] = self.name
        return estimate


class SplittingMethod(Method):
    """The mode of a nonsmooth, Poisson or bounded problem, by operator splitting."""

    estimator_types = ("MAP", "ML")
    uses_periodic_embedding = True

    @override
    def estimate_cost(self, task: Task, cost_bound: float) -> CostEstimate | Unsupported:
        applicability.validate_auto_hyperparameters(task)
        posterior = task.posterior
        energy_terms = [term for term in posterior.terms if isinstance(term, EnergyTerm)]
        potentials = list_potentials(energy_terms)
        has_counts = any(potential.has_nonnegative_domain for potential in potentials)
        if not (applicability.is_nonsmooth(task) or has_counts or posterior.is_bounded):
            return Unsupported("the problem has no total variation, Laplace or Poisson term, and no bound")
        if task.estimator.is_method_automatic and not _is_splitting_preferred(task, energy_terms):
            return Unsupported("Newton's method is sufficient")
        unsupported_reason = applicability.explain_unsplittable_potential(task)
        if unsupported_reason:
            return Unsupported(unsupported_reason)
        if not applicability.needs_sampled_scales(task):
            # `run` passes a problem with a normaliser to Newton's method, whose memory this estimate covers only if
            # the problem is small.
            if any(isinstance(term, Normaliser) for term in energy_terms) and applicability.is_large(task):
                return Unsupported("the normalising constant of a truncated prior depends on an unknown")
            unsupported_reason = applicability.explain_unsupported_splitting(task)
            if unsupported_reason:
                return Unsupported(unsupported_reason)
        split_size = sum(potential.argument.size for potential in potentials)
        element_count = memory.count_splitting_elements(task, split_size) + memory.count_correction_elements(task)
        reason = f"{_describe_structure(task)}, so the mode is found by operator splitting"
        return CostEstimate(reason, 0, memory.estimate_bytes(task, element_count))

    @override
    def run(self, task: Task) -> Estimate:
        from bayescli.inference.modes.splitting import estimate_mode

        return estimate_mode(task)


class MatrixFreeNewtonMethod(Method):
    """The mode of a large smooth problem, by Gauss-Newton steps that conjugate gradients solve for."""

    estimator_types = ("MAP", "ML")
    uses_periodic_embedding = True
    requires_fixed_scales = True

    @override
    def estimate_cost(self, task: Task, cost_bound: float) -> CostEstimate | Unsupported:
        applicability.validate_auto_hyperparameters(task)
        posterior = task.posterior
        problem = posterior.problem
        if task.estimator.is_method_automatic and not applicability.is_large(task):
            return Unsupported("the problem is small enough for dense linear algebra")
        if task.estimator.type == "MAP" and not _has_only_scalar_scales(task):
            limit = MAX_MARGINAL_MODE_SCALES
            return Unsupported(f"it supports at most {limit} unknown scales, each a scalar factor of a Gaussian's std")
        if smooth_nonsmooth_ops([term.node for term in posterior.terms], posterior.x)[1]:
            return Unsupported("the objective is nonsmooth")
        models = find_black_box_models(*(observation.prediction.node for observation in problem.observations)).values()
        jacobian_size = sum(model.output_size * model.lower.size for model in models if not model.is_matrix_free)
        element_count = memory.count_matrix_free_elements(task, jacobian_size) + memory.count_correction_elements(task)
        reason = f"{_describe_structure(task)}, so the mode is found by matrix-free Gauss-Newton steps"
        return CostEstimate(reason, 0, memory.estimate_bytes(task, element_count))

    @override
    def run(self, task: Task) -> Estimate:
        from bayescli.inference.modes.matrix_free import estimate_mode

        return estimate_mode(task)


class DenseNewtonMethod(Method):
    """The mode of any small problem, by a multistart search with dense trust-region steps."""

    estimator_types = ("MAP", "ML")

    @override
    def estimate_cost(self, task: Task, cost_bound: float) -> CostEstimate | Unsupported:
        applicability.validate_auto_hyperparameters(task)
        problem = task.posterior.problem
        if task.estimator.type == "MAP":
            scale_count = sum(problem.unknowns[name].node.size for name in problem.hyperparameter_names)
            if scale_count > MAX_MARGINAL_MODE_SCALES:
                raise SpecError(
                    f"MAP supports at most {MAX_MARGINAL_MODE_SCALES} unknown scales. Use the estimator CM.", *task.key
                )
        reason = f"{_describe_structure(task)}, so the mode is found by trust-region steps"
        element_count = memory.count_dense_elements(task) + memory.count_correction_elements(task)
        return CostEstimate(reason, 0, memory.estimate_bytes(task, element_count))

    @override
    def run(self, task: Task) -> Estimate:
        from bayescli.inference.modes.dense import estimate_mode

        return estimate_mode(task)


class MarkovChainMethod(Method):
    """MCMC with the sampler called `name`. The name `sampling` selects a sampler during warm-up."""

    estimator_types = ("CM", "MCMC")

    @override
    def estimate_cost(self, task: Task, cost_bound: float) -> CostEstimate | Unsupported:
        applicability.validate_auto_hyperparameters(task)
        options = task.sampling_options
        if options.resolution:
            message = "sampling does not compute a resolution matrix. Request it with the estimator MAP."
            raise SpecError(message, *task.key, "resolution")
        if task.proposal and self.name not in ("sampling", "metropolis"):
            return Unsupported("the spec defines a proposal, which only metropolis uses")
        max_dense_size = applicability.MAX_MULTISTART_SIZE
        is_large = task.posterior.problem.size > max_dense_size
        needs_dense_metric = self.name in SAMPLERS and SAMPLERS[self.name].needs_dense_metric
        if is_large and (needs_dense_metric or options.metric == "dense"):
            return Unsupported(f"a dense metric, billiards and tempering support at most {max_dense_size:,} elements")
        if task.proposal:
            reason = "the spec defines a proposal, so Metropolis-Hastings uses it without adaptation"
        else:
            reason = f"{_describe_structure(task)}, so the posterior is sampled by Markov chains"
        element_count = memory.count_metric_elements(task) if is_large else memory.count_dense_elements(task)
        chain_count = options.chains or applicability.DEFAULT_CHAIN_COUNT
        draws_per_chain = options.draws or _DRAWS_PER_EFFECTIVE_DRAW * (options.ess or 0) / chain_count
        element_count += memory.count_draw_elements(task, chain_count, draws_per_chain)
        disk_bytes = memory.estimate_disk_bytes(task, chain_count * (options.draws or 0))
        return CostEstimate(reason, 0, memory.estimate_bytes(task, element_count), disk_bytes)

    @override
    def run(self, task: Task) -> Estimate:
        from bayescli.inference.sampling.estimate import estimate_by_sampling

        return estimate_by_sampling(task, self.name)


# The order matters: see the selection rule in `planner`.
METHODS: tuple[Method, ...] = (
    *(ClosedFormMethod(name) for name in GAUSSIAN_SOLVERS),
    SplittingMethod("splitting"),
    MatrixFreeNewtonMethod("gauss_newton_cg"),
    DenseNewtonMethod("gauss_newton"),
    *(MarkovChainMethod(name) for name in ("sampling", *SAMPLERS)),
)


def _describe_closed_form(task: Task) -> str:
    """Return the reason why a closed-form method applies to `task`."""
    match task.estimator.type:
        case "ML":
            reason = "the model is linear and the noise is Gaussian, so ML is the Gauss-Markov estimate"
        case "MCMC":
            reason = "the posterior is Gaussian, so its draws can be independent"
        case _:
            reason = "the model is linear and the noise and prior are Gaussian, so the posterior has a closed form"
    if not task.posterior.scale_coordinates.x.size:
        return reason
    treatment = "fixed at their marginal mode" if task.estimator.type == "MAP" else "integrated over"
    return f"{reason} given the unknown scales, which are {treatment}"


def _describe_structure(task: Task) -> str:
    """Return the reason why a general method is used for `task`."""
    return applicability.explain_missing_closed_form(task) or "it is a general method"


def _has_only_scalar_scales(task: Task) -> bool:
    """Return whether empirical Bayes can fix all unknown scales: they are few, and each scales a Gaussian term."""
    problem = task.posterior.problem
    scales = task.posterior.scale_coordinates
    if scales.x.size > MAX_MARGINAL_MODE_SCALES:
        return False
    return all(problem.unknowns[name].node in scales.declared for name in problem.hyperparameter_names)


def _is_splitting_preferred(task: Task, energy_terms: list[EnergyTerm]) -> bool:
    """Return whether splitting is faster or more reliable than Newton's method."""
    posterior = task.posterior
    is_convex = posterior.objective.is_proximable
    # Where a count is 0, a Poisson mean that no bound keeps positive may converge to 0, which stops Newton's method.
    has_zero_counts = any(
        potential.has_nonnegative_domain and not potential.strictly_positive_mask.all()
        for potential in list_potentials(energy_terms)
    )
    if has_zero_counts and is_convex and posterior.lower.min() < 0:
        return True
    if is_convex and applicability.list_embeddable_priors(task):
        return True
    max_smoothing_size = MAX_LOW_DIMENSIONAL_SIZE if is_convex else _MAX_NONCONVEX_SMOOTHING_SIZE
    return applicability.is_nonsmooth(task) and posterior.size > max_smoothing_size
