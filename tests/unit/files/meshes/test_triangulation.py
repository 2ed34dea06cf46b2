"""Every cell of a mesh file is read, or the file is rejected."""

import re
from pathlib import Path

import meshio
import numpy as np
import pytest
from scipy.spatial import Delaunay

from bayescli.core.errors import SpecError
from bayescli.files import FileStore
from bayescli.parallel.file_bundle import FileBundle

pytestmark = pytest.mark.usefixtures("workspace")


SQUARE = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
TRIANGLES = [("triangle", [[0, 1, 2], [0, 2, 3]])]


def read_areas(name, files=None):
    points, triangles = (FileStore(Path()) if files is None else files).read_triangles(name)
    return abs(np.linalg.det(points[triangles[:, 1:]] - points[triangles[:, :1]])) / 2


@pytest.mark.parametrize(
    ("cell_type", "corners", "area"),
    [
        ("polygon", [[0, 0], [2, 0], [2, 1], [1, 2], [0, 1]], 3),
        ("polygon", [[0, 0], [3, 0], [3, 3], [2, 3], [2, 1], [1, 1], [1, 3], [0, 3]], 7),
        ("polygon", [[0, 0], [1, 0], [2, 0], [2, 2], [0, 2]], 4),
        ("quad", [[0, 0], [2, 1], [4, 0], [2, 3]], 4),
        ("VTK_LAGRANGE_QUADRILATERAL", [[0, 0], [2, 0], [2, 1], [0, 1]], 2),
    ],
)
def test_triangles_cover_each_cell_exactly(cell_type, corners, area):
    points = np.pad(np.array(corners, float), [(0, 0), (0, 1)])
    for first_node in range(len(points)):
        for direction in (1, -1):
            nodes = np.roll(np.arange(len(points)), first_node)[::direction]
            meshio.write_points_cells("a.vtu", points, [(cell_type, [nodes])])
            areas = read_areas("a.vtu")
            assert areas.sum() == pytest.approx(area)
            assert len(areas) == len(points) - 2
            assert areas.min() > 0


def test_repeated_corner_is_dropped_and_self_intersection_is_rejected():
    meshio.write_points_cells("a.vtu", SQUARE, [("quad", [[0, 1, 2, 2]])])
    assert read_areas("a.vtu").tolist() == [0.5]
    meshio.write_points_cells("a.vtu", SQUARE, [("quad", [[0, 1, 3, 2]])])
    with pytest.raises(SpecError, match="intersects itself"):
        read_areas("a.vtu")


def test_cells_that_meshio_would_drop_are_rejected():
    meshio.write_points_cells("a.vtu", SQUARE, TRIANGLES, binary=False)
    text = Path("a.vtu").read_text()
    Path("strip.vtu").write_text(text.replace("5\n5\n", "5\n6\n"))
    Path("pieces.vtu").write_text(re.sub("<Piece.*</Piece>", r"\g<0>\g<0>", text, flags=re.DOTALL))
    for name, expected in {"strip.vtu": "triangle strips", "pieces.vtu": "several pieces"}.items():
        with pytest.raises(SpecError, match=expected):
            read_areas(name)


def test_gmsh_elements_outside_physical_groups_are_read():
    Path("a.msh").write_text(
        "$MeshFormat\n4.1 0 8\n$EndMeshFormat\n"
        "$Entities\n0 0 2 0\n1 0 0 0 1 1 0 1 7 0\n2 0 0 0 1 1 0 0 0\n$EndEntities\n"
        "$Nodes\n1 4 1 4\n2 1 0 4\n1\n2\n3\n4\n0 0 0\n2 0 0\n1 1 0\n0 1 0\n$EndNodes\n"
        "$Elements\n2 2 1 2\n2 1 2 1\n1 1 2 3\n2 2 2 1\n2 1 3 4\n$EndElements\n"
    )
    assert read_areas("a.msh") == pytest.approx([1, 0.5])


@pytest.mark.parametrize("name", ["a.msh", "a.mdpa", "a.ply", "a.dat", "a.wkt"])
def test_truncated_mesh_is_rejected(name):
    meshio.write_points_cells(name, SQUARE, TRIANGLES)
    assert read_areas(name).sum() == 1
    content = Path(name).read_bytes()
    for fraction in (0.2, 0.5, 0.7):
        Path(name).write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(SpecError, match=name):
            read_areas(name)


def test_included_files_are_hashed_and_bundled():
    Path("meshes").mkdir()
    meshio.write_points_cells("meshes/a.xdmf", SQUARE, TRIANGLES)
    Path("meshes/b.inp").write_text("*INCLUDE, INPUT=nodes.inp\n*ELEMENT, TYPE=S3\n1,1,2,3\n** note\n2,1,3,4\n")
    Path("meshes/nodes.inp").write_text("*NODE\n1,0,0\n2,1,0\n3,1,1\n4,0,1\n")
    Path("meshes/c.bin").write_bytes(bytes(8) + SQUARE.astype(">f8").tobytes())
    binary_item = 'Format="Binary" Endian="Big" Seek="8" Precision="8">c.bin'
    text = Path("meshes/a.xdmf").read_text()
    Path("meshes/c.xdmf").write_text(text.replace('Format="HDF" Precision="8">a.h5:/data0', binary_item))
    for name, included_names in {"a.xdmf": ["a.h5"], "b.inp": ["nodes.inp"], "c.xdmf": ["c.bin", "a.h5"]}.items():
        files = FileStore(Path())
        assert read_areas(f"meshes/{name}", files).sum() == 1
        assert set(files.get_digests()) == {f"meshes/{file_name}" for file_name in (name, *included_names)}
        bundle = FileBundle.from_spec_values(Path(), {"mesh": f"meshes/{name}"})
        assert read_areas(f"meshes/{name}", FileStore(Path(), bundle=bundle)).sum() == 1


@pytest.mark.parametrize("name", ["a.obj", "a.inp", "a.stl"])
def test_truncated_mesh_without_a_cell_count_is_rejected(name):
    points = np.vstack([SQUARE, np.random.default_rng(0).uniform(0.1, 0.9, (30, 3)) * [1, 1, 0]])
    triangles = Delaunay(points[:, :2]).simplices
    # The last triangle is the one nearest to the centre.
    triangles = triangles[np.argsort(-np.linalg.norm(points[triangles, :2].mean(axis=1) - 0.5, axis=1))]
    meshio.write_points_cells(name, points, [("triangle", triangles)])
    assert read_areas(name).sum() == pytest.approx(1)
    lines = Path(name).read_text().splitlines(keepends=True)
    for dropped_count in (1, 36):
        Path(name).write_text("".join(lines[:-dropped_count]))
        with pytest.raises(SpecError, match=name):
            read_areas(name)
