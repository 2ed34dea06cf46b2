"""SHA-256 digests of files and arrays, and checksums that are embedded in a file."""

import hashlib
import os
from pathlib import Path
from typing import IO

import numpy as np

from bayescli.core.arrays import Array, iter_blocks

_HEX_DIGEST_LENGTH = 64


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_arrays(*arrays: Array) -> str:
    """Return the hexadecimal SHA-256 digest of the shapes and values of `arrays`, which may be dense or CSR."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.shape).encode())
        buffers = [array] if isinstance(array, np.ndarray) else [array.data, array.indices, array.indptr]
        for buffer in buffers:
            hasher.update(np.ascontiguousarray(buffer).data)
    return hasher.hexdigest()


class EmbeddedChecksum:
    """A marker with the digest of the rest of its file, which shows that bayescli wrote the file and it is unchanged.

    The digest replaces the `%s` in `template`. The marker is appended to the file or, if `is_header`, written over its
    first bytes.
    """

    def __init__(self, template: bytes, is_header: bool = False) -> None:
        self._template = template
        self._is_header = is_header
        self._marker_length = len(template % bytes(_HEX_DIGEST_LENGTH))

    def write_to(self, stream: IO[bytes]) -> None:
        """Embed the marker in a complete file that is open for reading and writing."""
        file_size = stream.seek(0, os.SEEK_END)
        content_start = self._marker_length if self._is_header else 0
        marker = self._compute_marker(stream, content_start, file_size - content_start)
        stream.seek(0 if self._is_header else file_size)
        stream.write(marker)

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` is a file with a marker that matches its content."""
        if not path.is_file():
            return False
        content_length = path.stat().st_size - self._marker_length
        if content_length < 0:
            return False
        with path.open("rb") as stream:
            stream.seek(0 if self._is_header else content_length)
            marker = stream.read(self._marker_length)
            # Testing the prefix avoids hashing a large file that has no marker.
            if not marker.startswith(self._template.partition(b"%s")[0]):
                return False
            content_start = self._marker_length if self._is_header else 0
            return marker == self._compute_marker(stream, content_start, content_length)

    def _compute_marker(self, stream: IO[bytes], content_start: int, content_length: int) -> bytes:
        hasher = hashlib.sha256()
        stream.seek(content_start)
        for span in iter_blocks(content_length, 1):
            hasher.update(stream.read(span.stop - span.start))
        return self._template % hasher.hexdigest().encode()
