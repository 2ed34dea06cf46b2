"""The set of problems that `each` describes: one template document, and the arrays that are sliced for each problem."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from bayescli.core.arrays import Array, describe_shape
from bayescli.core.errors import KeyPath, SpecError, attach_key, format_key_path, suggest_name
from bayescli.core.limits import MAX_EACH_PROBLEMS
from bayescli.files import FileStore
from bayescli.settings import ArraySource
from bayescli.spec.document import Document
from bayescli.spec.schema import Spec
from bayescli.spec.scope import Scope


@dataclass(frozen=True)
class ProblemSet:
    """Problems that differ only in their seed and in their slice of `tables` along the first axis."""

    # The spec without `each`. It refers to each of `tables` as a file, by its label.
    document: Document
    tables: dict[str, Array]

    @staticmethod
    def from_spec(document: Document, spec: Spec, files: FileStore) -> ProblemSet:
        """Load the arrays that `spec.each` lists, and rewrite `document` to refer to them."""
        input_names = _list_sliced_inputs(spec)
        data_sources = _get_sliced_data(spec)
        scope = Scope(files.with_arrays(document.in_memory_arrays), spec.flatten)
        table_inputs = document.find_required_inputs(input_names, list(data_sources.values()))
        for name in table_inputs:
            with attach_key("inputs", name):
                scope.add_input(name, spec.inputs[name])

        tables = {}
        table_keys = {}
        inputs = dict(document.values.get("inputs", {}))
        sources: dict[KeyPath, ArraySource] = {("inputs", name): name for name in input_names}
        for key, source in (sources | data_sources).items():
            with attach_key(*key):
                table, has_ambiguous_order = scope.load_unconverted(source)
            # The suffix .npy marks an array as being in NumPy's row-major order.
            label = f"<{format_key_path(key)} of each>{'' if has_ambiguous_order else '.npy'}"
            tables[label] = table
            table_keys[label] = format_key_path(key)
            if key in data_sources:
                name = f"_{'_'.join(map(str, key))}"
                document = document.with_changes({format_key_path(key): name})
            else:
                name = str(key[-1])
            inputs[name] = {"file": label}
        document = replace(document, values=document.values | {"inputs": inputs}).without_keys("each")

        # An input that only served to compute the tables is not evaluated again for each problem.
        other_values = document.without_keys("inputs").values
        model_arguments = _list_possible_arguments(document, spec, table_inputs)
        used_inputs = document.find_required_inputs(other_values, model_arguments)
        template = replace(document, values=other_values | {"inputs": used_inputs})
        return ProblemSet(template, _align_tables(tables, table_keys))

    def __len__(self) -> int:
        return len(next(iter(self.tables.values())))

    def select(self, indices: Array) -> ProblemSet:
        """Return the subset of the problems at `indices`."""
        return ProblemSet(self.document, {label: table[indices] for label, table in self.tables.items()})

    def build_document(self, local_index: int, problem_index: int) -> Document:
        """Return the document of the problem at `local_index` in this set.

        `problem_index` is its index in the full set, and is added to the seed.
        """
        slices = {label: np.array(table[local_index]) for label, table in self.tables.items()}
        values = self.document.values | {"seed": self.document.values.get("seed", 0) + problem_index}
        return replace(self.document, values=values, in_memory_arrays=self.document.in_memory_arrays | slices)


def _list_sliced_inputs(spec: Spec) -> list[str]:
    for name in spec.each:
        if name != "data" and name not in spec.inputs:
            raise SpecError(f"'{name}' is not an input. {suggest_name(name, ['data', *spec.inputs])}", "each")
    return [name for name in dict.fromkeys(spec.each) if name in spec.inputs]


def _get_sliced_data(spec: Spec) -> dict[KeyPath, ArraySource]:
    """Return the source of each observation's data by its key, or nothing unless `each` lists `data`."""
    if "data" not in spec.each:
        return {}
    sources: dict[KeyPath, ArraySource] = {
        (*key, "data"): settings.data_source
        for key, settings in spec.keyed_observations
        if settings.data_source is not None
    }
    if not sources or len(sources) < len(spec.keyed_observations):
        raise SpecError("there are no measured data to slice. List only inputs, such as one for `truth`.", "each")
    return sources


def _list_possible_arguments(document: Document, spec: Spec, table_inputs: Collection[str]) -> list[str]:
    """Return the inputs that a Python model may take, since its signature names them and the spec does not.

    An intermediate that spans all problems, between an input of `each` and a table, cannot be evaluated for just one.
    """
    if not any(settings.forward.type == "python" for _, settings in spec.keyed_observations):
        return []
    return [
        name
        for name in spec.inputs
        if name in spec.each
        or name not in table_inputs
        or document.find_required_inputs(name).keys().isdisjoint(spec.each)
    ]


def _align_tables(tables: dict[str, Array], table_keys: dict[str, str]) -> dict[str, Array]:
    """Return `tables` with a common first axis for the problems. `table_keys` names each in errors."""
    # MATLAB saves a vector as a row.
    if any(table.shape[:1] != (1,) for table in tables.values()):
        tables = {label: table[0] if table.shape[:-1] == (1,) else table for label, table in tables.items()}
    leading_shapes = {table.shape[:1] for table in tables.values()}
    if len(leading_shapes) > 1 or leading_shapes == {()}:
        shapes = ", ".join(f"{table_keys[label]} is {describe_shape(table.shape)}" for label, table in tables.items())
        raise SpecError(f"{shapes}. Give each a first axis with an entry for every problem.", "each")
    (problem_count,) = leading_shapes.pop()
    if problem_count > MAX_EACH_PROBLEMS:
        raise SpecError(f"the problems exceed the limit of {MAX_EACH_PROBLEMS:,}. Solve them in parts.", "each")
    return tables
