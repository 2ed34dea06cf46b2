"""Commands import only the libraries that they need."""

import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("arguments", "excluded_modules"),
    [
        (["--help"], {"numpy", "pydantic", "yaml", "rich"}),
        (["new"], {"numpy", "pydantic"}),
        (
            ["solve", str(ROOT / "specs" / "deconvolution.yaml")],
            {"scipy", "rich", "psutil", "numpy.fft", "bayescli.forward.model_process"},
        ),
    ],
    ids=["help", "new", "small solve"],
)
def test_command_does_not_import_unused_libraries(workspace, arguments, excluded_modules):
    command = [sys.executable, "-X", "importtime", "-m", "bayescli", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & excluded_modules


def test_deferred_modules_load_on_first_use():
    script = """
from bayescli.cli import main, options
main.callback()
options.configure_process(None)
import numpy.testing, soupsieve
numpy.testing.assert_(soupsieve.compile("p"))
print("loaded")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "loaded\n"
