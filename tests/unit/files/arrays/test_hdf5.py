"""Keys select HDF5 datasets through groups and links, and no other file is read."""

import h5py
import numpy as np
import pytest
from support.data_files import MATRIX, SMALL_MATRIX, assert_reads, assert_reads_exactly, get_read_error

pytestmark = pytest.mark.usefixtures("workspace")


def test_key_selects_datasets_through_groups_fields_and_soft_links():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("run/1.5 K/g", data=SMALL_MATRIX.astype(">f8"), compression="gzip")
        file.update({"z": SMALL_MATRIX * 1j, "one": 3, "name": "text"})
        file["log"] = np.rec.fromarrays([[b"a", b"b", b"c"], SMALL_MATRIX[1]], names="id,y")
        file["run/last"] = h5py.SoftLink("1.5 K")
        file["latest"] = h5py.SoftLink("/run/last/g")
        file["cycle"] = h5py.SoftLink("/cycle")
        file["loop/again"] = file.create_group("loop")
    for key in ("run.1.5 K.g", "/run/1.5 K/g", "run/last", "latest"):
        assert_reads_exactly("a.h5", SMALL_MATRIX, key=key)
    assert_reads_exactly("a.h5", SMALL_MATRIX * 1j, key="z")
    assert_reads_exactly("a.h5", 3, key="one")
    assert_reads_exactly("a.h5", SMALL_MATRIX[1], key="log.y")
    assert_reads_exactly("a.h5", SMALL_MATRIX[:1, 1], key="latest", column=1, rows=1)
    for key, expected_text in {"name": "text", "run/lats": "'last'", "cycle": "cycle.", "loop": "nesting"}.items():
        assert expected_text in get_read_error("a.h5", key=key)


@pytest.mark.parametrize("key", ["link", "link/g", "soft", "raw", "virtual"])
def test_data_in_another_file_are_rejected(key):
    SMALL_MATRIX.tofile("other.bin")
    with h5py.File("other.h5", "w") as file:
        file["g"] = SMALL_MATRIX
    with h5py.File("a.h5", "w") as file:
        file["local"] = SMALL_MATRIX
        file["link"] = h5py.ExternalLink("other.h5", "/")
        file["soft"] = h5py.SoftLink("/link/g")
        file.create_dataset("raw", SMALL_MATRIX.shape, float, external="other.bin")
        layout = h5py.VirtualLayout(SMALL_MATRIX.shape, float)
        layout[:] = h5py.VirtualSource("other.h5", "g", SMALL_MATRIX.shape)
        file.create_virtual_dataset("virtual", layout)
    assert "another file" in get_read_error("a.h5", key=key)
    assert_reads_exactly("a.h5", SMALL_MATRIX, key="local")


def test_virtual_dataset_is_read_only_from_valid_sources_in_the_same_file():
    with h5py.File("a.h5", "w") as file:
        file["raw"] = MATRIX
        file["link"] = h5py.ExternalLink("other.h5", "/raw")
        file.create_dataset("packed", data=MATRIX).attrs["scale_factor"] = 2
        sources = {"view": "raw", "nested": "view", "lost": "x", "loop": "loop", "linked": "link", "bare": "packed"}
        for name, source in sources.items():
            layout = h5py.VirtualLayout(MATRIX.shape, float)
            layout[:] = h5py.VirtualSource(".", source, MATRIX.shape)
            file.create_virtual_dataset(name, layout)
    assert_reads("a.h5", MATRIX[:, [4, 1]], key="nested", column=[4, 1])
    for key, expected in {"lost": "not in the file", "loop": "itself", "linked": "other.h5", "bare": "scale"}.items():
        assert expected in get_read_error("a.h5", key=key)
