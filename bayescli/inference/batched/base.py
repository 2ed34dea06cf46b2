"""The result of a batched solve, and the evaluation of expressions for many problems at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bayescli.core.arrays import Array, iter_blocks, squeeze_shape
from bayescli.covariance.base import DiagonalCovariance
from bayescli.distributions.terms import GaussianTerm
from bayescli.graph import Node, Program, find_variables
from bayescli.inference.summaries.autocorrelation import (
    MIN_VARIANCE_FRACTION,
    is_autocorrelation_testable,
    measure_autocorrelation,
)
from bayescli.inference.summaries.checks import is_poor_fit
from bayescli.inference.task import Task
from bayescli.problem import ProblemStack
from bayescli.result import Estimate, NoteCode

# Problems are processed in blocks whose largest intermediate array has about this many elements, and so stays in cache.
BLOCK_ELEMENT_COUNT = 2**17


@dataclass
class BatchSolution:
    """The estimate of the problems with the indices `rows`. Every array has these problems on its first axis."""

    rows: Array
    estimate: Estimate
    is_reliable: Array
    # The `IntervalMethod` of each problem, as an array of objects.
    interval_methods: Array
    # One number for each problem, by its key in the results without the prefix of the estimate.
    scalars: dict[str, Array] = field(default_factory=dict)
    # For each note, the mask of the problems that it applies to.
    notes: dict[NoteCode, Array] = field(default_factory=dict)
    # The number of problems that should also be solved individually, as a check.
    audit_count: int = 1
    # Positive for a problem that may have a better mode, and greatest for the most suspect one.
    suspicion_scores: Array | float = 0

    def check_fit(self, misfits: Array, expected: Array | float) -> None:
        """Record the chi-squared `misfits`, and note those that are significantly above `expected`."""
        self.scalars["chi_squared"] = misfits
        self.notes[NoteCode.POOR_FIT] = is_poor_fit(misfits, expected)

    def check_autocorrelation(self, stack: ProblemStack, task: Task, signal_fractions: Array | float) -> None:
        """Note the problems whose residuals under independent Gaussian noise are autocorrelated along an axis."""
        is_noted = np.zeros(len(self.rows), bool)
        pilot_observations = task.posterior.problem.observations
        values = {name: self.estimate.marginals[name].value for name in stack.problem.unknowns}
        for observation, pilot in zip(stack.problem.observations, pilot_observations, strict=True):
            term = observation.term
            if not (isinstance(term, GaussianTerm) and isinstance(term.covariance, DiagonalCovariance)):
                continue
            if not is_autocorrelation_testable(pilot) or term.node.size != observation.data.size:
                continue
            (residuals,) = evaluate_rows(stack, [term.whitened], self.rows, values)
            # A missing datum has a residual of exactly 0.
            residuals = np.where(residuals == 0, np.nan, residuals).reshape(-1, *squeeze_shape(observation.data.shape))
            is_significant = measure_autocorrelation(residuals, signal_fractions, is_symmetric=True)[1].any(axis=1)
            if not pilot.term.hyperparameters:
                mean_squares = np.nansum(np.square(residuals).reshape(len(residuals), -1), axis=1) / pilot.data_count
                is_significant &= mean_squares >= MIN_VARIANCE_FRACTION
            is_noted |= is_significant
        self.notes[NoteCode.AUTOCORRELATED_RESIDUALS] = is_noted


def evaluate_rows(
    stack: ProblemStack, nodes: Sequence[Node], rows: Array, values: Mapping[str, Array] = {}
) -> list[Array]:
    """Evaluate `nodes` for each problem in `rows`. `values` holds any unknowns that they need, by name and problem."""
    if not nodes:
        return []
    program = Program([stack.row, *(stack.problem.unknowns[name].node for name in values)], nodes)
    return evaluate_in_blocks(program, rows.astype(float), *values.values())


def evaluate_in_blocks(program: Program, *arguments: Array) -> list[Array]:
    """Call `program` on blocks of the first axis of `arguments`, and concatenate each of its outputs."""
    spans = iter_blocks(len(arguments[0]), program.max_array_size, BLOCK_ELEMENT_COUNT)
    block_outputs = [program(*(argument[span] for argument in arguments)) for span in spans]
    return [np.concatenate(outputs) for outputs in zip(*block_outputs, strict=True)]


def count_data(stack: ProblemStack, rows: Array) -> Array:
    """Return the number of data that are not missing, for each problem in `rows`."""
    observations = stack.problem.observations
    data_nodes = [observation.stacked_nodes[0] for observation in observations if observation.stacked_nodes]
    counts = np.full(len(rows), stack.problem.data_count)
    for data in evaluate_rows(stack, data_nodes, rows):
        counts -= np.isnan(data).reshape(len(rows), -1).sum(axis=1)
    return counts


def evaluate_outputs(
    stack: ProblemStack, rows: Array, values: Mapping[str, Array]
) -> tuple[dict[str, Array], list[Array]]:
    """Return the reported quantities by name, and the prediction of each observation, at the unknowns' `values`."""
    quantities = stack.problem.quantities
    outputs = [*quantities.values(), *(observation.prediction for observation in stack.problem.observations)]
    arrays = evaluate_rows(stack, [output.node for output in outputs], rows, values)
    masked = [output.mask_missing(array) for output, array in zip(outputs, arrays, strict=True)]
    return dict(zip(quantities, masked, strict=False)), masked[len(quantities) :]


def depends_on_row(stack: ProblemStack, *nodes: Node) -> bool:
    """Return whether any of `nodes` differs between the problems."""
    return stack.row in find_variables(*nodes)
