"""The scalar rules of YAML 1.2, and the rejection of Windows paths in double quotes."""

import numpy as np
import pytest
from support.workflow_specs import parse_yaml

from bayescli.core.errors import SpecError
from bayescli.spec.document import Document


def test_scalars_follow_yaml_1_2():
    values = parse_yaml("[1e-3, -.5, 010, 0x10, inf, -.inf, no, on, 1:20, 2020-01-01, true, ~, '1']")
    assert values == [0.001, -0.5, 10, 16, np.inf, -np.inf, "no", "on", "1:20", "2020-01-01", True, None, "1"]


@pytest.mark.parametrize(
    "path",
    [
        r"C:\Users\a.csv",
        r"C:\temp\new.csv",
        r"raw\run\001.csv",
        "C:\\temp\\",
        r"..\data",
        r"{spec_dir}\table",
        r"my data\xyz",
        r"my data\qrs",
    ],
)
def test_windows_path_in_double_quotes_is_rejected(workspace, path):
    name = workspace.write_file(f'title: é\ndata: {{key: "é", file: "{path}"}}\n')
    with pytest.raises(SpecError, match=r"spec\.yaml:2: in double quotes, a backslash"):
        Document.read(workspace.directory / name)


def test_unterminated_string_is_not_reported_as_an_escape(workspace):
    name = workspace.write_file("data: 'raw\\g.csv'\ntitle: \"A fit\n")
    with pytest.raises(SpecError, match="invalid YAML"):
        Document.read(workspace.directory / name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"'C:\temp\new.csv'", r"C:\temp\new.csv"),
        (r'"C:\\temp\\new.csv"', r"C:\temp\new.csv"),
        (r'"caf\xE9\u00e9.csv"', "caféé.csv"),
        (r'"A fit of\nrun.csv"', "A fit of\nrun.csv"),
    ],
)
def test_deliberate_escape_is_accepted(workspace, text, expected):
    name = workspace.write_file(f"title: {text}\n")
    assert Document.read(workspace.directory / name).values["title"] == expected
