"""A checkpoint verifies the files that the stored run read."""

from pathlib import Path

import pytest

from bayescli.checkpoint import Checkpoint
from bayescli.core.errors import SpecError
from bayescli.files import FileStore


@pytest.mark.usefixtures("workspace")
def test_file_that_the_resumed_run_has_not_read_yet_is_compared():
    def load_state():
        files = FileStore(Path())
        with Checkpoint(Path("out"), files.get_digests, files.hash_entry) as checkpoint:
            checkpoint.prepare_run(resume=True, force=False)
            return checkpoint.resumed_state

    Path("a.txt").write_text("1")
    files = FileStore(Path())
    files.track_file("a.txt")
    with Checkpoint(Path("out"), files.get_digests) as checkpoint:
        checkpoint.save({"step": 3})
    assert load_state() == {"step": 3}
    Path("a.txt").write_text("2")
    with pytest.raises(SpecError, match=r"a\.txt changed"):
        load_state()
