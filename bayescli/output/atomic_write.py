"""Atomic replacement of a single file, and the check that protects the user's files from being overwritten."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import get_ident
from typing import IO

from bayescli.core.errors import SpecError
from bayescli.core.exit_codes import attach_file_name
from bayescli.core.hashing import hash_file

# Writes the content of a file to a seekable binary stream. Its return value is ignored.
type Writer = Callable[[IO[bytes]], object]


def check_writable(path: Path, is_generated: Callable[[Path], bool], force: bool) -> None:
    """Raise SpecError if `path` cannot be a regular file, or if writing it would overwrite a file of the user's.

    An existing file may be overwritten if `force` is true, or if `is_generated` recognises it as bayescli's output.
    """
    ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise SpecError(f"'{ancestor.name}' is not a directory. Choose another path.", location=str(path))
    if path.exists() and not path.is_file():
        raise SpecError("it is a directory or a special file. Choose another name.", location=str(path))
    if os.path.lexists(path) and not force and not (path.exists() and is_generated(path)):
        raise SpecError(
            "it was edited, or was not written by bayescli. Choose another name, or overwrite it with --force.",
            location=str(path),
        )


def write_atomically(path: Path, writer: Writer) -> None:
    """Replace `path`, so that it has either its old or its new content if the process is killed or the disk is full."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".incoming-{os.getpid()}-{get_ident()}")
    try:
        with attach_file_name(path):
            write_and_hash(temporary_path, writer)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_and_hash(path: Path, writer: Writer) -> str:
    """Write `path`, sync it to disk, and return its SHA-256 digest, which is computed during the sync."""
    with path.open("w+b") as stream, ThreadPoolExecutor(1) as executor:
        writer(stream)
        stream.flush()
        digest = executor.submit(hash_file, path)
        os.fsync(stream.fileno())
        return digest.result()
