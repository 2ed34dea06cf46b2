"""Every export format preserves the estimates and the status, and overwrites only its own output."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import io

from bayescli.core.errors import SpecError
from bayescli.output.export import EXPORTERS, export_results, get_required_archives
from bayescli.output.stored_result import Results

ESTIMATE = np.array([[0.1, -2.5, 1e-300], [np.pi, 4e17, 0]])
STD = np.array([[0.5, np.inf, 2], [1, 3, 1 / 3]])

pytestmark = pytest.mark.parametrize("suffix", EXPORTERS)


def read_csv(path):
    rows = pd.read_csv(path).query("name == 'f_CM'")
    estimate, std = (rows.pivot(index="index_0", columns="index_1", values=column) for column in ("value", "std"))
    (status,) = set(rows.bayescli_status)
    return estimate, std, status


def read_matlab(path):
    variables = io.loadmat(path)
    return variables["f_CM"], variables["f_CM_std"], variables["status"].item()


def read_netcdf(path):
    group = xr.load_dataset(path, group="estimates", engine="h5netcdf")
    return group["f_CM"], group["f_CM_std"], group.attrs["status"]


# Each returns the estimate, its std and the status, by an independent library. A new format needs an entry.
READERS = {".csv": read_csv, ".mat": read_matlab, ".nc": read_netcdf}


def make_results(status="ok", estimate=ESTIMATE):
    summary = {"status": status, "spec": {}, "estimates": {"CM": {}}, "outputs": {}}
    return Results(None, summary, {"f_CM": estimate, "f_CM_std": STD}, {}, {})


@pytest.mark.parametrize("status", ["ok", "untrusted"])
def test_estimates_and_status_round_trip(tmp_path, suffix, status):
    path = tmp_path / f"export{suffix}"
    notes = export_results(make_results(status), path)
    estimate, std, stored_status = READERS[suffix](path)
    np.testing.assert_array_equal(estimate, ESTIMATE)
    np.testing.assert_array_equal(std, STD)
    assert stored_status == status
    assert all(note.endswith(".") for note in notes)
    assert list(tmp_path.iterdir()) == [path]


def test_required_archives_include_the_estimates(tmp_path, suffix):
    archives = set(get_required_archives(tmp_path / f"export{suffix.upper()}"))
    assert {"estimates"} <= archives <= {"estimates", "samples", "views"}


def test_earlier_export_is_overwritten(tmp_path, suffix):
    path = tmp_path / f"export{suffix}"
    export_results(make_results(), path)
    export_results(make_results(estimate=-ESTIMATE), path)
    np.testing.assert_array_equal(READERS[suffix](path)[0], -ESTIMATE)


def test_other_file_is_overwritten_only_with_force(tmp_path, suffix):
    path = tmp_path / f"export{suffix}"
    path.write_text("user content")
    with pytest.raises(SpecError, match="--force"):
        export_results(make_results(), path)
    assert path.read_text() == "user content"
    export_results(make_results(), path, force=True)
    assert EXPORTERS[suffix]().is_generated(path)
