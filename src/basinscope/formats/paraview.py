"""A surface as VTK PolyData, for ParaView, with the arrays that loss-landscape's files have."""

import base64
import re
from xml.etree.ElementTree import Comment, Element, ElementTree, SubElement, indent

import numpy as np
import xarray as xr

from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import PathLike
from basinscope.formats.marks import EXPORT, mark

_LOG_SHIFT = 0.1  # that tool's, so that its files and ours look alike


def write_polydata(
    result: xr.Dataset, path: PathLike, *, maximum: float | None = None, log: bool = False
) -> None:
    """Write the loss as height, clipped at `maximum` and then mapped by ln(z + 0.1) if asked.

    A point that diverged is NaN in `zvalue`, and the cells around it are left out.
    """
    if "loss" not in result or result["loss"].ndim != 2 or min(result["loss"].shape) < 2:
        raise BasinscopeError(
            f"Cannot write {path}: ParaView needs a loss on a grid of at least 2 by 2 points, "
            "such as a surface or a plane. Use .csv for other results."
        )
    loss = result["loss"]
    heights = _heights(loss.values, maximum, log).ravel()
    x, y = np.meshgrid(*(loss[dim].values for dim in reversed(loss.dims)))
    corner = np.arange(loss.size).reshape(loss.shape)[:-1, :-1].reshape(-1, 1)
    quads = corner + np.array([0, 1, loss.shape[1] + 1, loss.shape[1]])
    quads = quads[np.isfinite(heights[quads]).all(axis=1)]
    # A point that belongs to no cell still needs a place, or the bounds would be NaN.
    places = np.nan_to_num(heights, nan=np.fmin.reduce(heights) if quads.size else 0)

    root = Element("VTKFile", type="PolyData", version="0.1", byte_order="LittleEndian")
    counts = {"NumberOfPoints": str(loss.size), "NumberOfPolys": str(len(quads))}
    piece = SubElement(SubElement(root, "PolyData"), "Piece", counts)
    point_data = SubElement(piece, "PointData", Scalars="zvalue")
    _add(point_data, "zvalue", heights)
    for name, values in result.data_vars.items():
        if values.dims == loss.dims:
            _add(point_data, re.sub(r"[^\w /.-]", "_", str(name)), values.values.ravel() * 1.0)
    _add(SubElement(piece, "CellData"), "averaged zvalue", heights[quads].mean(axis=1))
    _add(SubElement(piece, "Points"), "Points", np.column_stack([x.ravel(), y.ravel(), places]))
    polygons = SubElement(piece, "Polys")
    _add(polygons, "connectivity", quads.ravel())
    _add(polygons, "offsets", 4 * np.arange(1, len(quads) + 1))
    root.append(Comment(mark(EXPORT)))
    indent(root)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _heights(loss: np.ndarray, maximum: float | None, log: bool) -> np.ndarray:
    heights = np.where(np.isfinite(loss), loss, np.nan).astype(float)
    if maximum is not None:
        if not np.isfinite(maximum):
            raise BasinscopeError(f"maximum must be a finite number, not {maximum}.")
        heights = np.minimum(heights, maximum)
    if log and (heights <= -_LOG_SHIFT).any():
        raise BasinscopeError(
            f"Cannot take ln(loss + {_LOG_SHIFT}): the loss goes down to {np.nanmin(heights):.3g}. "
            "Export without log."
        )
    return np.log(heights + _LOG_SHIFT) if log else heights


def _add(parent: Element, name: str, values: np.ndarray) -> None:
    is_float = values.dtype.kind == "f"
    raw = values.astype("<f8" if is_float else "<i8").tobytes()
    attributes = {
        "type": "Float64" if is_float else "Int64",
        "Name": name,
        "NumberOfComponents": str(values.shape[1] if values.ndim == 2 else 1),
        "format": "binary",
    }
    sized = len(raw).to_bytes(4, "little") + raw
    SubElement(parent, "DataArray", attributes).text = base64.b64encode(sized).decode()
