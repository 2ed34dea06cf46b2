"""GNU make reads the file names in a rule as they were written."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from bayescli.core.errors import SpecError
from bayescli.workflows import make_rule

pytestmark = pytest.mark.usefixtures("workspace")


def is_target_remade():
    """Return whether make, with the file `rule` included, remakes the one .done file in the working directory."""
    Path("Makefile").write_text("all: $(TARGET)\n%.done:\n\t@echo remade\ninclude rule\n")
    target = re.sub("[ |:]", r"\\\g<0>", next(Path().glob("*.done")).name).replace("$", "$$")
    process = subprocess.run(["make", "-s", f"TARGET={target}"], capture_output=True, text=True, check=True)
    return "remade" in process.stdout


@pytest.mark.parametrize("name", ["std=0.1", "run~2", "a b", "#1", "5%", "$(x)y", "12:30", "a[1]", "(1)", "a|b", "é&"])
def test_special_characters_are_quoted(name):
    source = Path(f"{name}.csv")
    target = Path(f"{name}.done")
    rule = Path(f"{name}.d")
    source.touch()
    target.touch()
    make_rule.check_output_path(rule, force=False)
    make_rule.write_rule(rule, [source])
    rule.rename("rule")
    os.utime(source, (1e9, 1e9))
    assert not is_target_remade()
    os.utime(target, (1e8, 1e8))
    assert is_target_remade()


def test_unquotable_source_forces_a_rebuild_and_unquotable_target_is_rejected():
    Path("a\tb").touch()
    Path("a.done").touch()
    make_rule.write_rule(Path("a.d"), [Path("a\tb")])
    Path("a.d").rename("rule")
    assert is_target_remade()
    with pytest.raises(SpecError, match="cannot express"):
        make_rule.check_output_path(Path("a\tb.d"), force=False)
