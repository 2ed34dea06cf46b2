"""`bayes report` writes a self-contained page and its figures, and overwrites none of the user's files."""

import base64
import io
import os
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
import yaml
from bs4 import BeautifulSoup
from PIL import Image
from support import ROOT
from support.reports import CM_SPEC, ML_SPEC

from bayescli.core.errors import SpecError
from bayescli.output.stored_result import load_results
from bayescli.report.page import Report

UNDETERMINED_SPEC = (ROOT / "specs" / "pitfalls" / "undetermined.yaml").read_text()
MARKUP = '</title></pre><script>document.title = "ran"</script><img src="x.png"> $x^$ {{ 7 * 7 }}'
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
CHROMIUM_OPTIONS = """
headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync
user-data-dir=profile window-size=1000,1200 screenshot=screenshot.png dump-dom
"""
UNTRUSTED_BACKGROUND_RGB = [253, 236, 234]
ML_ESTIMATE_RGB = [0, 158, 115]


def run_report(workspace, directory, *flags):
    """Run `bayes report`, and return the parsed page and standard error."""
    result = workspace.run_command("report", directory, *flags)
    assert (result.exit_code, result.stdout) == (0, ""), result.stderr
    return BeautifulSoup((directory / "report.html").read_text("utf-8"), "html.parser"), result.stderr


def test_failed_checks_precede_the_estimates(workspace):
    result = workspace.solve(UNDETERMINED_SPEC, exit_code=3)
    page, stderr = run_report(workspace, result.directory)
    text = page.body.get_text()
    (failed_check,) = (check for check in result.summary["checks"] if not check["passed"])
    assert text.index("UNTRUSTED") < text.index(failed_check["message"]) < text.index("Estimates")
    assert "UNTRUSTED" in stderr
    assert page.figcaption.text.endswith("with its 95% confidence interval.")
    assert page.table("th")[-1].text == "95% confidence interval"
    rows = [[cell.text for cell in row("td")] for row in page.table("tr")]
    assert rows[1] == ["f[0]", "ML", "3.0333", "0.0816", "2.8733 to 3.1934"]
    assert rows[2][3:] == ["undetermined", ""]
    assert yaml.safe_load(page.pre.text) == result.summary["spec"]


def test_page_escapes_markup_and_needs_only_the_result_directory(workspace, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    np.save("<b>g.npy", [2])
    spec = CM_SPEC | {"title": MARKUP, "data": "<b>g.npy", "derived": {"_\u6e29": "sum(f)"}}
    directory = workspace.solve(spec).directory.rename("moved")
    os.remove("<b>g.npy")
    os.remove("spec.yaml")
    page, stderr = run_report(workspace, directory)
    assert page.h1.text == yaml.safe_load(page.pre.text)["title"] == MARKUP
    assert not page(["script", "b", "link", "a"])
    assert page.find("td", string="<b>g.npy")
    assert page.find(class_="verdict").text == "All checks passed."
    assert stderr == f"Wrote {directory / 'report.html'}\n"
    for image in page("img"):
        Image.open(io.BytesIO(base64.b64decode(image["src"].removeprefix("data:image/png;base64,")))).verify()


@pytest.mark.parametrize(("file_format", "signature"), [("png", b"\x89PNG"), ("pdf", b"%PDF")], ids=["png", "pdf"])
def test_saved_figures_overwrite_only_generated_files(workspace, file_format, signature):
    directory = workspace.solve(UNDETERMINED_SPEC, exit_code=3).directory
    figure_directory = workspace.directory / "figures"
    run_report(workspace, directory, "--figures", figure_directory, "--format", file_format)
    assert {path.name: path.read_bytes()[:4] for path in figure_directory.iterdir()} == {
        f"estimates.{file_format}": signature,
        f"fit-data.{file_format}": signature,
    }
    user_file = figure_directory / f"fit-data.{file_format}"
    user_file.write_text("user content")
    # The error is for the user's file, not for the generated figure that is checked before it.
    with pytest.raises(SpecError, match=r"fit-data.*--force"):
        Report(load_results(directory)).save_figures(figure_directory, file_format)
    assert user_file.read_text() == "user content"


def test_invalid_arguments_and_an_edited_report_are_rejected(workspace):
    directory = workspace.solve(ML_SPEC | {"data": [2]}).directory
    assert "--figures" in workspace.run_command("report", directory, "--format", "pdf").stderr
    assert "no result" in workspace.run_command("report", "nowhere").stderr
    (directory / "report.html").write_text("user content")
    assert workspace.run_command("report", directory).exit_code == 2
    page, _ = run_report(workspace, directory, "--force")
    assert page.h1.text == "spec.yaml"


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_browser_shows_the_status_above_the_figures(workspace):
    directory = workspace.solve(UNDETERMINED_SPEC, "--set", f"title='{MARKUP}'", exit_code=3).directory
    run_report(workspace, directory)
    options = CHROMIUM_OPTIONS.split()
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("no-sandbox")
    command = [CHROMIUM, *(f"--{option}" for option in options), (directory / "report.html").as_uri()]
    page = BeautifulSoup(subprocess.run(command, capture_output=True, check=True, timeout=90).stdout, "html.parser")
    assert (page.title.text, page.h1.text) == (f"UNTRUSTED: {MARKUP}", MARKUP)
    screenshot = np.asarray(Image.open("screenshot.png").convert("RGB"))
    status_rows, _ = np.nonzero((screenshot == UNTRUSTED_BACKGROUND_RGB).all(axis=2))
    estimate_rows, _ = np.nonzero((screenshot == ML_ESTIMATE_RGB).all(axis=2))
    assert status_rows.size > 10_000
    assert estimate_rows.size > 50
    assert status_rows.max() < estimate_rows.min()
