"""Upgrades of checkpoints from format 1, which stored Python class and attribute names, to format 2.

This module works on trees alone and imports no record type, so its names describe the two formats and must not follow
later changes to the code. A tree that does not have the expected layout raises `KeyError`, `TypeError` or `ValueError`.
"""

from bayescli.checkpoint.serialisation import REFERENCE_KEY, TYPE_KEY, Tree

_HAMILTONIAN_KEYS = {
    "root": "scale_matrix",
    "step": "step_size",
    "depth": "max_depth",
    "usual_work": "transition_cost_ns",
    "warp": "transform",
    "length": "duration",
}
# For each class of format 1: its tag in format 2, and the keys of those fields whose names differ.
FORMAT_1_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "Axes": ("diagonal_scale", {}),
    "Lower": ("triangular_scale", {}),
    "Subspace": ("low_rank_scale", {"vectors": "basis"}),
    "Mixture": ("mixture", {"roots": "scale_matrices", "heavy": "student_fraction", "dof": "student_dof"}),
    "Warp": ("sinh_arcsinh", {}),
    "Cycle": ("kernel_cycle", {"lengths": "step_counts"}),
    "RandomWalk": ("random_walk", {"shape": "mixture"}),
    "Independence": ("independence", {}),
    "Flips": ("componentwise_independence", {"places": "indices"}),
    "CrankNicolson": ("pcn", {"root": "scale_matrix"}),
    "SliceSweep": ("slice_sweep", {"root": "scale_matrix"}),
    "WholeSweep": ("block_sweep", {}),
    "ImageSweep": ("image_sweep", {"rows": "row_count"}),
    "LineSweep": ("stencil_sweep", {}),
    "AxisSweep": ("axis_sweep", {}),
    "QuarterTurn": ("split_hmc", _HAMILTONIAN_KEYS),
    "Leapfrog": ("leapfrog_hmc", _HAMILTONIAN_KEYS),
    "Billiards": ("reflective_hmc", _HAMILTONIAN_KEYS),
    "Nuts": ("nuts", _HAMILTONIAN_KEYS),
    "Ladder": ("parallel_tempering", {"roots": "scale_matrices", "scales": "step_sizes", "shifts": "excess_offsets"}),
}
_STATISTICS_KEYS = {
    "accepted": "accepted",
    "undefined": "undefined_count",
    "divergences": "divergences",
    "work": "cost_ns",
}
_KERNEL_TOTAL_KEYS = {"walks": "walk_acceptance", "rejected": "swap_rejection", "stones": "stepping_stones"}
# Format 1 stored notes as text. Each gets the code of the first phrase here that it contains.
_NOTE_CODES = {
    "the fit is poor": "poor_fit",
    "the fit is closer": "overfit",
    "the problem is ill-posed": "ill_posed",
    "no std is given": "no_std",
    "no resolution is given": "no_resolution",
    "equally good": "equivalent_mode",
    "of some weight": "secondary_mode",
    "its tails are heavy": "heavy_tails",
    "strictly, the posterior is improper": "improper_region",
    "the data cannot tell": "noise_unresolved",
    "the model does not hold exactly": "model_error",
    "of the proposals were accepted": "acceptance_rate",
    "is left out": "prediction_omitted",
    "doubtful": "laplace_inaccurate",
    "exact spread": "laplace_inaccurate",
}
# The only other note of format 1 is that counts are not integers.
_DEFAULT_NOTE_CODE = "suspicious_data"


def upgrade_chain_state(state: Tree) -> Tree:
    """Convert the state in a `state.npz` of format 1. Arrays, and so all draws, are passed on unchanged."""
    if "journal" in state:
        return _create_record("warmup_journal", entries=list(map(_upgrade_journal_entry, state["journal"])))
    return _create_record(
        "sampling_snapshot",
        setup=None if state["setup"] is None else _upgrade_setup(state["setup"]),
        position=_upgrade_position(state["position"]),
        accumulator=_upgrade_accumulator(state["tally"]),
        planned_draw_count=state["length"],
        ess_per_draw=state["reached"],
        has_ended=state["ended"],
    )


def upgrade_partial_work(work: dict[str, Tree]) -> dict[str, Tree]:
    """Convert the work in a `partial.npz` of format 1. Only the finished problems of `each` have a new layout."""
    if "each" not in work:
        return work
    return work | {"each": {"arrays": work["each"]["arrays"], "parts": list(map(_upgrade_part, work["each"]["parts"]))}}


def _create_record(tag: str, **fields: Tree) -> Tree:
    return {TYPE_KEY: tag} | fields


def _upgrade_object(tree: Tree) -> Tree:
    """Convert a stored kernel, or any of its parts."""
    if isinstance(tree, list):
        return list(map(_upgrade_object, tree))
    if not isinstance(tree, dict):
        return tree
    if "named" in tree:
        return {REFERENCE_KEY: tree["named"]}
    tag, new_keys = FORMAT_1_CLASSES[tree["kind"]]
    fields = {new_keys.get(key, key): _upgrade_object(value) for key, value in tree["fields"].items()}
    return _create_record(tag, **fields)


def _upgrade_chains(chains: Tree) -> Tree:
    fields = chains["fields"]
    counts = fields["counts"]
    statistics = _create_record(
        "chain_statistics",
        **{new_key: counts[key] for key, new_key in _STATISTICS_KEYS.items() if key in counts},
        kernel_totals={new_key: counts[key] for key, new_key in _KERNEL_TOTAL_KEYS.items() if key in counts},
    )
    return _create_record(
        "chain_state",
        points=fields["points"],
        energies=fields["energies"],
        step_count=fields["steps"],
        statistics=statistics,
    )


def _upgrade_position(position: Tree) -> Tree:
    return _create_record(
        "driver_position",
        chain_state=_upgrade_chains(position["chains"]),
        rng_state=position["rng"],
        cost_ns=position["work"],
    )


def _upgrade_accumulator(accumulator: Tree) -> Tree:
    sums = accumulator["sums"]
    block_sums = None
    if sums:
        block_sums = _create_record(
            "block_sums",
            centre=sums["centre"],
            block_length=sums["block"],
            sums=sums["blocks"],
            gram_matrices=sums["grams"],
        )
    return _create_record(
        "accumulator_snapshot",
        draw_count=accumulator["length"],
        stride=accumulator["stride"],
        retained_draws=accumulator["kept"],
        block_sums=block_sums,
    )


def _upgrade_journal_entry(entry: Tree) -> Tree:
    kind, _, details = entry["tag"].partition(" ")
    if kind == "models":
        return _create_record("value_entry", label="models", value=_upgrade_models(entry["value"]))
    if kind == "survey":
        value = entry["value"]
        initialisation = _create_record(
            "initialisation",
            transformed_mask=value["near"],
            mixture=_upgrade_object(value["mixture"]),
            centre=value["centre"],
            findings=_upgrade_findings(value),
        )
        return _create_record("value_entry", label=f"initialisation {details}", value=initialisation)
    label = f"{FORMAT_1_CLASSES[kind][0]} {details}"
    return _create_record("run_entry", label=label, draws=entry["draws"], position=_upgrade_position(entry))


def _upgrade_setup(setup: Tree) -> Tree:
    return _create_record(
        "sampling_setup",
        sampler=setup["sampler"],
        parameterisation=setup["view"],
        transformed_mask=setup["near"],
        kernel=_upgrade_object(setup["kernel"]),
        initial_state=_upgrade_chains(setup["chains"]),
        thin=setup["thin"],
        budget_ns=setup["budget"],
        reason=setup["how"],
        findings=_upgrade_findings(setup),
        frozen_models=_upgrade_models(setup["models"]) if "models" in setup else None,
    )


def _upgrade_findings(tree: Tree) -> Tree:
    checks = [_create_record("check", **_add_check_code(check)) for check in tree["checks"]]
    return _create_record("mode_findings", checks=checks, impropriety_notes=tree["notes"], misfits=tree.get("misfits"))


def _upgrade_models(models: Tree) -> Tree:
    checks = [_create_record("check", **_add_check_code(check)) for check in models["checks"]]
    return _create_record("frozen_models", states=models["states"], checks=checks)


def _add_check_code(check: Tree) -> Tree:
    return check | {"code": check["name"]}


def _upgrade_part(part: Tree) -> Tree:
    """Convert a group of finished problems of `each`."""
    is_individual = any(method["reason"] == "each is solved alone" for method in part["methods"].values())
    return {
        "rows": part["rows"],
        "samples": part["samples"],
        "methods": part["methods"],
        "checks": [(estimate, _add_check_code(check)) for estimate, check in part["checks"]],
        # Problems that were solved in a batch had a label in place of a message.
        "notes": [
            (estimate, _find_note_code(text), text if is_individual else "", rows)
            for estimate, text, rows in part["notes"]
        ],
        "file_entries": part["file_entries"],
        "is_individual": is_individual,
    }


def _find_note_code(text: str) -> str:
    return next((code for phrase, code in _NOTE_CODES.items() if phrase in text), _DEFAULT_NOTE_CODE)
