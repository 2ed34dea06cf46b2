"""Export to a version 5 MAT-file, which MATLAB, Octave and SciPy can read."""

import json
import re
import unicodedata
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import IO, Any, override

from scipy.io import savemat

from bayescli.core.arrays import Array
from bayescli.core.errors import format_list
from bayescli.core.hashing import EmbeddedChecksum
from bayescli.output.export.base import Exporter
from bayescli.output.stored_result import Results

# MATLAB cannot read a variable of 2 GB or more from a version 5 file. The margin allows for the variable's header.
MAX_VARIABLE_BYTES = 2**31 - 2**20
# The checksum is padded to the 116 bytes of free text with which a MAT-file begins.
_CHECKSUM = EmbeddedChecksum(b"MATLAB 5.0 MAT-file, bayescli export %s" + b" " * 15, is_header=True)
# MATLAB's limit on the length of a name.
_MAX_NAME_LENGTH = 63
# A longer name retains this many of its last characters, which identify the estimator and the field.
_RETAINED_SUFFIX_LENGTH = 24
_KEYWORDS = re.compile(
    "break|case|catch|classdef|continue|else|elseif|end|for|function|global|if|otherwise|parfor|persistent|return|"
    "spmd|switch|try|while"
)


class MatlabExporter(Exporter):
    """Writes one variable for each array, the struct `samples`, and the texts `status` and `summary`."""

    required_archives = ("estimates", "samples")

    @override
    def write_results(self, stream: IO[bytes], results: Results) -> list[str]:
        estimates, notes = _rename_arrays(results.estimates)
        variables: dict[str, Any] = dict(estimates)
        byte_counts = {name: values.nbytes for name, values in estimates.items()}
        if results.samples:
            variables["samples"], sample_notes = _rename_arrays(results.samples)
            byte_counts["samples"] = sum(draws.nbytes for draws in results.samples.values())
            notes += sample_notes
        oversized_names = [name for name, byte_count in byte_counts.items() if byte_count > MAX_VARIABLE_BYTES]
        if oversized_names:
            notes.append(
                "these variables are omitted, because MATLAB cannot read one of over 2 GB: "
                f"{format_list(oversized_names)}. Export to .nc to include them."
            )
        variables = {name: values for name, values in variables.items() if name not in oversized_names}
        variables |= {"status": results.summary["status"], "summary": json.dumps(results.summary)}
        savemat(stream, variables, oned_as="column", long_field_names=True)
        _CHECKSUM.write_to(stream)
        return notes

    @override
    def is_generated(self, path: Path) -> bool:
        return _CHECKSUM.matches_file(path)


def _rename_arrays(arrays: Mapping[str, Array]) -> tuple[dict[str, Array], list[str]]:
    """Return `arrays` under valid MATLAB names, and a note on the changes. A valid name is never changed or reused."""
    new_names = {name: name for name in arrays if _make_valid_name(name) == name}
    invalid_names = [name for name in arrays if name not in new_names]
    for name in invalid_names:
        candidates = (_make_valid_name(f"x{number}_{name}" if number > 1 else name) for number in count(1))
        new_names[name] = next(candidate for candidate in candidates if candidate not in new_names.values())
    changes = [f"{name} is {new_names[name]}" for name in invalid_names]
    notes = [f"some names are changed to follow MATLAB's rules: {format_list(changes)}."] if changes else []
    return {new_names[name]: values for name, values in arrays.items()}, notes


def _make_valid_name(name: str) -> str:
    name = "".join(_convert_to_ascii(character) for character in unicodedata.normalize("NFKD", name))
    if not name[:1].isalpha() or _KEYWORDS.fullmatch(name):
        name = f"x_{name}"
    if len(name) > _MAX_NAME_LENGTH:
        name = name[: _MAX_NAME_LENGTH - _RETAINED_SUFFIX_LENGTH] + name[-_RETAINED_SUFFIX_LENGTH:]
    return name


def _convert_to_ascii(character: str) -> str:
    """Spell out a Greek letter, drop an accent, and replace any other invalid character by its code point."""
    if re.fullmatch(r"\w", character, re.ASCII):
        return character
    greek_match = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if greek_match:
        letter_name = greek_match[2].replace("LAMDA", "LAMBDA")
        return letter_name.lower() if greek_match[1] == "SMALL" else letter_name.title()
    return "" if unicodedata.combining(character) else f"u{ord(character):04x}"
