import csv
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader

from basinscope.errors import BasinscopeError
from basinscope.formats.results import load, save
from basinscope.reporting.exporting import export
from tests.reporting.examples import bowl, hill


def csv_rows(result, folder):
    export(result, folder / "numbers.csv")
    with (folder / "numbers.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def polydata(result, folder, **options):
    export(result, folder / "surface.vtp", **options)
    reader = vtkXMLPolyDataReader()
    reader.SetFileName(str(folder / "surface.vtp"))
    reader.Update()
    return reader.GetOutput()


def test_csv_has_a_row_for_each_point_with_every_digit(tmp_path):
    points = csv_rows(bowl(), tmp_path)
    read = {(float(row["y"]), float(row["x"])): float(row["loss"]) for row in points}
    assert read == bowl().loss.to_series().to_dict()
    assert (len(points), list(points[0])) == (45, ["y", "x", "loss", "evaluated"])


def test_csv_keeps_text_as_text_and_negative_numbers_as_numbers(tmp_path):
    line = hill(["=1+1", 'é, "b"']).assign({"@metric": ("alpha", [-1.5] * 5)})
    rows = csv_rows(xr.DataTree.from_dict({"-a": line, "ends": line.drop_dims("alpha")}), tmp_path)
    assert [row["anchor"] for row in rows] == [""] * 5 + ["'=1+1", 'é, "b"']
    assert (rows[0]["result"], rows[0]["'@metric"], rows[4]["barrier"]) == ("'-a", "-1.5", "2.0")


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml")]
)
def test_pictures_are_in_the_format_of_their_suffix(tmp_path, name, start):
    save(hill(["<a>", "--"]), tmp_path / "line.nc")
    export(tmp_path / "line.nc", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    if name.endswith("svg"):
        assert ElementTree.parse(tmp_path / name).getroot().tag.endswith("svg")


def test_vtk_reads_the_points_and_the_quads(tmp_path):
    surface = polydata(bowl(), tmp_path)
    x, y, z = vtk_to_numpy(surface.GetPoints().GetData()).T
    np.testing.assert_allclose(z, 0.01 + x**2 + 3 * y**2)
    np.testing.assert_array_equal(vtk_to_numpy(surface.GetPointData().GetArray("zvalue")), z)
    quads = vtk_to_numpy(surface.GetPolys().GetConnectivityArray()).reshape(-1, 4)
    assert (len(z), len(quads), quads[8].tolist()) == (45, 32, [9, 10, 19, 18])
    averages = vtk_to_numpy(surface.GetCellData().GetArray("averaged zvalue"))
    np.testing.assert_allclose(averages, z[quads].mean(axis=1))


def test_vtk_heights_are_clipped_then_mapped_and_diverged_cells_left_out(tmp_path):
    result = bowl()
    result["loss"][0, 0] = np.inf
    surface = polydata(result, tmp_path, maximum=5, log=True)
    assert surface.GetNumberOfCells() == 31
    assert np.isfinite(vtk_to_numpy(surface.GetPoints().GetData())).all()
    heights = vtk_to_numpy(surface.GetPointData().GetArray("zvalue"))
    assert np.isnan(heights[0])
    np.testing.assert_allclose(heights[1:], np.log(bowl().loss.values.clip(max=5) + 0.1).flat[1:])


def test_a_tree_exports_its_one_surface(tmp_path):
    export(xr.DataTree.from_dict({"line": hill(), "surface": bowl()}), tmp_path / "surface.h5")
    xr.testing.assert_equal(load(tmp_path / "surface.h5").loss, bowl().loss)


@pytest.mark.parametrize(
    ("result", "name", "options", "cause"),
    [
        (bowl(), "a.xlsx", {}, "suffix must be"),
        (bowl(), "a.png", {"log": True}, ".vtp files only"),
        (hill(), "a.vtp", {}, "2 by 2"),
        (bowl() - 1, "a.vtp", {"log": True}, "goes down to -0.99"),
        (hill().isel(alpha=0), "a.h5", {}, "one or two axes"),
        (xr.DataTree.from_dict({"a": bowl(), "b": bowl()}), "a.vtp", {}, "the tree has 2"),
        (xr.Dataset(), "a.png", {}, "no figure"),
    ],
)
def test_a_refused_export_keeps_the_earlier_file(tmp_path, result, name, options, cause):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(BasinscopeError, match=cause):
        export(result, tmp_path / name, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_file_is_not_exported_onto_itself(tmp_path):
    export(bowl(), tmp_path / "surface.h5")
    with pytest.raises(BasinscopeError, match="onto itself"):
        export(tmp_path / "surface.h5", tmp_path / "surface.h5")
