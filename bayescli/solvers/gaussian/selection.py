"""The registry of linear-Gaussian solvers, their cost models, and the selection of the cheapest one.

Costs are in nanoseconds on two ordinary cores. Their coefficients need only be right to a small factor. In the
formulas, n is the number of unknown elements and m the number of data.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bayescli.core.limits import BYTES_PER_ELEMENT, fits_in_memory
from bayescli.geometry.domain import Domain
from bayescli.linalg.bases import Basis
from bayescli.linalg.operators import DenseOperator
from bayescli.posterior.system import LinearGaussianSystem
from bayescli.solvers.gaussian.base import GaussianSolver, Unsupported

# The import of SciPy, which the dense solver avoids on small systems.
_SCIPY_IMPORT_NS = 1e8
# An exact solver is preferred unless it takes more than this factor times the iterative solver's time plus a penalty
# of ten seconds, or of one second if only the mean is needed.
_INEXACT_COST_FACTOR = 3
_INEXACT_PENALTY_NS = 1e10
_INEXACT_MEAN_PENALTY_NS = 1e9
# The elements that a stochastic estimate of the std stores, for its probes and its exact solves on reduced grids.
_STD_ESTIMATE_ELEMENTS = 1.5e7
# In elements. Up to this size the dense solver forms every term's matrix, even a sparse one.
_MAX_ALWAYS_FORMED_SIZE = 300
# The dense solver is charged for at most this many factorisations, since it reuses a basis between scales.
_MAX_DENSE_FACTORISATIONS = 20
# Conjugate gradients over the unknowns are unsupported if whitening needs more stored elements than this.
_MAX_ITERATIVE_WHITENING_ELEMENTS = 1e9
# The number of iterations that one conjugate gradient solve is assumed to take.
_TYPICAL_ITERATION_COUNT = 60
# In elements. An axis no longer than this does not count toward the dimension of a grid.
_MAX_SHORT_AXIS_LENGTH = 3


@dataclass
class Workload:
    """What the caller will request from a solver, besides one mean."""

    needs_variances: bool = False
    # The number of solves at different scales.
    solve_count: float = 1
    draw_count: float = 0


@dataclass
class SolverCost:
    """The estimated time and memory that a solver needs for a workload."""

    # A lower-case clause that tells the user how the solver works.
    description: str
    cost_ns: float
    # The peak number of stored float64 elements.
    element_count: float
    is_exact: bool = True
    penalty_ns: float = 0

    @property
    def penalised_cost_ns(self) -> float:
        """The cost by which solvers are ranked. It favours exact solvers over iterative ones."""
        return self.cost_ns if self.is_exact else self.penalty_ns + _INEXACT_COST_FACTOR * self.cost_ns


def estimate_matvec_cost(system: LinearGaussianSystem) -> float:
    """Return the nanoseconds needed to apply each term's operator and covariance to one vector."""
    return sum(term.matrix.cost_ns + term.covariance.cost_ns for term in system.terms)


def _count_whitening_elements(system: LinearGaussianSystem) -> float:
    return sum(term.covariance.whitening_element_count for term in system.terms)


def _count_long_axes(domain: Domain) -> int:
    shape = domain.grid_shape
    if shape is None:
        return int(domain.points.shape[1])
    return sum(length > _MAX_SHORT_AXIS_LENGTH for length in shape)


def _estimate_diagonal_cost(
    system: LinearGaussianSystem, workload: Workload, cost_bound_ns: float
) -> SolverCost | Unsupported:
    if not system.is_diagonalised_by(Basis((system.size,))):
        return Unsupported("the forward model or a covariance couples the elements")
    cost_ns = 10 * system.size * (workload.solve_count + workload.draw_count)
    return SolverCost("the elements are independent", cost_ns, element_count=0)


def _estimate_transform_cost(
    system: LinearGaussianSystem, workload: Workload, cost_bound_ns: float
) -> SolverCost | Unsupported:
    if system.transform is None:
        return Unsupported(
            "no fast transform diagonalises both the forward model and the prior, or the noise std is not uniform, "
            "or some data are missing"
        )
    cost_ns = 100 * system.size + 20 * system.size * (workload.solve_count + workload.draw_count)
    return SolverCost(f"the {system.transform.name} transform diagonalises the precision", cost_ns, element_count=0)


def _estimate_dense_cost(
    system: LinearGaussianSystem, workload: Workload, cost_bound_ns: float
) -> SolverCost | Unsupported:
    n = system.size
    max_rank = min(n, system.row_count)
    whitening_element_count = _count_whitening_elements(system)
    formed_terms = [term for term in system.terms if term.max_nonzero_count > n**2 / 2 or n <= _MAX_ALWAYS_FORMED_SIZE]
    forming_ns = sum(
        min(term.matrix.shape) * term.matrix.cost_ns
        for term in formed_terms
        if not isinstance(term.matrix, DenseOperator)
    )
    gram_row_count = sum(term.target.size for term in formed_terms if not term.is_on_coordinates)
    factorisation_ns = max_rank * n * (gram_row_count + max_rank) / 100 + whitening_element_count**1.5 / 50
    factorisation_count = min(workload.solve_count, _MAX_DENSE_FACTORISATIONS)
    cost_ns = forming_ns + factorisation_ns * factorisation_count + workload.draw_count * n**2 / 30
    # A Cholesky factorisation needs less, and the QR of an ill-conditioned system more, which `solve_dense` checks.
    copy_count = 2 if workload.solve_count > 1 else 1
    element_count = copy_count * (system.row_count + max_rank) * n + whitening_element_count
    return SolverCost("one dense factorisation over the unknowns computes it", cost_ns, element_count)


def _estimate_data_space_cost(
    system: LinearGaussianSystem, workload: Workload, cost_bound_ns: float
) -> SolverCost | Unsupported:
    if not system.has_data_space_form:
        return Unsupported("it needs data, and for each unknown exactly one prior whose covariance can be applied")
    m = system.data_count
    matvec_ns = estimate_matvec_cost(system)
    pass_count = 2 if workload.needs_variances else 1
    forming_ns = m * matvec_ns * pass_count
    factorisation_ns = m**3 / 100 * (workload.solve_count + 1)
    drawing_ns = workload.draw_count * (2 * matvec_ns + m**2 / 15)
    cost_ns = forming_ns + factorisation_ns + drawing_ns + 1e5
    copy_count = 3 if workload.solve_count > 1 else 2
    return SolverCost("one dense factorisation over the data computes it", cost_ns, copy_count * m**2 + 2**22)


def _estimate_iterative_cost(
    system: LinearGaussianSystem, workload: Workload, cost_bound_ns: float
) -> SolverCost | Unsupported:
    if not system.terms or (
        _count_whitening_elements(system) > _MAX_ITERATIVE_WHITENING_ELEMENTS and not system.needs_data_space
    ):
        return Unsupported("a large kernel must be the only prior of its unknown")
    variance_solve_count = 250 if workload.needs_variances else 0
    linear_solve_count = 3 + 6 * workload.solve_count + variance_solve_count + workload.draw_count
    cost_ns = _TYPICAL_ITERATION_COUNT * linear_solve_count * (estimate_matvec_cost(system) + 20 * system.size)
    element_count: float = 30 * (system.size + system.data_count)
    if workload.needs_variances:
        element_count += _STD_ESTIMATE_ELEMENTS
    is_mean_only = workload == Workload()
    return SolverCost(
        "preconditioned conjugate gradients compute it",
        cost_ns,
        element_count,
        is_exact=False,
        penalty_ns=_INEXACT_MEAN_PENALTY_NS if is_mean_only else _INEXACT_PENALTY_NS,
    )


def _estimate_sparse_cost(
    system: LinearGaussianSystem, workload: Workload, cost_bound_ns: float
) -> SolverCost | Unsupported:
    n = system.size
    nonzero_count = sum(term.max_nonzero_count for term in system.terms)
    max_nonzero_count = max(150 * n, min(3e7, n**2 / 10), 1e6)
    if not system.terms or nonzero_count > max_nonzero_count:
        return Unsupported("the precision is not sparse")
    description = "a sparse Cholesky factorisation computes it"
    assembly_ns = _SCIPY_IMPORT_NS + 30 * nonzero_count
    # Ordering the matrix is itself expensive, so a first estimate uses the size of a separator of the grid.
    dimension = max(_count_long_axes(domain) for domain in system.domains) or 1
    separator_size = n ** (1 - 1 / dimension)
    initial = SolverCost(description, assembly_ns + 500 * n + separator_size**3 / 10, 40 * n + 8 * separator_size**2)
    if initial.cost_ns > cost_bound_ns or not fits_in_memory(BYTES_PER_ELEMENT * initial.element_count):
        return initial
    bandwidth = system.narrow_bandwidth
    if bandwidth:
        factorisation_count = workload.solve_count + (4 if workload.needs_variances else 0)
        row_ns = (bandwidth**2 / 20 + 300) * factorisation_count + (bandwidth + 30) * workload.draw_count
        element_count = 4 * n * bandwidth + 10 * nonzero_count
        return SolverCost("a banded Cholesky factorisation computes it", assembly_ns + n * row_ns, element_count)
    dissection = system.dissection
    factorisation_count = workload.solve_count + (1 if workload.needs_variances else 0)
    cost_ns = initial.cost_ns + 4000 * n + dissection.cost_ns * factorisation_count + workload.draw_count * 200 * n
    return SolverCost(description, cost_ns, dissection.element_count + 10 * nonzero_count)


def _load_diagonal_solver() -> type[GaussianSolver]:
    from bayescli.solvers.gaussian.spectral import DiagonalSolver

    return DiagonalSolver


def _load_transform_solver() -> type[GaussianSolver]:
    from bayescli.solvers.gaussian.spectral import TransformSolver

    return TransformSolver


def _load_dense_solver() -> type[GaussianSolver]:
    from bayescli.solvers.gaussian.dense import DenseSolver

    return DenseSolver


def _load_data_space_solver() -> type[GaussianSolver]:
    from bayescli.solvers.gaussian.data_space import DataSpaceSolver

    return DataSpaceSolver


def _load_iterative_solver() -> type[GaussianSolver]:
    from bayescli.solvers.gaussian.iterative import IterativeSolver

    return IterativeSolver


def _load_sparse_solver() -> type[GaussianSolver]:
    from bayescli.solvers.gaussian.sparse import SparseSolver

    return SparseSolver


@dataclass(frozen=True)
class SolverEntry:
    """A registered solver, whose cost can be estimated without importing its implementation."""

    # Maps (system, workload, cost bound in ns) to the cost. An estimate above the bound need not be accurate.
    estimate_cost: Callable[[LinearGaussianSystem, Workload, float], SolverCost | Unsupported]
    load_class: Callable[[], type[GaussianSolver]]


# The keys are values of `method` in a spec. Of two solvers with equal costs, the earlier one is selected.
GAUSSIAN_SOLVERS = {
    "diagonal": SolverEntry(_estimate_diagonal_cost, _load_diagonal_solver),
    "transform": SolverEntry(_estimate_transform_cost, _load_transform_solver),
    "dense": SolverEntry(_estimate_dense_cost, _load_dense_solver),
    "data_space": SolverEntry(_estimate_data_space_cost, _load_data_space_solver),
    "cg": SolverEntry(_estimate_iterative_cost, _load_iterative_solver),
    "sparse": SolverEntry(_estimate_sparse_cost, _load_sparse_solver),
}


@dataclass(frozen=True)
class SolverChoice:
    """The solver that `select_solver` chose, with its estimated cost."""

    name: str
    cost: SolverCost

    def load_class(self) -> type[GaussianSolver]:
        """Import and return the solver's class."""
        return GAUSSIAN_SOLVERS[self.name].load_class()


def select_solver(
    system: LinearGaussianSystem, workload: Workload, *, exact_only: bool = False, max_cost_ns: float = math.inf
) -> SolverChoice | None:
    """Return the cheapest applicable solver that fits in memory, or None if none costs less than `max_cost_ns`.

    Iterative solvers compete with their penalised cost, unless `exact_only` excludes them.
    """
    best = None
    cost_bound_ns = max_cost_ns
    for name, entry in GAUSSIAN_SOLVERS.items():
        cost = entry.estimate_cost(system, workload, cost_bound_ns)
        if isinstance(cost, Unsupported) or (exact_only and not cost.is_exact):
            continue
        if cost.penalised_cost_ns < cost_bound_ns and fits_in_memory(BYTES_PER_ELEMENT * cost.element_count):
            best = SolverChoice(name, cost)
            cost_bound_ns = cost.penalised_cost_ns
    return best


def require_solver(system: LinearGaussianSystem, workload: Workload) -> SolverChoice:
    """Return the result of `select_solver`, or raise MemoryError if no solver fits in memory."""
    choice = select_solver(system, workload)
    if choice is None:
        raise MemoryError
    return choice


def select_exact_or_iterative(
    system: LinearGaussianSystem, workload: Workload, max_exact_cost_ns: float
) -> type[GaussianSolver]:
    """Return the cheapest exact solver below `max_exact_cost_ns`, or else conjugate gradients."""
    choice = select_solver(system, workload, exact_only=True, max_cost_ns=max_exact_cost_ns)
    return _load_iterative_solver() if choice is None else choice.load_class()
