"""The tags and keys of checkpoint format 2, and the conversion of records to trees."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pytest

import bayescli.inference.sampling.selection  # noqa: F401 (it registers the records and the shared kernels)
from bayescli.checkpoint.serialisation import CODECS_BY_TAG, Stored, decode, encode, get_stored_fields, serialisable
from bayescli.checkpoint.store import FORMAT_VERSION
from bayescli.linalg.triangular import LowerTriangular
from bayescli.result import Check
from bayescli.solvers.mcmc import SAMPLERS
from bayescli.solvers.mcmc.kernel import ChainState

# Stored runs depend on these. A new tag is added here; any other change needs a new format and a migration.
HAMILTONIAN_KEYS = "target mean scale_matrix step_size max_depth transition_cost_ns transform"
FORMAT_2_KEYS = {
    "accumulator_snapshot": "draw_count stride retained_draws block_sums",
    "axis_sweep": "target axes",
    "block_jumps": "target indices block_starts option_counts centres widths",
    "block_sums": "centre block_length sums gram_matrices",
    "block_sweep": "target",
    "chain_state": "points energies step_count statistics",
    "chain_statistics": "accepted undefined_count divergences cost_ns kernel_totals",
    "componentwise_independence": "target indices centres widths",
    "diagonal_scale": "stds",
    "driver_position": "chain_state rng_state cost_ns",
    "frozen_models": "states checks",
    "image_sweep": "target row_count",
    "independence": "target proposal",
    "initialisation": "transformed_mask mixture centre findings is_at_modes",
    "kernel_cycle": "kernels step_counts",
    "latent_sweep": "target model pseudo_data proposal jump_probability step_size",
    "leapfrog_hmc": f"{HAMILTONIAN_KEYS} duration",
    "low_rank_scale": "stds basis inner",
    "mixture": "weights means scale_matrices student_fraction student_dof",
    "mode_findings": "checks impropriety_notes misfits has_unlisted_modes",
    "nuts": HAMILTONIAN_KEYS,
    "parallel_tempering": "target base betas means scale_matrices step_sizes excess_offsets modes",
    "pcn": "target mean scale_matrix angle",
    "random_walk": "target mixture scale jitter",
    "reflective_hmc": f"{HAMILTONIAN_KEYS} duration",
    "ridge": "index points probabilities squared_scores masses",
    "ridge_jumps": "target kernel ridges period thin",
    "run_entry": "label draws position",
    "sampling_setup": (
        "sampler parameterisation transformed_mask kernel initial_state thin budget_ns reason findings frozen_models"
    ),
    "sampling_snapshot": "setup position accumulator planned_draw_count ess_per_draw has_ended",
    "scale_sweep": "target mixture sweep",
    "sinh_arcsinh": "centre width skew power",
    "slice_sweep": "target scale_matrix",
    "split_hmc": HAMILTONIAN_KEYS,
    "stencil_sweep": "target",
    "value_entry": "label value",
    "warmup_journal": "entries",
}


def test_tags_and_keys_are_those_of_format_2():
    assert FORMAT_VERSION == 2
    for sampler in SAMPLERS.values():
        sampler.load()
    assert CODECS_BY_TAG.keys() == {*FORMAT_2_KEYS, "triangular_scale", "check", "pseudo_data"}
    for tag, keys in FORMAT_2_KEYS.items():
        fields = get_stored_fields(CODECS_BY_TAG[tag].record_type)
        assert {stored.key for stored in fields.values()} == set(keys.split()), tag
    assert encode(LowerTriangular(np.eye(1))) == {"@type": "triangular_scale", "matrix": np.eye(1)}
    check = {"@type": "check", "name": "ess", "passed": True, "message": "text", "figures": {"n": 1}, "code": "ess"}
    assert encode(Check("ess", True, "text", {"n": 1})) == check
    assert encode(decode(check)) == check


def test_format_does_not_depend_on_python_names(monkeypatch):
    monkeypatch.setattr("bayescli.checkpoint.serialisation.CODECS_BY_TAG", {})

    @serialisable("example")
    @dataclass
    class Renamed:
        renamed_field: Annotated[int, Stored("count")]
        later_field: Annotated[int, Stored("later")] = 7

    assert encode(Renamed(3)) == {"@type": "example", "count": 3, "later": 7}
    assert decode({"@type": "example", "count": 3}) == Renamed(3)
    with pytest.raises(ValueError, match="already registered"):
        serialisable("example")(Renamed)


def test_undeclared_type_or_field_is_rejected():
    @dataclass
    class Undeclared:
        count: int

    with pytest.raises(TypeError, match="serialisable"):
        encode([Undeclared(1)])
    with pytest.raises(TypeError, match="Stored"):
        get_stored_fields(Undeclared)


def test_references_stand_for_their_objects():
    target = object()
    tree = encode({"kernels": [target]}, {"target": target})
    assert tree == {"kernels": [{"@reference": "target"}]}
    assert decode(tree, {"target": "rebuilt"}) == {"kernels": ["rebuilt"]}


def test_only_noncontiguous_arrays_are_copied():
    state = ChainState(np.zeros((3, 2)), np.zeros(3))
    assert encode(state)["points"] is state.points
    assert encode(replace(state, points=state.points.T))["points"].flags.c_contiguous
