"""Aggregation under `each` reads the codes of notes and checks, never their messages."""

import numpy as np
import pytest

from bayescli.result import Check, Estimate, Marginal, Note, NoteCode, Result
from bayescli.workflows.aggregation import ResultAggregator, ResultChunk


def make_result(value, prediction=1.0, notes=(), checks=()):
    """Return the result of one problem with a scalar ML estimate."""
    estimate = Estimate(
        {"f": Marginal(np.array(value), std=np.array(0.1))},
        predictions=[np.array([prediction])],
        diagnostics={"method": "newton", "level": 0.95},
        checks=list(checks),
        notes=list(notes),
    )
    return Result(None, {"ML": estimate}, {}, [None], False, {}, {}, set())


@pytest.mark.parametrize(
    ("code", "prediction", "expected"),
    [(NoteCode.EQUIVALENT_MODE, 1, True), (NoteCode.EQUIVALENT_MODE, 2, False), (NoteCode.SECONDARY_MODE, 1, False)],
)
def test_different_mode_agrees_only_if_it_is_equivalent_and_predicts_the_same(code, prediction, expected):
    chunk = ResultChunk.from_individual(0, make_result(1.0))
    reference = ResultChunk.from_individual(0, make_result(-1.0, prediction, [Note(code, "any text")]))
    assert chunk.agrees_with(reference) == expected


def test_notes_and_checks_are_merged_by_code_and_survive_a_checkpoint():
    results = [
        make_result(1.0),
        make_result(2.0, notes=[Note(NoteCode.POOR_FIT, "first text.")]),
        make_result(3.0, notes=[Note(NoteCode.POOR_FIT, "second text.")], checks=[Check("a", False, "b", code="c")]),
    ]
    aggregator = ResultAggregator(len(results))
    for index, result in enumerate(results):
        aggregator.add(ResultChunk.from_individual(index, result))
    restored_aggregator = ResultAggregator(len(results))
    restored_aggregator.restore(aggregator.to_tree())
    merged_result = restored_aggregator.build_result(results[0], seconds=0)
    estimate = merged_result.estimates["ML"]
    expected_message = "the fit is poor in 2 of 3 problems (1, 2). In problem 1, first text."
    assert estimate.notes == [Note(NoteCode.POOR_FIT, expected_message)]
    assert [(check.name, check.code, check.passed) for check in estimate.checks] == [("a", "c", False)]
    assert estimate.diagnostics["solved_alone"] == 3
    assert merged_result.trusted_mask.tolist() == [True, True, False]
    assert merged_result.named_arrays["f_ML"].tolist() == [1, 2, 3]
