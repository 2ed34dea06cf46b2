"""Export to a NetCDF-4 file with the group layout of ArviZ's InferenceData."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, override

import h5netcdf
import h5py
import numpy as np

from bayescli import __version__
from bayescli.core.arrays import Array
from bayescli.core.hashing import EmbeddedChecksum
from bayescli.output.contents import find_quantity_keys, get_trusted_mask, has_problem_axis
from bayescli.output.export.base import Exporter
from bayescli.output.stored_result import Results

# The checksum is appended. An HDF5 file records its length, so readers ignore any trailing bytes.
_CHECKSUM = EmbeddedChecksum(b"bayescli export %s")
_NO_SAMPLES_NOTE = (
    "there are no samples, so the file has the group estimates but no group posterior. "
    "To get samples, solve with the estimator MCMC."
)


class _NetcdfVariable(NamedTuple):
    values: Array
    dimensions: list[str]


class NetcdfExporter(Exporter):
    """Writes the samples to the group `posterior`, and all other arrays to the group `estimates`."""

    required_archives = ("estimates", "samples")

    @override
    def write_results(self, stream: IO[bytes], results: Results) -> list[str]:
        groups = {"posterior": _collect_samples(results), "estimates": _collect_estimates(results)}
        attributes = {
            "status": results.summary["status"],
            "inference_library": "bayescli",
            "inference_library_version": __version__,
        }
        notes = [] if results.samples else [_NO_SAMPLES_NOTE]
        # HDF5 crashes when it closes a file after a failed write. Writing to memory keeps a full disk away from it.
        buffer = io.BytesIO()
        with h5netcdf.File(buffer, "w") as file:
            file.attrs.update(attributes | {"summary": json.dumps(results.summary)})
            for name, variables in groups.items():
                if variables:
                    group = file.create_group(name)
                    group.attrs.update(attributes)
                    notes += _write_group(group, variables)
        stream.write(buffer.getbuffer())
        _CHECKSUM.write_to(stream)
        return notes

    @override
    def is_generated(self, path: Path) -> bool:
        return _CHECKSUM.matches_file(path)


def _collect_samples(results: Results) -> dict[str, _NetcdfVariable]:
    leading_dimensions = ["chain", "draw"]
    if get_trusted_mask(results) is not None:
        leading_dimensions.append("problem")
    return {name: _build_variable(draws, leading_dimensions, name) for name, draws in results.samples.items()}


def _collect_estimates(results: Results) -> dict[str, _NetcdfVariable]:
    """Return the arrays of estimates.npz. All arrays of one quantity have the same dimensions."""
    quantity_by_key: dict[str, str] = {}
    for quantity, keys_by_estimator in find_quantity_keys(results).items():
        quantity_by_key[f"{quantity}_truth"] = quantity
        for keys in keys_by_estimator.values():
            quantity_by_key |= dict.fromkeys(keys.values(), quantity)
    variables = {}
    for key, values in results.items():
        leading_dimensions = ["problem"] if has_problem_axis(results, key) else []
        variables[key] = _build_variable(values, leading_dimensions, quantity_by_key.get(key, key))
    return variables


def _build_variable(values: Array, leading_dimensions: list[str], quantity: str) -> _NetcdfVariable:
    """Name the axes of `values`. NetCDF has no complex type, so a complex array gets a last dimension `part`."""
    quantity_axis_count = values.ndim - len(leading_dimensions)
    dimensions = [*leading_dimensions, *(f"{quantity}_dim_{axis}" for axis in range(quantity_axis_count))]
    if np.iscomplexobj(values):
        return _NetcdfVariable(np.stack([values.real, values.imag], -1), [*dimensions, "part"])
    return _NetcdfVariable(values, dimensions)


def _write_group(group: Any, variables: Mapping[str, _NetcdfVariable]) -> list[str]:
    """Write `variables` and the coordinates of their dimensions, and return notes on the renamed variables."""
    lengths = {
        dimension: length
        for values, dimensions in variables.values()
        for dimension, length in zip(dimensions, values.shape, strict=True)
    }
    group.dimensions = lengths
    for dimension, length in lengths.items():
        if dimension == "part":
            part_names = np.array(["real", "imag"], object)
            group.create_variable(dimension, (dimension,), h5py.string_dtype(), data=part_names)
        else:
            group.create_variable(dimension, (dimension,), data=np.arange(length))
    notes = []
    for name, (values, dimensions) in variables.items():
        unique_name = name
        while unique_name in group.variables or (unique_name != name and unique_name in variables):
            unique_name += "_"
        if unique_name != name:
            notes.append(f"{name} is also the name of a dimension, so its draws are stored as {unique_name}.")
        is_boolean = values.dtype == bool
        stored_values = values.astype(np.int8) if is_boolean else values
        variable = group.create_variable(unique_name, tuple(dimensions), data=stored_values)
        if is_boolean:
            # NetCDF has no Boolean type either, and xarray recognises this attribute.
            variable.attrs["dtype"] = "bool"
    return notes
