"""The reader for HDF5 files, which include NetCDF-4 files and MAT-files of version 7.3.

Data that an HDF5 file references in another file are never read, because that file would not be hashed.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from bayescli.core.arrays import Array, Shape
from bayescli.core.errors import SpecError
from bayescli.core.limits import check_shape
from bayescli.files.arrays.cf_conventions import ATTRIBUTE_NAMES, decode_variable, find_sentinel
from bayescli.files.conversion import check_numeric, convert_array
from bayescli.files.keys import MAX_NESTING_DEPTH, resolve_key
from bayescli.files.selection import Index, get_selected_shape, read_selection, select_part
from bayescli.settings import FileArray

# MATLAB also stores text, strings, tables and dates as integers, but under other class names.
_NUMERIC_MATLAB_CLASSES = {
    "double",
    "single",
    "logical",
    *(f"{sign}int{bit_count}" for sign in ("", "u") for bit_count in (8, 16, 32, 64)),
}
_INTERNAL_MATLAB_GROUPS = ("#refs#", "#subsystem#")
_COMPLEX_FIELDS = ("real", "imag")
# NetCDF-4 stores a dimension without coordinates as a dataset of zeros, whose attribute NAME begins with this text.
_NETCDF_DIMENSION_MARKER = "This is a netCDF dimension but not a netCDF variable"
# NetCDF-4 adds this prefix to a variable that has the same name as such a dimension.
_NETCDF_VARIABLE_PREFIX = "_nc4_non_coord_"
# Resolving one name takes at most this many path components, which ends a cycle of soft links.
_MAX_LINK_STEP_COUNT = MAX_NESTING_DEPTH**2


class _Member(NamedTuple):
    """A member of a group, or a field of a compound dataset. It is not opened, so no link is followed to list it."""

    parent: Any
    name: str


def read_hdf5(path: Path, source: FileArray, is_matlab: bool = False, is_netcdf: bool = False) -> Array:
    """Return the decoded part of a dataset that `source` selects, without reading the rest."""
    with _open_file(path) as file:
        parent, name = resolve_key(_Member(file, "."), source.key, _get_members)
        field = name if isinstance(parent, h5py.Dataset) else None
        node = parent if field else _open_member(parent, name)
        matlab_class = _get_text_attribute(node, "MATLAB_class")
        if matlab_class and matlab_class not in _NUMERIC_MATLAB_CLASSES:
            raise SpecError(
                f"the array contains text, records or objects (MATLAB class {matlab_class}). Save a numeric array."
            )
        if "MATLAB_sparse" in node.attrs:
            return select_part(source, convert_array(_read_matlab_sparse(node)))
        # MATLAB stores the shape of an empty array instead of its elements.
        if node.attrs.get("MATLAB_empty") or node.shape is None:
            return np.zeros(0)
        _check_storage(node)
        is_netcdf = is_netcdf or "_NCProperties" in file.attrs
        read_index = partial(_read_decoded, node, field, is_netcdf)
        dataset_shape = _find_netcdf_shape(node) if is_netcdf else node.shape
        shape = dataset_shape + _get_dtype(node, field).shape
        if is_matlab or "MATLAB_class" in node.attrs:
            # MATLAB is column-major, so it stores the axes in reverse order.
            values = read_selection(source, shape[::-1], lambda index: read_index(index[::-1]).T)
            return convert_array(values != 0) if matlab_class == "logical" else values
        return read_selection(source, shape, read_index)


def read_stored_dataset(path: Path, name: str) -> Array:
    """Return the entire dataset `name` in its stored type, without applying any attribute."""
    with _open_file(path) as file:
        return _read_dataset(_open_member(file, name))


def _open_file(path: Path) -> Any:
    # Network file systems often do not support locking.
    return h5py.File(path, "r", locking=False)


def _get_text_attribute(node: Any, name: str) -> str:
    value = node.attrs.get(name, "")
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _get_cf_attributes(dataset: Any) -> dict[str, Any]:
    return {name: dataset.attrs[name] for name in ATTRIBUTE_NAMES if name in dataset.attrs}


def _get_dtype(dataset: Any, field: str | None) -> np.dtype[Any]:
    return dataset.dtype[field] if field else dataset.dtype


def _find_netcdf_shape(dataset: Any) -> Shape:
    """Return the NetCDF shape, in which an unlimited dimension is as long as the longest variable that uses it.

    The HDF5 shape covers only the elements of this variable that were written.
    """
    shape = list(dataset.shape)
    for axis, max_length in enumerate(dataset.maxshape):
        if max_length is not None:
            continue
        dimension_scales = [dataset] if dataset.is_scale and axis == 0 else dataset.dims[axis].values()
        for dimension_scale in dimension_scales:
            references = dimension_scale.attrs.get("REFERENCE_LIST", ())
            lengths = [dataset.file[reference].shape[other_axis] for reference, other_axis in references]
            shape[axis] = max(shape[axis], len(dimension_scale), *lengths)
    return tuple(shape)


def _create_external_file_error(file_name: str) -> SpecError:
    return SpecError(
        f"the array is stored in another file, {file_name}. Read that file directly, or copy the array into this one."
    )


def _get_members(member: _Member) -> dict[str, _Member] | None:
    """Return the members of a group or the fields of a compound dataset, or None if `member` is an array."""
    if isinstance(member.parent, h5py.Dataset):
        return None
    node = _open_member(member.parent, member.name)
    if isinstance(node, h5py.Dataset):
        if node.dtype.names in (None, _COMPLEX_FIELDS):
            return None
        return {name: _Member(node, name) for name in node.dtype.names}
    if "MATLAB_sparse" in node.attrs:
        return None
    names = [name for name in node if name not in _INTERNAL_MATLAB_GROUPS and not _is_netcdf_dimension(node, name)]
    return {name.removeprefix(_NETCDF_VARIABLE_PREFIX): _Member(node, name) for name in names}


def _is_netcdf_dimension(group: Any, name: str) -> bool:
    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        return False
    # Unlike `group[name].attrs`, this call does not open every member of a large group.
    has_name = h5py.h5a.exists(group.id, b"NAME", obj_name=name.encode())
    return has_name and _get_text_attribute(group[name], "NAME").startswith(_NETCDF_DIMENSION_MARKER)


def _open_member(group: Any, name: str) -> Any:
    """Open `group[name]`. Soft links are resolved one component at a time, since one may pass an external link."""
    node = group
    components = [name]
    for _ in range(_MAX_LINK_STEP_COUNT):
        if not components:
            return node
        component = components.pop(0)
        if component in ("", "."):
            continue
        link = node.get(component, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise _create_external_file_error(link.filename)
        if isinstance(link, h5py.SoftLink):
            components = link.path.split("/") + components
            if link.path.startswith("/"):
                node = node["/"]
        else:
            node = node[component]
    raise ValueError("its soft links form a cycle")


def _check_storage(dataset: Any, ancestors: tuple[Any, ...] = ()) -> None:
    """Raise unless `dataset` can be read from this file only. `ancestors` are the virtual datasets that map it."""
    if dataset.external:
        raise _create_external_file_error(dataset.external[0][0])
    if dataset.chunks:
        check_shape(dataset.chunks)
    properties = dataset.id.get_create_plist()
    for filter_index in range(properties.get_nfilters()):
        filter_id = properties.get_filter(filter_index)[0]
        if not h5py.h5z.filter_avail(filter_id):
            raise SpecError(
                f"the array is compressed by a plug-in (filter {filter_id}). Save it with gzip, or uncompressed."
            )
    if dataset.is_virtual:
        _check_virtual_sources(dataset, ancestors)


def _check_virtual_sources(dataset: Any, ancestors: tuple[Any, ...]) -> None:
    """Raise unless every source of a virtual dataset is in this file and is decoded by the same attributes."""
    if dataset in ancestors or len(ancestors) > MAX_NESTING_DEPTH:
        raise ValueError("a virtual dataset maps itself")
    properties = dataset.id.get_create_plist()
    sources = {
        (properties.get_virtual_filename(index), properties.get_virtual_dsetname(index))
        for index in range(properties.get_virtual_count())
    }
    for file_name, name in sorted(sources):
        if file_name not in (".", Path(dataset.file.filename).name):
            raise _create_external_file_error(file_name)
        try:
            source = _open_member(dataset.file, name)
        except KeyError:
            # HDF5 would return the fill value instead.
            raise SpecError(f"the virtual dataset maps {name}, which is not in the file. Save it again.") from None
        for attribute, value in _get_cf_attributes(source).items():
            if np.asarray(value).tobytes() != np.asarray(dataset.attrs.get(attribute, ())).tobytes():
                raise SpecError(f"the virtual dataset lacks the {attribute} of {name}. Select {name} itself with key.")
        _check_storage(source, (*ancestors, dataset))


def _read_decoded(dataset: Any, field: str | None, is_netcdf: bool, index: Index) -> Array:
    """Read `index`, apply the CF attributes, and pad the unwritten end of an unlimited dimension with NaN."""
    stored = _read_stored(dataset, field, index)
    values = decode_variable(stored, _get_cf_attributes(dataset), is_netcdf)
    if not is_netcdf and not dataset.dtype.names and dataset.fillvalue:
        fill_count = np.count_nonzero(find_sentinel(stored, dataset.fillvalue) & ~np.isnan(values))
        if fill_count:
            raise SpecError(
                f"{fill_count:,} elements equal the dataset's fill value, {dataset.fillvalue:g}, "
                "so they may never have been written. If they are missing, set the attribute _FillValue to that "
                "value. Otherwise, save the dataset without a fill value."
            )
    unwritten_counts = np.subtract(get_selected_shape(index), values.shape)
    if unwritten_counts.any():
        return np.pad(values.astype(float), [(0, count) for count in unwritten_counts], constant_values=np.nan)
    return values


def _read_stored(dataset: Any, field: str | None, index: Index) -> Array:
    if field is None and dataset.dtype.names == _COMPLEX_FIELDS:
        parts = [_read_stored(dataset, part, index) for part in _COMPLEX_FIELDS]
        return np.stack(parts, axis=-1, dtype=float).view(complex)[..., 0]
    check_numeric(_get_dtype(dataset, field).base)
    reader = dataset.fields(field) if field else dataset
    # Each element may itself be an array, whose axes HDF5 cannot index.
    stored = np.asarray(reader[index[: dataset.ndim]])
    return stored[..., *index[dataset.ndim :]]


def _read_dataset(dataset: Any) -> Array:
    _check_storage(dataset)
    check_shape(dataset.shape)
    return _read_stored(dataset, None, tuple(slice(0, length) for length in dataset.shape))


def _read_matlab_sparse(group: Any) -> Any:
    """Return the matrix that MATLAB stores in compressed sparse column form as `data`, `ir` and `jc`."""
    from scipy import sparse

    arrays = {name: _read_dataset(_open_member(group, name)).ravel() for name in group}
    column_pointers = arrays["jc"]
    shape = (int(group.attrs["MATLAB_sparse"]), len(column_pointers) - 1)
    # A zero matrix has neither `data` nor `ir`.
    return sparse.csc_array((arrays.get("data", ()), arrays.get("ir", ()), column_pointers), shape=shape)
