"""The predicted memory of a plan, compared with the traced peak.

`make bench JOBS=memory` measures entire processes, for every method and at larger sizes.
"""

import tracemalloc

import pytest
from benchmarks.memory import TOLERANCE_FACTOR, UNEVEN_MATERN, build_cases, build_matrix_spec, build_sampler_spec
from support.planning import load_run

from bayescli.inference import memory
from bayescli.workflows.in_memory import solve_in_memory

SPECS = {name: build_cases(0.04)[name] for name in ("diagonal", "transform", "dense, kernel", "sparse")}
SPECS |= {
    "splitting": build_cases(0.015)["splitting"],
    "bounded kernel": build_matrix_spec(1, [201, 10], UNEVEN_MATERN, "{type: MAP, spread: false}", "lower: 0"),
    "chains": build_sampler_spec(300, "pcn", 16, 600),
}


@pytest.mark.parametrize("name", SPECS)
def test_prediction_is_within_a_factor_of_the_traced_peak(workspace, monkeypatch, name):
    # Tracing does not count the libraries that are already imported.
    monkeypatch.setattr(memory, "OVERHEAD_BYTES", 0)
    run = load_run(workspace, SPECS[name])
    tracemalloc.start()
    try:
        solve_in_memory(run, with_metadata=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 / TOLERANCE_FACTOR < run.plans[0].cost.memory_bytes / peak_bytes < TOLERANCE_FACTOR
