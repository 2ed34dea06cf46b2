"""Predictions of the memory and disk space that a task needs in addition to its loaded inputs.

Sizes are counts of float64 elements unless a name says bytes. The factors come from measured peaks, with which
`make bench JOBS=memory` compares the predictions.
"""

from dataclasses import replace

from bayescli.core.limits import BYTES_PER_ELEMENT, WORK_VECTOR_COUNT, count_retained_draws, uses_single_precision
from bayescli.graph import sort_topologically
from bayescli.inference.applicability import DEFAULT_CHAIN_COUNT, list_embeddable_priors
from bayescli.inference.task import Task

# The maximum size of the low-rank factor that gives the std of a large problem, and of that in a sampler's metric.
MAX_UNCERTAINTY_FACTOR_SIZE = 4e7
MAX_METRIC_FACTOR_SIZE = 1e7
# The correction of MAP's intervals holds at most this many draws, and this many values of all elements at all draws.
MAX_CORRECTION_DRAW_COUNT = 131_072
MAX_CORRECTION_VALUE_COUNT = 2_500_000

# SciPy, which most methods import, and the blocks of bounded size that the methods work in.
OVERHEAD_BYTES = 50e6
# Arrays as large as the data: their whitened copy, the prediction, the residual and a temporary.
_DATA_VECTOR_COUNT = 4
# Matrices as large as a requested covariance or resolution matrix: the matrix and the factors that it is formed from.
_RESULT_MATRIX_COUNT = 4
# Vectors of the Gaussian solver of a large linearised problem. The count lies between those of `cg` and `sparse`.
_LINEAR_SOLVER_VECTOR_COUNT = 130
# Vectors of each chain: its position, momentum and gradient, the ends of a trajectory, and their temporaries.
_CHAIN_VECTOR_COUNT = 30
# Vectors of each chain whose draws are thinned: the sums and the sums of squares of 32 blocks of draws.
_BLOCK_SUM_VECTOR_COUNT = 64
# Draws in double precision, with the copies that their moments and diagnostics make.
_STORED_DRAW_COPY_COUNT = 2.5
# Copies of the values that a correction holds: the values, their linearisation and their temporaries.
_CORRECTION_COPY_COUNT = 3
# The draws that a default CM retains, and the reported elements beyond which it exceeds a correction's default budget.
_DEFAULT_CM_DRAW_COUNT = 4000
_MAX_AFFORDABLE_CM_SIZE = 2000
# Vectors as large as a field whose kernel prior is embedded in a larger periodic one.
_EMBEDDED_FIELD_VECTOR_COUNT = 50
# Vectors as large as the unknowns, and as each split variable, that operator splitting holds.
_SPLITTING_VECTOR_COUNT = 10
# Vectors as large as the unknowns that Newton-CG holds.
_NEWTON_CG_VECTOR_COUNT = 30
# Copies of the graph's largest intermediate array: in a splitting method, and in one that takes derivatives.
_SPLITTING_GRAPH_COPY_COUNT = 2
_NEWTON_GRAPH_COPY_COUNT = 8
# Copies of a dense Hessian and of a dense Jacobian, with their factors.
_HESSIAN_COPY_COUNT = 10
_JACOBIAN_COPY_COUNT = 4


def estimate_bytes(task: Task, solver_element_count: float) -> float:
    """Return the bytes of a solver that holds `solver_element_count` elements, plus those of the results of `task`."""
    problem = task.posterior.problem
    element_count = (
        solver_element_count + WORK_VECTOR_COUNT / 2 * task.reported_size + _DATA_VECTOR_COUNT * problem.data_count
    )
    if task.estimator.requires_uncertainty(problem.size) and task.estimator.requires_covariance(problem.size):
        element_count += _RESULT_MATRIX_COUNT * problem.size**2
    if task.estimator.resolution is True:
        element_count += _RESULT_MATRIX_COUNT * problem.size**2
    return OVERHEAD_BYTES + BYTES_PER_ELEMENT * element_count


def count_correction_elements(task: Task) -> float:
    """Return the number of elements that the test and the correction of MAP's intervals may hold."""
    estimator = task.estimator
    size = task.posterior.problem.size
    if estimator.type != "MAP" or not (estimator.corrects_intervals and estimator.requires_uncertainty(size)):
        return 0
    value_count = min(MAX_CORRECTION_DRAW_COUNT * (size + task.reported_size), MAX_CORRECTION_VALUE_COUNT)
    weighted_element_count = _CORRECTION_COPY_COUNT * value_count
    if estimator.may_omit_intervals and task.reported_size > _MAX_AFFORDABLE_CM_SIZE:
        return weighted_element_count
    sampling_task = replace(task, estimator=estimator.create_mean_estimator("CM"))
    draws_per_chain = _DEFAULT_CM_DRAW_COUNT / DEFAULT_CHAIN_COUNT
    return max(weighted_element_count, count_draw_elements(sampling_task, DEFAULT_CHAIN_COUNT, draws_per_chain))


def estimate_disk_bytes(task: Task, draw_count: float) -> float:
    """Return the bytes that `draw_count` draws of MCMC take on disk: once in the checkpoint and once in the result."""
    if task.estimator.type != "MCMC":
        return 0
    return 2 * BYTES_PER_ELEMENT * draw_count * task.reported_size


def count_draw_elements(task: Task, chain_count: int, draws_per_chain: float) -> float:
    """Return the number of elements in the states and the retained draws of `chain_count` chains."""
    from bayescli.diagnostics.precision import compute_required_interval_ess

    interval_ess = compute_required_interval_ess(task.estimator.level, task.sampling_options.ess)
    row_size = chain_count * task.reported_size
    max_draws_per_chain = count_retained_draws(chain_count, task.reported_size, interval_ess)
    stored_element_count = min(max(draws_per_chain, interval_ess / chain_count), max_draws_per_chain) * row_size
    if uses_single_precision(chain_count, task.reported_size, interval_ess):
        return stored_element_count / 2 + (_CHAIN_VECTOR_COUNT + _BLOCK_SUM_VECTOR_COUNT) * row_size
    return _STORED_DRAW_COPY_COUNT * stored_element_count + _CHAIN_VECTOR_COUNT * row_size


def count_dense_elements(task: Task) -> float:
    """Return the number of elements that a method with a dense Jacobian and Hessian holds."""
    problem = task.posterior.problem
    hessian_element_count = _HESSIAN_COPY_COUNT * problem.size**2
    jacobian_element_count = _JACOBIAN_COPY_COUNT * problem.data_count * problem.size
    graph_element_count = _NEWTON_GRAPH_COPY_COUNT * _count_graph_elements(task)
    return hessian_element_count + jacobian_element_count + graph_element_count + _count_whitening_elements(task)


def count_splitting_elements(task: Task, split_size: int) -> float:
    """Return the number of elements that operator splitting holds, with `split_size` in all its split variables."""
    vector_element_count = _SPLITTING_VECTOR_COUNT * (split_size + task.posterior.size)
    graph_element_count = _SPLITTING_GRAPH_COPY_COUNT * _count_graph_elements(task)
    return vector_element_count + graph_element_count + _count_kernel_inverse_elements(task)


def count_matrix_free_elements(task: Task, jacobian_size: int) -> float:
    """Return the number of elements that Newton-CG holds, if its black-box Jacobians have `jacobian_size` entries."""
    posterior = task.posterior
    problem = posterior.problem
    element_count = _JACOBIAN_COPY_COUNT * jacobian_size + _NEWTON_CG_VECTOR_COUNT * problem.size
    element_count += _NEWTON_GRAPH_COPY_COUNT * _count_graph_elements(task)
    # Only an unbounded unknown with a single prior can do without the inverse of its kernel.
    if posterior.is_bounded or len(problem.priors) > len(problem.unknowns):
        inverse_element_count = _count_kernel_inverse_elements(task)
    else:
        noise_terms = [term for term in posterior.gaussian_terms if term in posterior.likelihood]
        inverse_element_count = sum(term.covariance.whitening_element_count for term in noise_terms)
    linearised_element_count = 0.0
    if task.estimator.requires_uncertainty(problem.size):
        linearised_element_count = _count_linearised_elements(task, MAX_UNCERTAINTY_FACTOR_SIZE)
    elif task.hyperparameters or task.estimator.resolution:
        linearised_element_count = _count_linearised_elements(task, 0)
    return element_count + inverse_element_count + linearised_element_count


def count_metric_elements(task: Task) -> float:
    """Return the number of elements that a sampler with a low-rank metric holds, without its chains."""
    return _count_linearised_elements(task, MAX_METRIC_FACTOR_SIZE) + _count_whitening_elements(task)


def _count_graph_elements(task: Task) -> int:
    """Return the size of the largest intermediate array in one evaluation of the posterior."""
    nodes = sort_topologically(task.posterior.x, *(term.node for term in task.posterior.terms))
    return max(node.size for node in nodes if node.value is None)


def _count_linearised_elements(task: Task, max_factor_size: float) -> float:
    """Return the number of elements for solving a large linearised problem, with a low-rank factor of bounded size."""
    problem = task.posterior.problem
    factor_size = 3 * problem.size * min(problem.data_count, problem.size)
    return _LINEAR_SOLVER_VECTOR_COUNT * problem.size + min(factor_size, max_factor_size)


def _count_whitening_elements(task: Task) -> float:
    """Return the number of elements in the factors of all covariances that must be factorised to be inverted."""
    return sum(term.covariance.whitening_element_count for term in task.posterior.gaussian_terms)


def _count_kernel_inverse_elements(task: Task) -> float:
    """Return the number of elements that a mode search needs to invert the kernels, which it embeds or factorises."""
    embedded_keys = [prior.term.key for prior in list_embeddable_priors(task)]
    element_count = 0.0
    for term in task.posterior.gaussian_terms:
        if term.key in embedded_keys:
            element_count += _EMBEDDED_FIELD_VECTOR_COUNT * term.mean.size
        else:
            element_count += term.covariance.whitening_element_count
    return element_count
