"""Run the `bayes` command in the test process, and read its results."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import yaml
from click.testing import CliRunner

from bayescli.cli import main
from bayescli.graph import Program, build_jvp, build_vjp, make_variable
from bayescli.graph.linear import flatten
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun
from support.specs import make_gaussian

ROOT = Path(__file__).parents[2]


@dataclass
class CommandResult:
    """The exit code, the output and the result directory of one command. Indexing reads estimates.npz."""

    exit_code: int
    stdout: str
    stderr: str
    directory: Path

    def __getitem__(self, key):
        return self.arrays[key]

    def __contains__(self, key):
        return key in self.arrays

    @cached_property
    def arrays(self):
        """The arrays of estimates.npz."""
        with np.load(self.directory / "estimates.npz") as archive:
            return dict(archive)

    @cached_property
    def samples(self):
        """The arrays of samples.npz."""
        with np.load(self.directory / "samples.npz") as archive:
            return dict(archive)

    @cached_property
    def summary(self):
        """The content of summary.json."""
        return json.loads((self.directory / "summary.json").read_text())

    @property
    def diagnostics(self):
        """The diagnostics of the last estimate."""
        return list(self.summary["estimates"].values())[-1]

    @property
    def failed_checks(self):
        """The names of the checks that failed."""
        return {check["name"] for check in self.summary["checks"] if not check["passed"]}

    @property
    def notes(self):
        """The messages of all notes, as one string."""
        return " ".join(self.summary["notes"])

    @property
    def note_codes(self):
        """The codes of all notes."""
        return {note["code"] for note in self.summary["note_details"]}


class Workspace:
    """A temporary working directory. A spec is YAML text, or a dict whose NumPy arrays are saved beside it."""

    def __init__(self, directory):
        self.directory = directory
        self._counter = count()

    def write_file(self, spec, name="spec.yaml"):
        """Write `spec`, or any other text, to the file `name`, and return that name."""
        text = spec if isinstance(spec, str) else yaml.safe_dump(self._save_arrays(spec), sort_keys=False)
        (self.directory / name).write_text(text, "utf-8")
        return name

    def _save_arrays(self, value):
        """Return `value` with each array saved to a file and replaced by that file's name."""
        if isinstance(value, np.ndarray):
            name = f"array{next(self._counter)}.npy"
            np.save(self.directory / name, value)
            return name
        if isinstance(value, dict):
            return {key: self._save_arrays(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._save_arrays(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    def run_command(self, *arguments, out="out"):
        """Run `bayes` with `arguments`. `out` names the directory from which the returned object reads results."""
        invocation = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        return CommandResult(invocation.exit_code, invocation.stdout, invocation.stderr, self.directory / out)

    def solve(self, spec, *flags, exit_code=0, name="spec.yaml", out=None):
        """Write `spec`, run `bayes solve` on it, and assert `exit_code` unless that is None."""
        out = out or f"out{next(self._counter)}"
        result = self.run_command("solve", self.write_file(spec, name), "-o", out, *flags, out=out)
        assert exit_code is None or result.exit_code == exit_code, f"exit {result.exit_code}: {result.stderr}"
        return result

    def get_spec_error(self, spec, *flags):
        """Assert that `bayes solve` rejects `spec` with exit code 2 and writes nothing. Return standard error."""
        result = self.solve(spec, *flags, exit_code=2)
        assert not result.directory.exists()
        return result.stderr


def build_model_evaluator(workspace, spec, adjoint=False):
    """Return a function from points (batch, n) to the predictions (batch, m) and Jacobians (batch, m, n) of `spec`.

    The Jacobians come from reverse-mode differentiation if `adjoint` is true, and from forward mode otherwise.
    """
    full_spec = {"noise": make_gaussian(std=1), "estimator": "ML"} | spec
    posterior = ProblemRun(Document.read(workspace.directory / workspace.write_file(full_spec))).plans[0].task.posterior
    coordinates = posterior.x
    prediction = flatten(posterior.predictions[0].node)
    if adjoint:
        direction = make_variable(prediction.shape)
        product = build_vjp(prediction, coordinates, direction)
    else:
        direction = make_variable(coordinates.shape)
        product = build_jvp(prediction, coordinates, direction)
    prediction_program = Program([coordinates], [prediction])
    product_program = Program([coordinates, direction], [product])

    def evaluate_model(points):
        with np.errstate(all="ignore"):
            (rows,) = product_program(points[:, None], np.eye(direction.size))
            return prediction_program(points)[0], rows if adjoint else rows.mT

    return evaluate_model
