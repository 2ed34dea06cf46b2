"""The CF attributes of HDF5 and NetCDF variables unpack values and mark missing ones."""

from pathlib import Path

import h5netcdf
import h5py
import numpy as np
import pytest
from support.data_files import assert_reads, get_read_error, write_classic_netcdf, write_hdf5

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(("name", "write_file"), [("a.h5", write_hdf5), ("a.nc", write_classic_netcdf)])
@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.int16([100, -1]), {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -1}, [274.15, np.nan]),
        (np.float32([1, 1e20, -999.9]), {"missing_value": np.array([1e20, -999.9])}, [1, np.nan, np.nan]),
        (np.int16([-1, 0, 9, 10]), {"valid_range": np.int16([0, 9]), "scale_factor": 2.0}, [np.nan, 0, 18, np.nan]),
        (np.float32([-1, 0.5, 2]), {"valid_min": 0.0, "valid_max": 0.5}, [np.nan, 0.5, np.nan]),
        (np.int16([100, 900]), {"valid_range": np.array([0.5, 5.5]), "scale_factor": 0.01}, [1, np.nan]),
        (np.int8([-2, -1, 3]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [254, np.nan, 3]),
        (np.int16([4]), {"scale_factor": "0.5"}, [2]),
    ],
)
def test_attributes_unpack_values_and_mark_missing_ones(name, write_file, stored, attributes, expected):
    write_file(name, stored, attributes)
    assert_reads(name, expected)


def test_invalid_or_ambiguous_attributes_are_rejected():
    write_hdf5("a.h5", np.int16([100, 900]), {"scale_factor": [1, 2]})
    assert "scale_factor" in get_read_error("a.h5")
    write_hdf5("a.h5", np.int16([100, 900]), {"scale_factor": 0.01, "valid_range": [0.0, 500.0]})
    assert "before or after" in get_read_error("a.h5")


def test_unwritten_elements_are_never_data():
    for write_file in (write_hdf5, write_classic_netcdf):
        write_file("a.nc", np.float32([1, 9.96921e36]))
        assert_reads("a.nc", [1, np.nan])
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", 3, "f4", fillvalue=-9999)[:2] = 1, 2
    assert "_FillValue" in get_read_error("a.h5")
    assert_reads("a.h5", [1, 2], rows=2)
    with h5netcdf.File("b.nc", "w") as file:
        file.dimensions = {"t": None}
        file.resize_dimension("t", 3)
        for name in ("long", "short"):
            file.create_variable(name, ("t",), float)[:] = 1, 2, 3
    with h5py.File("b.nc", "r+") as file:
        file["short"].resize((1,))
    assert_reads("b.nc", [1, np.nan, np.nan], key="short")
    assert "no key 't'" in get_read_error("b.nc", key="t")


def test_nat_written_by_xarray_is_missing():
    import xarray as xr

    times = np.array(["2020-01-01", "NaT", "2020-01-03"], "datetime64[ns]")
    xr.Dataset({"time": ("row", times)}).to_netcdf("a.nc", engine="h5netcdf")
    assert_reads("a.nc", [0, np.nan, 2], key="time")


def test_cdf5_is_rejected_by_name():
    Path("a.nc").write_bytes(b"CDF\x05" + bytes(100))
    assert "CDF-5" in get_read_error("a.nc")
