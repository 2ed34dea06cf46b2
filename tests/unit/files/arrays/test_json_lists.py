"""A JSON file must contain nested lists of numbers."""

from pathlib import Path

import pytest
from support.data_files import get_read_error

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("text", ['[{"y": 1}, {"y": 2}]', '{"y": [{"t": 1}]}', '{"y": 1}\n{"y": 2}\n'])
def test_list_of_records_is_rejected_with_a_specific_message(text):
    Path("a.json").write_text(text)
    assert "records" in get_read_error("a.json", key="y")
