"""The commands, specs, links and lists in the README and in docs/ agree with the product."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from matplotlib import pyplot
from scipy import io
from support import ROOT, make_gaussian

from bayescli.graph.functions import FUNCTIONS
from bayescli.inference.methods import METHODS
from bayescli.result import TIMEOUT_CHECK, NoteCode
from bayescli.solvers.mcmc import SAMPLERS
from bayescli.spec.reference import render_reference

PAGE_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = {path.stem: path.read_text("utf-8") for path in PAGE_PATHS}
SKIPPED_COMMAND = re.compile(r"(make|pip|curl|wget|dask) |.* --cluster ")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
MAX_IMAGE_BYTES = 60_000
# These commands create the spec or the result that a page assumes the reader to have.
SETUP_COMMANDS = {
    "batches": ["bayes new decay_fit -o decay.yaml"],
    "report": ["bayes new decay_fit -o decay_fit.yaml", "bayes solve decay_fit.yaml --set estimator=MAP"],
    "sampling": ["bayes new hierarchical -o spec.yaml"],
}


def find_code_blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def list_specs(needs_download):
    return [
        pytest.param(page, spec, id=page)
        for page in PAGES
        for spec in find_code_blocks("yaml", page)
        if spec.startswith("# Needs a download") == needs_download
    ]


def save_files(workspace, page):
    """Save each code block of `page` whose first line is a comment with a file name."""
    for name, text in re.findall(r"```\w+\n(?=# (\w+\.\w+)\n)(.*?)```", PAGES[page], re.DOTALL):
        workspace.write_file(text, name)


def run_shell_line(workspace, line):
    """Run `line` and return its output. Assert the exit code that its comment gives, which defaults to 0."""
    arguments = shlex.split(line, comments=True)
    if arguments[0] == "bayes" and not {">", "|", "||", "&&"} & set(arguments):
        result = workspace.run_command(*arguments[1:])
        exit_code = result.exit_code
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        result = subprocess.run(line, shell=True, capture_output=True, text=True, env=os.environ | {"PATH": path})
        exit_code = result.returncode
    comment = re.search(r"# exits with (\d+)", line)
    expected_exit_code = int(comment[1]) if comment else 0
    assert exit_code == expected_exit_code, f"{line}\n{result.stderr}"
    return result.stdout + result.stderr


def split_numbers(line):
    """Return the words of `line` with each number replaced by 0, and those numbers."""
    return NUMBER.sub("0", line).split(), [float(number) for number in NUMBER.findall(line)]


def assert_output_matches(expected_output, actual_output):
    """Assert that each expected line is a prefix of an actual line, with numbers equal up to Monte Carlo error."""
    actual_lines = [split_numbers(line) for line in actual_output.splitlines()]
    for line in filter(None, expected_output.splitlines()):
        expected_words, expected_numbers = split_numbers(line)
        matches = [numbers for words, numbers in actual_lines if words[: len(expected_words)] == expected_words]
        assert matches, f"{line}\n{actual_output}"
        assert matches[0][: len(expected_numbers)] == pytest.approx(expected_numbers, rel=0.15), line


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks("sh", page)])
def test_commands_run_in_order_and_print_the_documented_output(workspace, page):
    save_files(workspace, page)
    for line in SETUP_COMMANDS.get(page, []):
        run_shell_line(workspace, line)
    for script, expected_output in re.findall(r"```sh\n(.*?)```(?:\s+```text\n(.*?)```)?", PAGES[page], re.DOTALL):
        lines = [line for line in script.replace("\\\n", "").splitlines() if line and not SKIPPED_COMMAND.match(line)]
        assert_output_matches(expected_output, "".join(run_shell_line(workspace, line) for line in lines))


@pytest.mark.parametrize(("page", "spec"), list_specs(needs_download=False))
def test_spec_solves_without_notes(workspace, page, spec):
    save_files(workspace, page)
    summary_paths = workspace.solve(spec, "--jobs", 1).directory.rglob("summary.json")
    assert {len(json.loads(path.read_text())["notes"]) for path in summary_paths} == {0}


@pytest.mark.parametrize(("page", "spec"), list_specs(needs_download=True))
def test_real_data_spec_accepts_files_with_the_published_layout(workspace, rng, page, spec):
    directory = workspace.directory
    chord_lengths = np.maximum(1 - np.linspace(-1.2, 1.2, 560) ** 2, 0) ** 0.5
    scan = {"sinogram": np.tile(chord_lengths, (721, 1)), "parameters": {"angles": np.arange(721) / 2}}
    io.savemat(directory / "htc2022_ta_full.mat", {"CtDataFull": scan})
    pairs = np.eye(16) - np.roll(np.eye(16), 1, 0)
    io.savemat(directory / "datamat_1_0.mat", {"CurrentPattern": np.tile(pairs, 5)[:, :79], "MeasPattern": pairs})
    io.savemat(directory / "datamat_4_4.mat", {"Uel": rng.random((16, 79))})
    io.savemat(directory / "im01_ker01.mat", {"y": rng.random((255, 255)), "f": rng.random((19, 19))})
    np.savetxt(directory / "MW002-030000_0001.ASC", rng.random((200, 9)))
    assert workspace.run_command("check", workspace.write_file(spec)).exit_code == 0


def test_tank_plot_has_the_physical_orientation(workspace):
    spec = yaml.safe_load((ROOT / "specs" / "impedance_tomography.yaml").read_text("utf-8"))
    spec["forward"]["electrodes"]["count"] = 8
    spec["inputs"]["pairs"] = np.eye(8) - np.roll(np.eye(8), 1, 0)
    spec["unknowns"] = {"f": {"shape": [16, 16]}}
    spec["data"] = {"simulated": {}}
    spec["noise"] = make_gaussian(std=0.01)
    spec["estimator"] = {"type": "MAP", "method": "gauss_newton_cg"}
    workspace.solve(spec, out="results/tank")

    pyplot.switch_backend("agg")
    exec(*find_code_blocks("python", "impedance-tomography"), {})
    axes_image = pyplot.gci()
    pyplot.close()
    image = axes_image.get_array()
    left, right, bottom, top = axes_image.get_extent()
    row_fraction, column_fraction = (np.array(np.unravel_index(image.argmax(), image.shape)) + 0.5) / 16
    metal_position = (left + column_fraction * (right - left), top + row_fraction * (bottom - top))
    assert metal_position == pytest.approx((6, 2), abs=2)
    assert image.mask[0, 0]


def test_arviz_reads_the_samples(workspace):
    result = workspace.run_command("solve", ROOT / "specs" / "monte_carlo.yaml", out="results/monte_carlo")
    namespace = {}
    exec(*find_code_blocks("python", "results"), namespace)
    assert namespace["draws"].posterior["area"].mean() == pytest.approx(result["area_CM"])


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.stem)
def test_links_and_images_resolve(path):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[path.stem]):
        target_text = (path.parent / target if target else path).read_text("utf-8")
        headings = re.findall("# (.*)", target_text)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert anchor in ("", *anchors), target
    for image_path in re.findall(r'<img src="(.*?)"', PAGES[path.stem]):
        assert (path.parent / image_path).stat().st_size < MAX_IMAGE_BYTES


def test_readme_links_to_every_page():
    assert [path for path in PAGE_PATHS[1:] if f"({path.relative_to(ROOT).as_posix()})" not in PAGES["README"]] == []


def test_architecture_names_only_existing_files():
    paths = re.findall(r"`([\w/]+\.py)`", PAGES["architecture"])
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in (ROOT, ROOT / "bayescli"))] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [("formulas", FUNCTIONS), ("methods", {method.name for method in METHODS} - {*SAMPLERS}), ("sampling", SAMPLERS)],
)
def test_every_registered_name_is_documented(page, names):
    assert names
    assert [name for name in names if f"`{name}`" not in PAGES[page]] == []


def test_reference_is_up_to_date():
    assert PAGES["reference"] == render_reference(), "run `make docs`"


def test_reference_has_unique_anchors():
    headings = [text.replace("`", "").lower() for text in re.findall("^#+ (.*)", render_reference(), re.MULTILINE)]
    assert len(set(headings)) == len(headings)


def test_documented_checks_are_those_of_the_source():
    check_names = {TIMEOUT_CHECK}
    for path in (ROOT / "bayescli").rglob("*.py"):
        source = path.read_text("utf-8")
        if "Check(" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            match node:
                # A call without a literal name copies a check that was created elsewhere.
                case ast.Call(func=ast.Name(id="Check"), args=[ast.Constant(value=name), *_]):
                    check_names.add(name)
    assert check_names == set(re.findall(r"^\| `(\w+)` \| [^|]+ \| [^|]+ \|$", PAGES["checks"], re.MULTILINE))


def test_documented_note_codes_are_those_of_the_source():
    notes_section = PAGES["checks"].partition("## Notes")[2]
    assert set(re.findall(r"^\| `(\w+)` \|", notes_section, re.MULTILINE)) == {code.value for code in NoteCode}
