"""A table with random titles, footers and labels gives the values of the plain table, or is rejected."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from io import StringIO

import numpy as np
import openpyxl
import pytest
import yaml

from bayescli.core.errors import SpecError
from bayescli.files.reader import ArrayReader
from bayescli.settings import FileArray

# A message may resolve only one end of a table, or only its comments.
MAX_HINT_COUNT = 3


@dataclass
class TableCase:
    """`rows` are all the lines of a file, and `expected` is the column that `column` selects in the clean table."""

    rows: list
    column: str | int
    expected: np.ndarray
    is_ambiguous: bool


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def generate_word(rng):
    return "".join(choose_option(rng, "bcdfgklmprstvz") + choose_option(rng, "aeiou") for _ in range(3)).capitalize()


def generate_keys(rng, key_kind, count):
    """Return the first cell of each row."""
    return {
        "index": list(range(count)),
        "time": [0.25 + 1.5 * index for index in range(count)],
        "unsorted": np.round(rng.uniform(1, 9, count), 4).tolist(),
        "date": [f"2024-03-{index + 1:02}" for index in range(count)],
        "identifier": [f"S{index + 1}" for index in range(count)],
        "word": [generate_word(rng) for _ in range(count)],
    }[key_kind]


def generate_titles(rng):
    metadata = [[generate_word(rng), int(rng.integers(1, 99))] for _ in range(rng.integers(1, 12))]
    title = [f"{generate_word(rng)} run {rng.integers(99)} of the rig"]
    return choose_option(
        rng, [[], [], [title], [title, []], [*metadata, []], [title, *metadata, []], [["# logged in 2024"]]]
    )


def generate_footer(rng, keys, values, header):
    """Return rows that follow the table. Their labels are random, so no list of words can recognise them."""
    statistics = [values.sum(0), values.mean(0), values.std(0, ddof=1)]
    summary = [[generate_word(rng), *np.round(row, 5).tolist()] for row in statistics[rng.integers(3) :]]
    metadata = [[generate_word(rng), int(rng.integers(1, 99))] for _ in range(rng.integers(1, 12))]
    second_block = [[key, *np.round(row + 1, 4).tolist()] for key, row in zip(keys, values, strict=True)]
    second_header = [header[0], *(generate_word(rng) for _ in header[1:])]
    return choose_option(
        rng,
        [
            summary,
            [[], *summary],
            [["", *summary[0][1:]]],
            [[], *metadata],
            [[], [f"{generate_word(rng)} checked this"]],
            [[], second_header, *second_block],
            [[], [], [f"# {second_header[0]}", *second_header[1:]], *second_block],
            [[], *second_block],
        ],
    )


def generate_case(rng):
    row_count = int(rng.integers(4, 16))
    column_count = int(rng.integers(1, 4))
    key_kind = choose_option(rng, ["index", "time", "unsorted", "date", "identifier", "word"])
    keys = generate_keys(rng, key_kind, row_count)
    values = np.round(rng.uniform(10, 30, (row_count, column_count)), 4)
    header = [generate_word(rng) for _ in range(column_count + 1)]
    position = int(rng.integers(1, column_count + 1))
    column = choose_option(rng, [position, header[position]])
    body = [[key, *row] for key, row in zip(keys, values.tolist(), strict=True)]
    header_rows = [header]
    footer = []
    expected = values[:, position - 1]
    defect = choose_option(rng, [None, None, None, "footer", "footer", "header", "flag", "label"])
    if defect == "footer":
        footer = generate_footer(rng, keys, values, header)
    elif defect == "header":
        names = choose_option(rng, [list(range(column_count)), [400 + 50 * index for index in range(column_count)]])
        header_rows = [["", *names]]
        column = position
    elif defect == "flag":
        body[choose_option(rng, [0, 0, 1, -1])][position] = generate_word(rng).upper()
        expected = None
    elif defect == "label" and key_kind == "word":
        body[rng.integers(row_count)][0] = choose_option(rng, ["% ", "%", "#", "# of ", "//"]) + generate_word(rng)
    elif rng.random() < 0.3:
        header_rows.append(["-" if key_kind in ("identifier", "word") else "s", *["mV"] * column_count])
    titles = generate_titles(rng)
    # Metadata have the cell types of a table with a label and one number, so only a column's name tells them apart.
    has_metadata = any(len(row) == 2 for row in titles)
    resembles_metadata = has_metadata and column == column_count == 1 and isinstance(keys[0], str)
    return TableCase(
        [*titles, *header_rows, *body, *footer], column, expected, defect is not None or resembles_metadata
    )


def write_text(path, rows, rng):
    separator = choose_option(rng, [",", ";", "\t"])
    width = max(map(len, rows)) if rng.random() < 0.5 else 0
    stream = StringIO()
    csv.writer(stream, delimiter=separator).writerows([*row, *[""] * (width - len(row))] for row in rows)
    text = stream.getvalue()
    path.write_text(text.replace(".", ",") if separator == ";" else text, newline="")


def write_workbook(path, rows, rng):
    book = openpyxl.Workbook()
    margin = [None] * int(rng.integers(3))
    for row in rows:
        book.active.append([*margin, *(None if cell == "" else cell for cell in row)])
    book.save(path)


@cache
def parse_hint(hint):
    return yaml.safe_load(hint)


def read_with_hints(path, settings, hint_count):
    """Return the array that `settings` read or, if they are rejected, those that the message's hints lead to."""
    try:
        return [ArrayReader().read_array(path, FileArray(file=path.name, **settings))]
    except SpecError as error:
        hints = [parse_hint(hint) for hint in re.findall(r"`(\w+: [^`]+)`", error.message)]
    if not hint_count:
        return []
    return [array for hint in hints for array in read_with_hints(path, settings | hint, hint_count - 1)]


@pytest.mark.parametrize(
    ("name", "write_file", "case_count"), [("table.csv", write_text, 250), ("table.xlsx", write_workbook, 60)]
)
def test_generated_table_is_read_as_the_clean_one_or_rejected(tmp_path, name, write_file, case_count):
    path = tmp_path / name
    read_count = 0
    for seed in range(case_count):
        rng = np.random.default_rng(seed)
        case = generate_case(rng)
        write_file(path, case.rows, rng)
        arrays = read_with_hints(path, {"column": case.column}, 0)
        read_count += len(arrays)
        if case.expected is None:
            assert not arrays, f"seed {seed}: a row with a flag was dropped"
            continue
        if not arrays:
            assert case.is_ambiguous, f"seed {seed}: a clean table was rejected"
            arrays = read_with_hints(path, {"column": case.column}, MAX_HINT_COUNT)
        assert any(np.array_equal(array, case.expected) for array in arrays), f"seed {seed}"
    assert read_count > 0.4 * case_count
