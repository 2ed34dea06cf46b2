"""The contents of estimates.npz, samples.npz and views.npz under their public keys, and the NPZ writer."""

import mmap
from collections.abc import Mapping, Sequence
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

import numpy as np

from bayescli.core.arrays import Array, iter_blocks
from bayescli.output.keys import format_marginal_key
from bayescli.result import Result

# An array of draws begins with the axes (chain, draw).
_DRAW_AXIS_COUNT = 2


def collect_estimate_arrays(result: Result) -> dict[str, Array]:
    """Return the arrays of estimates.npz."""
    arrays: dict[str, Array | None] = {"trusted": result.trusted_mask}
    for estimator, estimate in result.estimates.items():
        for name, marginal in estimate.marginals.items():
            for field_name, values in vars(marginal).items():
                if values is not None and field_name != "covariance":
                    values = _restore_complex(values, name, result)
                arrays[format_marginal_key(name, estimator, field_name)] = values
        arrays[f"{estimator}_covariance"] = estimate.covariance
        arrays[f"{estimator}_resolution"] = estimate.resolution
        arrays |= _collect_observation_arrays(f"{estimator}_prediction", estimate.predictions, result)
    arrays |= _collect_observation_arrays("data", result.simulated_data, result)
    arrays |= {f"{name}_truth": _restore_complex(truth, name, result) for name, truth in result.truth.items()}
    return result.named_arrays | {key: values for key, values in arrays.items() if values is not None}


def collect_sample_arrays(result: Result) -> dict[str, Array]:
    """Return the arrays of samples.npz, each of shape (chain, draw, ...). Memory-mapped draws stay mapped."""
    samples = {name: draws for estimate in result.estimates.values() for name, draws in estimate.samples.items()}
    return {
        name: np.asanyarray(_restore_complex(draws, name, result, _DRAW_AXIS_COUNT)) for name, draws in samples.items()
    }


def collect_view_arrays(result: Result) -> dict[str, Array]:
    """Return the arrays of views.npz, which contains the thinned data and draws that the report plots."""
    return result.views | {
        f"draws_{estimator}_{name}": np.asarray(_restore_complex(draws, name, result, _DRAW_AXIS_COUNT))
        for estimator, estimate in result.estimates.items()
        for name, draws in estimate.draws.items()
    }


def write_npz(stream: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """Write `arrays` as an NPZ file. Unlike `numpy.savez`, this accepts the key `file`, and is byte-reproducible."""
    with ZipFile(stream, "w") as archive:
        for name, values in arrays.items():
            with archive.open(ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                if isinstance(values, np.memmap):
                    _write_mapped_draws(member, values)
                else:
                    np.lib.format.write_array(member, np.asarray(values, order="C"), allow_pickle=False)


def _restore_complex(values: Array, key: str | int, result: Result, leading_axis_count: int = 0) -> Array:
    """Merge the axis of real and imaginary parts into complex numbers, if the quantity or observation `key` has one."""
    if key not in result.complex_keys:
        return values
    part_axis = leading_axis_count if result.trusted_mask is None else leading_axis_count + 1
    # A view is used because `real + 1j * imag` would turn an infinite std of one part into NaN in the other.
    return np.ascontiguousarray(np.moveaxis(values, part_axis, -1), float).view(complex)[..., 0]


def _collect_observation_arrays(name: str, arrays: Sequence[Array | None], result: Result) -> dict[str, Array | None]:
    """Return one array for each observation, under `name` with the observation's index if the spec numbers them."""
    keyed_arrays = {}
    for index, values in enumerate(arrays):
        key = f"{name}_{index}" if result.has_numbered_observations else name
        keyed_arrays[key] = None if values is None else _restore_complex(values, index, result)
    return keyed_arrays


def _write_mapped_draws(stream: IO[bytes], draws: Array) -> None:
    """Write memory-mapped `draws`, of shape (chain, draw, ...), as NPY without keeping their pages resident."""
    mapping: Any = draws
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    header = {"descr": np.lib.format.dtype_to_descr(draws.dtype), "fortran_order": False, "shape": draws.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    for chain in draws:
        # The chains are interleaved in the file, so reading one chain also maps the pages of the others.
        mapped_elements_per_draw = abs(chain.strides[0]) // chain.itemsize
        for block in iter_blocks(len(chain), mapped_elements_per_draw):
            stream.write(chain[block].tobytes())
            if isinstance(mapping, mmap.mmap):
                mapping.madvise(mmap.MADV_DONTNEED)
