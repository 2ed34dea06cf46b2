"""Queries on the structure of a stored result: its quantities, their keys in estimates.npz, and its problem axis."""

from dataclasses import fields

from bayescli.core.arrays import Array
from bayescli.output.keys import format_marginal_key
from bayescli.output.stored_result import Results
from bayescli.result import Marginal

# The fields of `Marginal` that have the same shape as the quantity.
ELEMENTWISE_FIELDS = [field.name for field in fields(Marginal) if field.name != "covariance"]


def list_unknown_names(results: Results) -> list[str]:
    """Return the names of the unknowns. A spec that declares none has the single unknown `f`."""
    unknowns = results.summary["spec"].get("unknowns")
    return list(unknowns) if unknowns else ["f"]


def list_observation_suffixes(results: Results) -> list[str]:
    """Return the suffix of each observation's keys: `_0`, `_1`, ... under `observations`, and otherwise "".

    The list is empty if the spec has no data.
    """
    spec = results.summary["spec"]
    if spec.get("observations"):
        return [f"_{index}" for index in range(len(spec["observations"]))]
    return [""] if "forward" in spec else []


def find_quantity_keys(results: Results) -> dict[str, dict[str, dict[str, str]]]:
    """Return `keys[quantity][estimator][field]` for every elementwise field of `Marginal` in estimates.npz."""
    prediction_names = [
        name + suffix for suffix in list_observation_suffixes(results) for name in ("predict", "predict_data")
    ]
    quantity_keys: dict[str, dict[str, dict[str, str]]] = {}
    for name in [*list_unknown_names(results), *results.summary["spec"].get("derived", {}), *prediction_names]:
        for estimator in results.summary["estimates"]:
            keys = {field: format_marginal_key(name, estimator, field) for field in ELEMENTWISE_FIELDS}
            if keys["value"] in results.estimates:
                stored_keys = {field: key for field, key in keys.items() if key in results.estimates}
                quantity_keys.setdefault(name, {})[estimator] = stored_keys
    return quantity_keys


def get_trusted_mask(results: Results) -> Array | None:
    """Return whether each problem of `each` passed its checks, or None if the spec has no `each`."""
    return results["trusted"] if results.summary["spec"].get("each") else None


def has_problem_axis(results: Results, key: str) -> bool:
    """Return whether the first axis of the array `key` indexes the problems of `each`."""
    return get_trusted_mask(results) is not None and not key.endswith(("_extent", "_inside"))
