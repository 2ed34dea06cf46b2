"""Aggregation of the results of many problems into one result whose arrays have an axis for the problems."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayescli.checkpoint import Tree
from bayescli.core.arrays import Array
from bayescli.core.errors import format_list
from bayescli.core.limits import check_shape
from bayescli.inference.batched.base import BatchSolution
from bayescli.inference.summaries.intervals import IntervalMethod
from bayescli.output.archives import collect_estimate_arrays, collect_sample_arrays
from bayescli.result import Check, Estimate, Note, NoteCode, Result

# In place of the name of an estimate, this marks a check that applies to all estimates.
ALL_ESTIMATES = ""

# A batched solution agrees with an individual one if they differ by less than this fraction of the std.
_STD_TOLERANCE = 0.02
# Corrected limits and stds differ by Monte Carlo error, and by that of a Gaussian which passes only one of the tests.
# Their tolerance is this fraction of the interval's length, for profiles and for draws.
_PROFILE_TOLERANCE = 0.02
_SAMPLING_TOLERANCE = 0.15
_MONTE_CARLO_METHODS = (IntervalMethod.IMPORTANCE_SAMPLING, IntervalMethod.SAMPLING, IntervalMethod.CORRECTED_GAUSSIAN)
# For an array without a std, the tolerance is a fraction of its largest magnitude.
_PREDICTION_TOLERANCE = 1e-3
_VALUE_TOLERANCE = 0.05
# The relative tolerance that is added to either, for rounding errors.
_ROUNDING_TOLERANCE = 1e-9
# The number of problem indices that a message lists.
_MAX_LISTED_PROBLEMS = 5


@dataclass(frozen=True)
class NoteOccurrence:
    """A note on one estimate, with the indices of the problems that it applies to."""

    estimate_name: str
    code: NoteCode
    indices: Array
    # Only a problem that was solved individually has a message.
    message: str = ""


@dataclass
class ResultChunk:
    """The results of the problems `indices`."""

    indices: Array
    # The arrays of estimates.npz, each with a first axis that corresponds to `indices`.
    arrays: dict[str, Array] = field(default_factory=dict)
    # The arrays of samples.npz, for a single problem.
    samples: dict[str, Array] = field(default_factory=dict)
    # The diagnostics `method` and `reason`, by the name of the estimate.
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The name of the interval method of each problem, by the name of the estimate.
    interval_methods: dict[str, Array] = field(default_factory=dict)
    # Each check, with the name of its estimate.
    checks: list[tuple[str, Check]] = field(default_factory=list)
    notes: list[NoteOccurrence] = field(default_factory=list)
    # The files that were read for these problems, as in `FileStore.list_entries`.
    file_entries: list[str] = field(default_factory=list)
    is_individual: bool = False

    @staticmethod
    def from_individual(index: int, result: Result) -> ResultChunk:
        """Convert the `result` of the problem `index`, which was solved individually."""
        indices = np.array([index])
        arrays = {
            key: array for key, array in collect_estimate_arrays(result).items() if key not in result.named_arrays
        }
        methods = {}
        notes = []
        for name, estimate in result.estimates.items():
            arrays |= _label_scalars(name, estimate.tuned)
            if "chi_squared" in estimate.diagnostics:
                arrays[f"{name}_chi_squared"] = estimate.diagnostics["chi_squared"]
            methods[name] = {"method": estimate.diagnostics["method"], "reason": "each problem is solved individually"}
            notes += [NoteOccurrence(name, note.code, indices, note.message) for note in estimate.notes]
        arrays = {key: np.asarray(array)[None] for key, array in arrays.items()}
        samples = collect_sample_arrays(result)
        interval_methods = {
            name: np.array([estimate.diagnostics.get("interval", IntervalMethod.NONE)], object)
            for name, estimate in result.estimates.items()
        }
        return ResultChunk(
            indices, arrays, samples, methods, interval_methods, result.checks, notes, is_individual=True
        )

    @staticmethod
    def from_batch(solutions: dict[str, BatchSolution], truth: dict[str, Array], template: Result) -> ResultChunk:
        """Convert batched `solutions` of the same problems, keeping those that are reliable for every estimate.

        `template` is the result of a single problem.
        """
        reliable_mask = np.logical_and.reduce([solution.is_reliable for solution in solutions.values()])
        indices = next(iter(solutions.values())).rows
        estimates = {name: solution.estimate for name, solution in solutions.items()}
        batch_result = replace(template, estimates=estimates, truth=truth, named_arrays={}, trusted_mask=reliable_mask)
        arrays = collect_estimate_arrays(batch_result)
        del arrays["trusted"]
        chunk = ResultChunk(indices[reliable_mask])
        for name, solution in solutions.items():
            arrays |= _label_scalars(name, solution.scalars)
            chunk.methods[name] = solution.estimate.diagnostics
            chunk.interval_methods[name] = solution.interval_methods[reliable_mask]
            for code, note_mask in solution.notes.items():
                chunk.notes.append(NoteOccurrence(name, code, indices[reliable_mask & note_mask]))
        single_shapes = {key: array.shape for key, array in collect_estimate_arrays(template).items()}
        for key, array in arrays.items():
            if array.shape == single_shapes.get(key):
                # The array is common to all problems.
                chunk.arrays[key] = np.broadcast_to(array, (chunk.indices.size, *array.shape))
            else:
                chunk.arrays[key] = array[reliable_mask]
        return chunk

    def without(self, indices: Array) -> ResultChunk:
        """Return a copy without the problems `indices`."""
        if not indices.size:
            return self
        retained_mask = ~np.isin(self.indices, indices)
        return replace(
            self,
            indices=self.indices[retained_mask],
            arrays={key: array[retained_mask] for key, array in self.arrays.items()},
            interval_methods={name: methods[retained_mask] for name, methods in self.interval_methods.items()},
            notes=[replace(note, indices=note.indices[~np.isin(note.indices, indices)]) for note in self.notes],
        )

    def agrees_with(self, reference: ResultChunk) -> bool:
        """Return whether the one problem of `reference` passed its checks and has the same results here.

        Only the predictions must agree if the two solutions are at different but equivalent modes. A problem that is
        absent here agrees trivially.
        """
        positions = np.flatnonzero(self.indices == reference.indices[0])
        if not positions.size:
            return True
        used_methods = {methods[positions[0]] for methods in self.interval_methods.values()}
        used_methods |= {methods[0] for methods in reference.interval_methods.values()}
        mismatched_keys = [
            key
            for key in self.arrays.keys() & reference.arrays.keys()
            if not _is_close(self.arrays[key][positions[0]], reference, key, used_methods)
        ]
        is_other_mode = any(key.endswith(("_ML", "_MAP")) for key in mismatched_keys)
        if is_other_mode and any(note.code == NoteCode.EQUIVALENT_MODE for note in reference.notes):
            mismatched_keys = [key for key in mismatched_keys if "_prediction" in key]
        return not mismatched_keys and all(check.passed for _, check in reference.checks)

    def to_tree(self) -> Tree:
        """Return everything but `arrays` as a tree, whose keys are part of the checkpoint format."""
        return {
            "rows": self.indices,
            "samples": self.samples,
            "methods": self.methods,
            "interval_methods": {name: list(map(str, methods)) for name, methods in self.interval_methods.items()},
            "checks": [[name, vars(check)] for name, check in self.checks],
            "notes": [[note.estimate_name, note.code.value, note.message, note.indices] for note in self.notes],
            "file_entries": self.file_entries,
            "is_individual": self.is_individual,
        }

    @staticmethod
    def from_tree(tree: Tree, all_arrays: Mapping[str, Array]) -> ResultChunk:
        """Invert `to_tree`. `all_arrays` have a first axis for all problems."""
        return ResultChunk(
            indices=tree["rows"],
            arrays={key: array[tree["rows"]] for key, array in all_arrays.items()},
            samples=tree["samples"],
            methods=tree["methods"],
            interval_methods={
                name: np.array(methods, object) for name, methods in tree.get("interval_methods", {}).items()
            },
            checks=[(name, Check(**fields)) for name, fields in tree["checks"]],
            notes=[NoteOccurrence(name, NoteCode(code), indices, text) for name, code, text, indices in tree["notes"]],
            file_entries=tree["file_entries"],
            is_individual=tree["is_individual"],
        )


def _label_scalars(estimate_name: str, scalars: Mapping[str, Any]) -> dict[str, Array]:
    """Return `scalars`, whose keys may be dotted, under their names in estimates.npz."""
    return {f"{estimate_name}_{key.replace('.', '_')}": value for key, value in scalars.items()}


def _is_close(values: Array, reference: ResultChunk, key: str, interval_methods: set[str]) -> bool:
    """Return whether `values` match the array `key` of the one problem of `reference`.

    `interval_methods` are those that either solution used.
    """
    expected = reference.arrays[key][0]
    value_key = re.sub("(_std|_lower|_upper)$", "", key)
    std_key = f"{value_key}_std"
    has_draws = not interval_methods.isdisjoint(_MONTE_CARLO_METHODS)
    is_limit = key.endswith(("_lower", "_upper")) and f"{value_key}_lower" in reference.arrays
    if has_draws and (key == std_key or key.endswith("_covariance")):
        # The moments of a heavy-tailed quantity depend on rare draws, so only its limits are compared.
        return True
    if is_limit and (has_draws or IntervalMethod.PROFILE in interval_methods):
        lengths = reference.arrays[f"{value_key}_upper"][0] - reference.arrays[f"{value_key}_lower"][0]
        tolerance = (_SAMPLING_TOLERANCE if has_draws else _PROFILE_TOLERANCE) * abs(lengths)
    elif key.endswith("_chi_squared"):
        tolerance = _VALUE_TOLERANCE * np.maximum(expected, 1)
    elif std_key in reference.arrays:
        tolerance = _STD_TOLERANCE * abs(reference.arrays[std_key][0])
    else:
        fraction = _PREDICTION_TOLERANCE if "_prediction" in key else _VALUE_TOLERANCE
        tolerance = fraction * np.nanmax(abs(expected), initial=0)
    return bool(np.isclose(values, expected, _ROUNDING_TOLERANCE, np.nan_to_num(tolerance), equal_nan=True).all())


class ResultAggregator:
    """Collects chunks of results in any order. An array that a problem lacks is NaN for that problem."""

    def __init__(self, problem_count: int) -> None:
        self._problem_count = problem_count
        self._arrays: dict[str, Array] = {}
        # The chunks without their arrays, which are copied into `_arrays`.
        self._chunks: list[ResultChunk] = []
        self._finished_mask = np.zeros(problem_count, bool)

    def add(self, chunk: ResultChunk, is_finished: bool = True) -> None:
        """Add `chunk`. Unless `is_finished`, a resumed run solves its problems again."""
        self._store_arrays(chunk)
        self._chunks.append(replace(chunk, arrays={}))
        self._finished_mask[chunk.indices] = is_finished

    def add_timeout(self, template: Result, check: Check) -> None:
        """Fail `check` for every unfinished problem. Each array of `template` then exists, if only as NaN."""
        unfinished_indices = self.list_unfinished()
        template_chunk = ResultChunk.from_individual(0, template)
        self._store_arrays(template_chunk.without(template_chunk.indices))
        methods = {name: method | {"reason": "max_time ran out"} for name, method in template_chunk.methods.items()}
        self._chunks.append(ResultChunk(unfinished_indices, methods=methods, checks=[(ALL_ESTIMATES, check)]))

    def list_unfinished(self) -> Array:
        """Return the indices of the problems that have no result, or one that `max_time` ended early."""
        return np.flatnonzero(~self._finished_mask)

    def to_tree(self) -> Tree:
        """Return the finished problems in the form that a checkpoint stores."""
        chunks = [chunk.to_tree() for chunk in self._chunks if self._finished_mask[chunk.indices].all()]
        return {"arrays": self._arrays, "parts": chunks}

    def restore(self, tree: Tree) -> None:
        """Add the problems that `to_tree` returned in an earlier run."""
        for chunk_tree in tree["parts"]:
            self.add(ResultChunk.from_tree(chunk_tree, tree["arrays"]))

    def build_result(self, template: Result, seconds: float) -> Result:
        """Return the result of all problems. `template` is the result of one, and `seconds` is the total time."""
        chunks = sorted(self._chunks, key=lambda chunk: chunk.indices[0])
        estimates = {
            name: Estimate(
                {},
                diagnostics=_merge_diagnostics(chunks, name, estimate.diagnostics["level"], seconds),
                checks=self._merge_checks(chunks, name),
                notes=self._merge_notes(chunks, name),
            )
            for name, estimate in template.estimates.items()
        }
        # samples.npz does not record which estimate its draws belong to.
        estimates[next(reversed(estimates))].samples = self._merge_samples(chunks)
        trusted_mask = np.ones(self._problem_count, bool)
        for chunk in chunks:
            if not all(check.passed for _, check in chunk.checks):
                trusted_mask[chunk.indices] = False
        return Result(
            title=template.title,
            estimates=estimates,
            truth={},
            simulated_data=[],
            has_numbered_observations=template.has_numbered_observations,
            sizes=template.sizes | {"each": self._problem_count},
            named_arrays=template.named_arrays | self._arrays,
            complex_keys=set(),
            trusted_mask=trusted_mask,
        )

    def _store_arrays(self, chunk: ResultChunk) -> None:
        for key, values in chunk.arrays.items():
            if key not in self._arrays:
                shape = (self._problem_count, *values.shape[1:])
                check_shape(shape)
                self._arrays[key] = np.full(shape, np.nan, values.dtype if values.dtype.kind == "c" else float)
            self._arrays[key][chunk.indices] = values

    def _merge_checks(self, chunks: list[ResultChunk], estimate_name: str) -> list[Check]:
        """Return one check for each name, which fails if it fails for any problem."""
        failures_by_name: dict[str, list[tuple[Array, Check]]] = {}
        for chunk in chunks:
            for name, check in chunk.checks:
                if name in (estimate_name, ALL_ESTIMATES):
                    failures = failures_by_name.setdefault(check.name, [])
                    if not check.passed:
                        failures.append((chunk.indices, check))
        checks = []
        for name, failures in failures_by_name.items():
            if not failures:
                checks.append(Check(name, True, "no problem fails it", {"problems": 0}))
                continue
            failed_indices = np.unique(np.concatenate([indices for indices, _ in failures]))
            _, first_failure = failures[0]
            message = f"{self._format_problems(failed_indices)}. In the first, {first_failure.message}"
            checks.append(Check(name, False, message, {"problems": failed_indices.size}, first_failure.code))
        return checks

    def _merge_notes(self, chunks: list[ResultChunk], estimate_name: str) -> list[Note]:
        """Return one note for each code, which lists its problems and quotes the first message that there is."""
        occurrences_by_code: dict[NoteCode, list[NoteOccurrence]] = {}
        for chunk in chunks:
            for occurrence in chunk.notes:
                if occurrence.estimate_name == estimate_name and occurrence.indices.size:
                    occurrences_by_code.setdefault(occurrence.code, []).append(occurrence)
        notes = []
        for code, occurrences in occurrences_by_code.items():
            indices = np.unique(np.concatenate([occurrence.indices for occurrence in occurrences]))
            message = f"{code.label} {self._format_problems(indices)}."
            example = next((occurrence for occurrence in occurrences if occurrence.message), None)
            if example:
                message += f" In problem {example.indices[0]}, {example.message}"
            notes.append(Note(code, message))
        return notes

    def _merge_samples(self, chunks: list[ResultChunk]) -> dict[str, Array]:
        """Return the draws of each quantity, of shape (chains, draws, problems, ...).

        The chains of each problem are truncated to the smallest count, and thinned to the shortest length.
        """
        sampled_chunks = [chunk for chunk in chunks if chunk.samples]
        if not sampled_chunks:
            return {}
        samples = {}
        for name, first_draws in sampled_chunks[0].samples.items():
            chain_count, draw_count = np.min([chunk.samples[name].shape[:2] for chunk in sampled_chunks], axis=0)
            shape = (chain_count, draw_count, self._problem_count, *first_draws.shape[2:])
            check_shape(shape)
            samples[name] = np.full(shape, np.nan, first_draws.dtype)
            for chunk in sampled_chunks:
                draws = chunk.samples[name]
                draw_indices = np.arange(draw_count) * draws.shape[1] // draw_count
                samples[name][:, :, chunk.indices[0]] = draws[:chain_count, draw_indices]
        return samples

    def _format_problems(self, indices: Array) -> str:
        listing = format_list(indices.tolist(), _MAX_LISTED_PROBLEMS)
        return f"in {indices.size:,} of {self._problem_count:,} problems ({listing})"


def _merge_diagnostics(chunks: list[ResultChunk], estimate_name: str, level: float, seconds: float) -> dict[str, Any]:
    """Return the method and reason of the largest chunk, and the numbers of problems by interval method and route."""
    solved_chunks = [chunk for chunk in chunks if estimate_name in chunk.methods]
    largest_chunk = max(solved_chunks, key=lambda chunk: chunk.indices.size)
    individual_count = sum(chunk.indices.size for chunk in solved_chunks if chunk.is_individual)
    interval_counts: Counter[str] = Counter()
    for chunk in solved_chunks:
        interval_counts.update(map(str, chunk.interval_methods.get(estimate_name, ())))
    return largest_chunk.methods[estimate_name] | {
        "interval": ", ".join(method for method, _ in interval_counts.most_common()) or IntervalMethod.NONE,
        "interval_counts": dict(interval_counts.most_common()),
        "level": level,
        "seconds": seconds,
        "solved_alone": individual_count,
    }
