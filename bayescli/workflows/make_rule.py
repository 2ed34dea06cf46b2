"""The dependency file of `--depfile`: a rule for GNU make that lists the files a result was computed from."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from bayescli.core.errors import SpecError
from bayescli.output import atomic_write

_HEADER = "# Written by bayes solve --depfile."
# No such file exists, so a target that depends on it is remade every time.
_ALWAYS_REMADE = "bayes-always"
_WILDCARD = re.compile(r"[*?\[]")
# No quoting stops make from reading these as a separator, an assignment, a continued line or a member of an archive.
_UNQUOTABLE = re.compile(r"[\x00-\x1f]|:=|[\\ )]$")


def check_output_path(path: Path, force: bool) -> None:
    """Raise `SpecError` if `path` is not a valid name for a rule, or is another kind of file and `force` is false."""
    if path.suffix != ".d":
        raise SpecError("give a name that ends in .d.", location="--depfile")
    if not _is_quotable(str(path)):
        raise SpecError(f"make cannot express a target named like {str(path)!r}. Rename it.", location="--depfile")
    atomic_write.check_writable(path, lambda existing: existing.read_bytes().startswith(_HEADER.encode()), force)


def write_rule(path: Path, sources: Iterable[Path]) -> None:
    """Write a rule to `path` by which `path` with the suffix .done depends on `sources`."""
    names = list(dict.fromkeys(map(_get_prerequisite, sources)))
    target = _quote_name(str(path.with_suffix(".done")), is_target=True)
    prerequisites = " ".join(_quote_name(name, is_target=False) for name in names)
    lines = [_HEADER, f"{target}: {prerequisites}"]
    # An empty rule for each prerequisite makes a deleted file trigger a rebuild instead of stopping make.
    lines += [f"{_quote_name(name, is_target=True)}:" for name in names]
    atomic_write.write_atomically(path, lambda stream: stream.write(os.fsencode("\n".join(lines) + "\n")))


def _get_prerequisite(source: Path) -> str:
    # After a symbolic link, ".." does not cancel the directory before it.
    name = os.path.relpath(source.parent.resolve() / source.name if ".." in source.parts else source)
    return name if _is_quotable(name) else _ALWAYS_REMADE


def _is_quotable(name: str) -> bool:
    # Expanding a wildcard removes the backslash that stops % from making a pattern rule.
    is_pattern = "%" in name and _WILDCARD.search(name)
    return not is_pattern and not _UNQUOTABLE.search(name) and os.path.expanduser(name) == name


def _quote_name(name: str, is_target: bool) -> str:
    if _WILDCARD.search(name):
        name = re.sub(r"[\\*?\[]", r"\\\g<0>", name)
    special_characters = " #:;%" if is_target else " #:;|"
    name = re.sub(rf"(\\*)([{special_characters}])", r"\1\1\\\2", name)
    # Make finds =, ; and & before it reads any backslash, so each is produced by a function that is expanded later.
    return re.sub("[=;&]", r"$(strip \g<0>)", name.replace("$", "$$"))
