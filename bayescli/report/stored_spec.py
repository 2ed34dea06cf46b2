"""Evaluation of parts of a result's spec from the result directory only, without reading files or building models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.output.stored_files import ResultFileStore
from bayescli.output.stored_result import Results
from bayescli.settings import FileArray
from bayescli.spec.document import Document
from bayescli.spec.schema import Spec, validate_spec
from bayescli.spec.scope import Scope


def build_document(results: Results) -> Document:
    """Return the resolved spec in the summary as a document."""
    return Document(Path("spec"), results.summary["spec"])


def get_observation_settings(spec: dict[str, Any], observation_index: int) -> dict[str, Any]:
    """Return the mapping that contains the `data`, `forward` and `noise` of an observation."""
    return spec.get("observations", [spec])[observation_index]


def build_partial_spec(
    results: Results, values: dict[str, Any], additional_inputs: Mapping[str, Array] = {}
) -> tuple[Spec, Scope]:
    """Return a spec with the top-level keys in `values`, and a scope in which to evaluate its settings.

    The scope has `additional_inputs`, and those inputs required by `values` that the result directory can provide.
    """
    document = build_document(results)
    stored_inputs = _collect_unthinned_axes(results) | dict(additional_inputs)
    spec = validate_spec(values | {"inputs": document.find_required_inputs(values), "estimator": "ML"})
    scope = Scope(ResultFileStore(results, stored_inputs), document.values["flatten"])
    sources = spec.inputs | {name: FileArray(file=name) for name in additional_inputs}
    for name, source in sources.items():
        try:
            scope.add_input(name, source)
        except SpecError:
            if name in stored_inputs:
                scope.add_input(name, FileArray(file=name))
    return spec, scope


def _collect_unthinned_axes(results: Results) -> dict[str, Array]:
    """Return the inputs that were stored as the horizontal axes of the data, unless they were thinned."""
    views = results.views
    indices = [key.removeprefix("axis_name_") for key in views if key.startswith("axis_name_")]
    return {
        str(views[f"axis_name_{index}"]): views[f"axis_{index}"]
        for index in indices
        if views[f"step_{index}"].max() == 1
    }
