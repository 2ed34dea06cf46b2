"""The reader for NetCDF files, in the classic formats and in NetCDF-4, which is based on HDF5."""

from pathlib import Path

import numpy as np

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files.arrays.cf_conventions import ATTRIBUTE_NAMES, decode_variable
from bayescli.files.keys import select_name
from bayescli.files.selection import Index, read_selection
from bayescli.settings import FileArray

_CLASSIC_SIGNATURE = b"CDF"
_CDF5_SIGNATURE = b"CDF\x05"


def read_netcdf(path: Path, source: FileArray) -> Array:
    """Return the decoded variable that `source` selects. The file's signature determines the format."""
    with path.open("rb") as stream:
        signature = stream.read(len(_CDF5_SIGNATURE))
    if signature == _CDF5_SIGNATURE:
        raise SpecError("the NetCDF format CDF-5 is not supported. Convert the file with `nccopy -k nc4`.")
    if signature.startswith(_CLASSIC_SIGNATURE):
        return _read_classic(path, source)
    from bayescli.files.arrays.hdf5 import read_hdf5

    return read_hdf5(path, source, is_netcdf=True)


def _read_classic(path: Path, source: FileArray) -> Array:
    from scipy.io import netcdf_file

    with path.open("rb") as stream, netcdf_file(stream, mmap=True) as file:
        variable = file.variables[select_name(file.variables, source.key)]
        attributes = {name: getattr(variable, name) for name in ATTRIBUTE_NAMES if hasattr(variable, name)}

        def read_index(index: Index) -> Array:
            # The data are copied, because the result outlives the memory map.
            return decode_variable(np.array(variable.data[index]), attributes, is_netcdf=True)

        return read_selection(source, variable.shape, read_index)
