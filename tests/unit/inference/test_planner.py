"""The selection rule of the planner, and the order in which it applies stages."""

from dataclasses import dataclass

import pytest
from support import make_gaussian
from support.planning import load_plan

from bayescli.core.errors import SpecError
from bayescli.inference import planner
from bayescli.inference.base import CostEstimate
from bayescli.result import Estimate
from bayescli.solvers.gaussian.base import Unsupported

EXCESSIVE_BYTES = 1e20
SPEC = {"data": [1, 2], "forward": "identity", "noise": make_gaussian(std=1), "estimator": "ML"}


@dataclass
class FakeMethod:
    """A method with a fixed cost. It is unsupported if `cost_ns` is None."""

    name: str
    cost_ns: float | None
    memory_bytes: float = 1
    is_general: bool = False
    estimator_types = ("ML",)

    def estimate_cost(self, task, cost_bound):
        """Return the fixed cost."""
        if self.cost_ns is None:
            return Unsupported("it is a fake")
        return CostEstimate("it is a fake", self.cost_ns, self.memory_bytes)

    def run(self, task):
        """Return an empty estimate with an empty trace."""
        return Estimate({}, diagnostics={"trace": []})


@dataclass
class FakeStage:
    """A stage that adds its name to the trace of the estimate."""

    name: str
    is_enabled: bool = True

    def is_applicable(self, task, method):
        """Return `is_enabled`."""
        return self.is_enabled

    def run(self, task, solve):
        """Solve `task` unchanged."""
        estimate = solve(task)
        estimate.diagnostics["trace"].insert(0, self.name)
        return estimate


@pytest.fixture
def task(workspace):
    """A small ML task."""
    return load_plan(workspace, SPEC).task


@pytest.mark.parametrize(
    "methods",
    [
        [FakeMethod("slow", 2), FakeMethod("expected", 1), FakeMethod("general", 0, is_general=True)],
        [FakeMethod("expected", 1), FakeMethod("tied", 1)],
        [FakeMethod("large", 1, EXCESSIVE_BYTES), FakeMethod("expected", 2)],
        [
            FakeMethod("unsupported", None),
            FakeMethod("expected", 1, is_general=True),
            FakeMethod("later", 0, is_general=True),
        ],
    ],
    ids=["fastest", "tie", "memory", "first general"],
)
def test_selection_rule(task, monkeypatch, methods):
    monkeypatch.setattr(planner, "METHODS", methods)
    assert planner.create_plan(task).method.name == "expected"


def test_closed_form_that_exceeds_memory_is_not_replaced_by_a_general_method(task, monkeypatch):
    methods = [FakeMethod("large", 1, EXCESSIVE_BYTES), FakeMethod("general", 0, is_general=True)]
    monkeypatch.setattr(planner, "METHODS", methods)
    with pytest.raises(SpecError, match="the method large needs"):
        planner.create_plan(task)


def test_applicable_stages_are_nested_in_order(task, monkeypatch):
    monkeypatch.setattr(planner, "METHODS", [FakeMethod("method", 1)])
    monkeypatch.setattr(planner, "STAGES", (FakeStage("outer"), FakeStage("skipped", False), FakeStage("inner")))
    assert planner.create_plan(task).run().diagnostics["trace"] == ["outer", "inner"]
