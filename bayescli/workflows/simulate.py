"""The work of `bayes simulate`: true values from a spec's prior, and data from those values."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from bayescli.core.arrays import Array, create_random_stream
from bayescli.core.errors import SpecError, format_key_path
from bayescli.core.limits import check_shape
from bayescli.core.progress import ProgressCallback
from bayescli.files import FileStore
from bayescli.inference.task import UnknownValues
from bayescli.output import atomic_write
from bayescli.output.archives import write_npz
from bayescli.problem import Problem
from bayescli.spec.build import add_inputs, build_problem
from bayescli.spec.document import Document
from bayescli.spec.quantities import check_true_auto_keys, read_true_auto_values
from bayescli.spec.schema import Spec, validate_spec
from bayescli.spec.scope import Scope
from bayescli.workflows.in_memory import solve_in_memory
from bayescli.workflows.priors import draw_from_prior
from bayescli.workflows.run import ProblemRun

# The array that holds the seed. It also identifies a file as a simulation, which may be replaced without `--force`.
_SEED_ARRAY_NAME = "simulated_with_seed"
# The settings of a distribution that may be `auto`.
_HYPERPARAMETER_SETTINGS = ("std", "log_std", "scale", "length")


@dataclass
class Simulation:
    """True values of the unknowns of a problem, from which any number of data sets can be simulated."""

    document: Document
    # These have a number in place of each `auto` value of `document` that a simulation depends on.
    spec: Spec
    problem: Problem
    # Each array has a first axis for the draws.
    truths: UnknownValues
    # Those numbers, by their dotted keys.
    auto_values: dict[str, float]
    # Messages about the values that could not be drawn.
    notes: list[str]

    @staticmethod
    def from_document(
        document: Document, files: FileStore, count: int, keep_truth: bool, progress: ProgressCallback
    ) -> Simulation:
        """Draw `count` true values from the prior, or with `keep_truth` repeat the spec's `truth` that many times."""
        with document.locate_errors(), np.errstate(all="ignore"):
            spec = validate_spec(document.values)
            _check_simulable(spec)
            auto_values, notes = _choose_auto_values(document, spec, files, keep_truth)
            if auto_values:
                spec = validate_spec(_fix_auto_values(document, auto_values).values)
            specified_names = set(spec.truth)
            if _lacks_truth_for_data(spec):
                spec = spec.model_copy(update={"truth": _draw_placeholder_truth(spec, files, progress) | spec.truth})
            problem = build_problem(spec, Scope(files, spec.flatten))
            check_shape((count, problem.size + problem.data_count))
            specified_truth = {name: problem.truth[name] for name in problem.unknowns if name in specified_names}
            if not keep_truth:
                truths, prior_notes = draw_from_prior(problem, specified_truth, count, spec.seed, progress)
                return Simulation(document, spec, problem, truths, auto_values, notes + prior_notes)
            missing_names = problem.unknowns.keys() - specified_names
            if missing_names:
                raise SpecError(f"there is no true {min(missing_names)} to keep. Add it.", "truth")
            truths = {name: np.broadcast_to(value, (count, *value.shape)) for name, value in specified_truth.items()}
            return Simulation(document, spec, problem, truths, auto_values, notes)

    def iter_cases(self) -> Iterator[tuple[UnknownValues, dict[str, Array]]]:
        """Yield each truth, with data that are simulated from it under their dotted keys in the spec."""
        rng = create_random_stream(self.spec.seed, "simulation")
        for values in zip(*self.truths.values(), strict=True):
            truth = dict(zip(self.truths, map(np.asarray, values), strict=True))
            data_by_key = {}
            with self.document.locate_errors(), np.errstate(all="ignore"):
                for (key, _), observation in zip(self.spec.keyed_observations, self.problem.observations, strict=True):
                    assert observation.simulate_data
                    data = observation.simulate_data(truth, rng)
                    data_by_key[format_key_path((*key, "data"))] = observation.join_complex_parts(data)
            yield truth, data_by_key

    def build_arrays(self, stacked: bool) -> dict[str, Array]:
        """Return the data and the truths under their names in a result.

        If `stacked`, each array has a first axis for the draws. Otherwise only the first draw is returned.
        """
        draws_by_observation = zip(*(data_by_key.values() for _, data_by_key in self.iter_cases()), strict=True)
        arrays = {
            f"data_{index}" if self.spec.observations else "data": np.array(draws)
            for index, draws in enumerate(draws_by_observation)
        }
        arrays |= {f"{name}_truth": draws for name, draws in self.truths.items()}
        if not stacked:
            arrays = {key: draws[0] for key, draws in arrays.items()}
        return arrays | {_SEED_ARRAY_NAME: np.array(float(self.spec.seed))}


def check_output_path(path: Path, force: bool) -> None:
    """Raise `SpecError` if `path` is not an NPZ name, or is a file other than a simulation and `force` is false."""
    if path.suffix != ".npz":
        raise SpecError("the draws are written as NPZ. Give a name that ends in .npz.", location=str(path))
    atomic_write.check_writable(path, _is_simulation_file, force)


def write_simulation(path: Path, arrays: dict[str, Array]) -> None:
    """Write the `arrays` of a simulation to the NPZ file `path` atomically."""
    atomic_write.write_atomically(path, lambda stream: write_npz(stream, arrays))


def _check_simulable(spec: Spec) -> None:
    for key in ("sweep", "each"):
        if getattr(spec, key):
            raise SpecError(f"only one problem can be simulated at a time. Add --set {key}=null.", key)
    if not spec.keyed_observations:
        raise SpecError("there is no forward model to simulate. Add data, forward and noise.")


def _lacks_truth_for_data(spec: Spec) -> bool:
    """Return whether `spec` has simulated data, and an unknown without a true value."""
    has_simulated_data = any(settings.data_source is None for _, settings in spec.keyed_observations)
    return has_simulated_data and not spec.truth.keys() >= spec.unknowns.keys()


def _choose_auto_values(
    document: Document, spec: Spec, files: FileStore, keep_truth: bool
) -> tuple[dict[str, float], list[str]]:
    """Return the number at which to simulate each `auto` value, by its dotted key, and a message for each tuned one.

    The default priors are improper, so a value is not drawn. It is given under `truth`, or tuned on the spec's data.
    """
    keys = [key for block in ("prior", "noise", "observations") for key in _find_auto_keys(document.values, block)]
    if not keys:
        return {}, []
    scope = Scope(files, spec.flatten)
    add_inputs(spec, scope)
    values = read_true_auto_values(spec, scope)
    check_true_auto_keys(values, keys)
    missing_keys = [key for key in keys if key not in values and not (keep_truth and key.startswith("prior"))]
    # Without data, building the problem raises the error that asks for the missing values.
    if not missing_keys or _lacks_truth_for_data(spec):
        return values, []
    is_likelihood_only = all(options.type == "ML" for _, options in spec.keyed_estimators) and not any(
        key.startswith("prior") for key in missing_keys
    )
    estimator = {"type": "ML" if is_likelihood_only else "MAP", "spread": False}
    tuning_document = _fix_auto_values(document, values).with_changes({"estimator": estimator})
    (estimate,) = solve_in_memory(ProblemRun(tuning_document, files), with_metadata=False).estimates.values()
    notes = [
        f"{key} is auto, so it is simulated at {estimate.tuned[key]:.3g}, its tuned value for the spec's data. "
        "To choose another, add that key under `truth`."
        for key in missing_keys
    ]
    return values | {key: estimate.tuned[key] for key in missing_keys}, notes


def _find_auto_keys(container: Any, key: str | int) -> list[str]:
    """Return the dotted keys of the `auto` hyperparameters within the entry `key` of a part of a spec."""
    value = container.get(key) if isinstance(container, dict) else container[key]
    if isinstance(value, str):
        return [str(key)] if value == "auto" and key in _HYPERPARAMETER_SETTINGS else []
    if key == "forward" or not isinstance(value, dict | list):
        return []
    children = value if isinstance(value, dict) else range(len(value))
    return [f"{key}.{suffix}" for child in children for suffix in _find_auto_keys(value, child)]


def _fix_auto_values(document: Document, values: dict[str, float]) -> Document:
    """Return `document` with the numbers `values` at their dotted keys, which are removed from `truth`."""
    truth = {name: source for name, source in document.values.get("truth", {}).items() if name not in values}
    return document.with_changes({**values, "truth": truth})


def _draw_placeholder_truth(spec: Spec, files: FileStore, progress: ProgressCallback) -> dict[str, object]:
    """Return one draw from the prior, because a spec whose data are simulated cannot be built without a truth."""
    removed_keys = dict.fromkeys(("data", "forward", "noise", "approximation_error", "predict"))
    prior_spec = spec.model_copy(update=removed_keys | {"observations": [], "derived": {}})
    prior_problem = build_problem(prior_spec, Scope(files, spec.flatten))
    draws, _ = draw_from_prior(prior_problem, prior_problem.truth, 1, spec.seed, progress)
    return {name: values[0].tolist() for name, values in draws.items()}


def _is_simulation_file(path: Path) -> bool:
    with suppress(OSError, BadZipFile), ZipFile(path) as archive:
        return f"{_SEED_ARRAY_NAME}.npy" in archive.namelist()
    return False
