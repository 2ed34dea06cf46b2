"""The hint of the check `unique` on inputs with a large offset."""

import numpy as np
import pytest
from support import make_formula_model, make_gaussian


@pytest.mark.parametrize("offset", [0, 2450000])
def test_failed_uniqueness_check_names_an_offset_only_if_there_is_one(workspace, offset):
    times = offset + np.arange(6.0)
    spec = {
        "inputs": {"t": times},
        "data": 2 * times,
        "unknowns": {"a": {"start": 1}, "b": {"start": 1}},
        "forward": make_formula_model("a * b * t"),
        "noise": make_gaussian(std=1),
        "estimator": "ML",
    }
    checks = workspace.solve(spec, exit_code=3).summary["checks"]
    (message,) = (check["message"] for check in checks if check["name"] == "unique")
    assert ("large offset" in message) == bool(offset)
