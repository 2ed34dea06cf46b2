"""The upgrade of the work that `max_time` leaves in format 1. Chains are tested on stored runs, in test_format_1.py."""

import numpy as np
import pytest

from bayescli.checkpoint.migration import upgrade_partial_work
from bayescli.result import Check, NoteCode
from bayescli.workflows.aggregation import ResultChunk

ROWS = np.array([1])
ARRAYS = {"f_CM": np.array([np.nan, 2.0])}


def upgrade_chunk(reason, note):
    part = {
        "rows": ROWS,
        "arrays": {},
        "samples": {"f": np.ones((2, 8))},
        "methods": {"CM": {"method": "metropolis", "reason": reason}},
        "checks": [["CM", {"name": "ess", "passed": False, "message": "too few draws", "figures": {"ess_min": 3}}]],
        "notes": [["CM", note, ROWS]],
        "file_entries": ["g.npy"],
    }
    (tree,) = upgrade_partial_work({"each": {"arrays": ARRAYS, "parts": [part]}})["each"]["parts"]
    return ResultChunk.from_tree(tree, ARRAYS)


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("the fit is poor: chi-squared is 50.0 where 3 is expected.", NoteCode.POOR_FIT),
        ("the std of f is doubtful: its tails are heavy (Pareto k is 0.60). Use its limits.", NoteCode.HEAVY_TAILS),
        ("strictly, the posterior is improper: far along f its density levels off", NoteCode.IMPROPER_REGION),
    ],
)
def test_individual_problem_keeps_its_draws_checks_and_notes(message, code):
    chunk = upgrade_chunk("each is solved alone", message)
    assert chunk.is_individual
    assert chunk.arrays["f_CM"] == [2]
    assert chunk.samples["f"].shape == (2, 8)
    assert chunk.checks == [("CM", Check("ess", False, "too few draws", {"ess_min": 3}))]
    assert [(note.code, note.message) for note in chunk.notes] == [(code, message)]


def test_label_of_a_batched_note_becomes_its_code():
    chunk = upgrade_chunk("the problems descend together", "the std and limits are doubtful")
    assert not chunk.is_individual
    assert [(note.code, note.message) for note in chunk.notes] == [(NoteCode.LAPLACE_INACCURATE, "")]


def test_search_points_and_approximation_errors_are_unchanged():
    work = {"MAP smooth 2": np.zeros(2), "approximation_error": [np.zeros((4, 3))]}
    assert upgrade_partial_work(work) is work
