"""Reading of mesh files with meshio, with checks for the data that it would drop, misread or take from other files."""

import io
import re
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

import meshio
import numpy as np
from meshio.xdmf.common import xdmf_to_numpy_type
from meshio.xdmf.main import XdmfReader

from bayescli.core.arrays import Array
from bayescli.core.errors import SpecError
from bayescli.files.keys import MAX_NESTING_DEPTH

# Returns the path of a file that is named relative to the mesh file, and records that the result depends on it.
type FileFinder = Callable[[str], Path]

# For each suffix, the pattern that begins a part of a mesh. If there are several parts, meshio keeps only one.
_PART_PATTERNS = {
    ".vtu": rb"<Piece\s",
    ".inp": rb"(?im)^\*NODE[ \t\r]*(?:,|$)",
    **dict.fromkeys((".dat", ".tec"), rb"(?im)^[ \t]*ZONE\b"),
    **dict.fromkeys((".bdf", ".fem", ".nas"), rb"(?im)^(?:BEGIN BULK|INCLUDE\b)"),
}
# For each suffix, the name of a format whose meshio reader loops forever at the end of a truncated file.
_NONTERMINATING_FORMATS = {".msh": "ansys", ".mdpa": "mdpa", ".ply": "ply", ".dat": "tecplot", ".tec": "tecplot"}
# A reader that terminates makes far fewer consecutive reads than this at the end of a file.
_MAX_EMPTY_READ_COUNT = 100
# The header of a binary STL file may also begin with the word "solid".
_ASCII_STL_START = re.compile(rb"\s*solid[^\n\0]*\n\s*facet\b")
# The messages that meshio prints when it skips cells. VTK types 2 and 4 are points and lines, which are not needed.
_SKIPPED_CELLS = re.compile(r"cannot handle \(type (?![24]\))\d+\)|could not parse line|Unsupported H5M element")


def read_mesh(path: Path, find_file: FileFinder) -> Any:
    """Return the `meshio.Mesh` in `path`, or raise SpecError if any of its cells would be lost."""
    messages = io.StringIO()
    try:
        # On failure, meshio prints the cause and may call `sys.exit`.
        with redirect_stdout(messages), redirect_stderr(messages):
            mesh = _read_by_suffix(path, find_file)
    except SpecError as error:
        error.message = f"in {path.name}, {error.message}"
        raise
    except ImportError as error:
        raise SpecError(
            f"reading {path.name} needs the package {error.name}. Install it, or save the mesh as .msh."
        ) from None
    except Exception, SystemExit:
        raise SpecError(
            f"cannot read {path.name} as a mesh. It may be truncated, or have an unsupported cell type. "
            "Export it again, as .msh or .vtu."
        ) from None
    if _SKIPPED_CELLS.search(" ".join(messages.getvalue().split())):
        raise SpecError(f"{path.name} has unsupported cells, such as triangle strips. Export it as triangles.")
    return mesh


def _read_by_suffix(path: Path, find_file: FileFinder) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".xdmf", ".xmf"):
        return _XdmfReader(path, find_file).read()
    content = _expand_abaqus_includes(path, find_file) if suffix == ".inp" else path.read_bytes()
    if suffix in _PART_PATTERNS and len(re.findall(_PART_PATTERNS[suffix], content)) > 1:
        raise SpecError("the mesh has several pieces, zones or included parts. Merge them, and export it again.")
    if suffix == ".inp":
        return _read_content(content, "abaqus")
    if suffix == ".msh" and content.lstrip().startswith(b"$"):
        return _read_content(_extract_gmsh_geometry(content), "gmsh")
    if _is_unterminated(content, suffix):
        raise EOFError
    if suffix not in _NONTERMINATING_FORMATS:
        return meshio.read(path)
    file_format = _NONTERMINATING_FORMATS[suffix]
    with io.BufferedReader(_EofGuardedFile(path)) as stream:
        mesh = meshio.read(io.TextIOWrapper(stream, "latin-1") if file_format == "tecplot" else stream, file_format)
    # For a truncated binary PLY file, meshio returns the remaining faces and ignores the count in the header.
    declared_faces = re.search(rb"element face (\d+)", content) if suffix == ".ply" else None
    if declared_faces and int(declared_faces[1]) != sum(map(len, mesh.cells)):
        raise EOFError
    return mesh


def _is_unterminated(content: bytes, suffix: str) -> bool:
    """Return whether a WKT or an ASCII STL file lacks its closing delimiter."""
    if suffix == ".wkt":
        # meshio's regular expression would backtrack for hours on such a file.
        return content.count(b"(") != content.count(b")")
    if suffix == ".stl" and _ASCII_STL_START.match(content):
        return b"endsolid" not in content.rpartition(b"facet")[2]
    return False


class _EofGuardedFile(io.FileIO):
    """A file that raises EOFError if a reader keeps reading at its end."""

    _empty_read_count = 0

    @override
    def readinto(self, buffer: Any) -> int:
        byte_count = super().readinto(buffer)
        self._empty_read_count = 0 if byte_count else self._empty_read_count + 1
        if self._empty_read_count > _MAX_EMPTY_READ_COUNT:
            raise EOFError
        return byte_count


def _read_content(content: bytes, file_format: str) -> Any:
    # meshio needs a file that has a descriptor.
    with TemporaryDirectory(prefix="bayescli-") as directory:
        path = Path(directory, "mesh")
        path.write_bytes(content)
        return meshio.read(path, file_format)


def _extract_gmsh_geometry(content: bytes) -> bytes:
    """Keep only the nodes and elements, since meshio fails on groups and data that cover a subset of the elements."""
    sections = []
    for name in (b"MeshFormat", b"Nodes", b"Elements"):
        (opening,) = re.finditer(rb"\$%s[ \t\r]*\n" % name, content)
        end = content.index(b"$End" + name, opening.end())
        sections.append(content[opening.start() : end] + b"$End%s\n" % name)
    return b"".join(sections)


def _expand_abaqus_includes(path: Path, find_file: FileFinder, depth: int = 0) -> bytes:
    """Return the text with every *INCLUDE expanded, and without comments, at which meshio would end a block."""
    if depth > MAX_NESTING_DEPTH:
        raise SpecError("a file includes itself. Remove that *INCLUDE.")

    def expand_include(match: re.Match[bytes]) -> bytes:
        included_name = match[1].decode().strip('" \t\r')
        return _expand_abaqus_includes(find_file(included_name), find_file, depth + 1)

    content = re.sub(rb"(?m)^\*\*.*\n?", b"", path.read_bytes())
    return re.sub(rb"(?im)^\*INCLUDE\s*,\s*INPUT\s*=(.*)", expand_include, content)


class _XdmfReader(XdmfReader):  # type: ignore[misc]
    """An XDMF reader that resolves data files with `find_file`.

    meshio opens binary files relative to the working directory, and ignores their byte order and offset.
    """

    def __init__(self, path: Path, find_file: FileFinder) -> None:
        super().__init__(path)
        self._find_file = find_file

    def _read_data_item(self, data_item: Any, root: Any = None) -> Array:
        """Override meshio's method for the items that are stored in HDF5 or binary files."""
        storage_format = data_item.get("Format")
        if storage_format not in ("HDF", "Binary") or "Reference" in data_item.attrib:
            return super()._read_data_item(data_item, root)
        shape = [int(length) for length in data_item.get("Dimensions").split()]
        if storage_format == "HDF":
            from bayescli.files.arrays.hdf5 import read_stored_dataset

            file_name, _, dataset_name = data_item.text.strip().rpartition(":")
            return read_stored_dataset(self._find_file(file_name), dataset_name).reshape(shape)
        number_type = data_item.get("DataType")
        if not number_type:
            number_type = data_item.get("NumberType", "Float")
        byte_order = {"Big": ">", "Little": "<"}.get(data_item.get("Endian"), "=")
        dtype = np.dtype(xdmf_to_numpy_type[number_type, data_item.get("Precision", "4")]).newbyteorder(byte_order)
        path = self._find_file(data_item.text.strip())
        return np.fromfile(path, dtype, np.prod(shape), offset=int(data_item.get("Seek", 0))).reshape(shape)
