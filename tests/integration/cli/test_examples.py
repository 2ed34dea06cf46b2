"""Every example in specs/, and `bayes new`."""

import numpy as np
import pytest
from support import ROOT

from bayescli.graph import Program, build_jvp, build_vjp, make_variable
from bayescli.graph.linear import flatten
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun

EXAMPLES = sorted((ROOT / "specs").rglob("*.yaml"))
EXAMPLES_WITH_MODELS = [path for path in EXAMPLES if "forward:" in path.read_text("utf-8")]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_solves_with_its_documented_exit_code(workspace, path):
    assert workspace.run_command("new", path.stem, "-o", "first.yaml").exit_code == 0
    assert (workspace.directory / "first.yaml").read_bytes() == path.read_bytes()
    result = workspace.run_command("solve", "first.yaml", out="results/first")
    expected_exit_code = 3 if path.parent.name == "pitfalls" else 0
    assert result.exit_code == expected_exit_code, result.stderr
    assert result.summary["title"] in workspace.run_command("new").stdout


@pytest.mark.parametrize("path", EXAMPLES_WITH_MODELS, ids=lambda path: path.stem)
def test_example_model_satisfies_the_adjoint_identity(path, rng):
    values = {key: value for key, value in Document.read(path).values.items() if key not in ("sweep", "each")}
    posterior = ProblemRun(Document(path, values)).plans[0].task.posterior
    coordinates = posterior.x
    point = np.clip(0.5, posterior.lower, posterior.upper)
    for prediction in posterior.predictions:
        output = flatten(prediction.node)
        tangent_node = make_variable(coordinates.shape)
        cotangent_node = make_variable(output.shape)
        products = [build_jvp(output, coordinates, tangent_node), build_vjp(output, coordinates, cotangent_node)]
        program = Program([coordinates, tangent_node, cotangent_node], products)
        tangent = rng.normal(size=coordinates.size)
        cotangent = rng.normal(size=output.size)
        with np.errstate(all="ignore"):
            jvp, vjp = program(point, tangent, cotangent)
        assert jvp @ cotangent == pytest.approx(tangent @ vjp, abs=1e-6 * abs(jvp) @ abs(cotangent))


def test_ill_posed_example_has_an_accurate_map_and_a_note_on_ml(workspace):
    result = workspace.run_command("solve", ROOT / "specs" / "ill_posed.yaml", "-o", "out")
    errors = {name: estimate["truth"]["f"]["relative_error"] for name, estimate in result.summary["estimates"].items()}
    assert errors["MAP"] < 0.05 < 10 < errors["ML"]
    first_note = result.summary["note_details"][0]
    assert (first_note["estimates"], first_note["code"]) == (["ML"], "ill_posed")


def test_new_does_not_overwrite_a_file(workspace):
    path = workspace.directory / "existing.yaml"
    path.write_text("existing content")
    assert workspace.run_command("new", "deconvolution", "-o", path.name).exit_code == 2
    assert path.read_text() == "existing content"


def test_new_suggests_a_similar_name(workspace):
    assert "'deconvolution'" in workspace.run_command("new", "deconvolve").stderr
