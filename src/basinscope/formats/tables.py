"""Results as CSV, for spreadsheets."""

import csv
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from basinscope.formats.atomic import PathLike, replacing

Row = dict[str, Any]
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(datasets: dict[str, xr.Dataset], path: PathLike) -> None:
    """Write every number: a row for each point, anchor or mode, and a column for each variable.

    A cell is empty where its column does not apply to its row. Datasets with a name are told
    apart by the column `result`.
    """
    rows = [
        ({"result": name} if name else {}) | row
        for name, dataset in datasets.items()
        for row in _rows(dataset)
    ]
    header = list(dict.fromkeys(column for row in rows for column in row))
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8-sig", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        writer.writerows([_cell(row.get(column, "")) for column in header] for row in rows)


def _rows(dataset: xr.Dataset) -> Iterator[Row]:
    """The variables that share their dimensions share their rows; the largest come first."""
    variables = sorted(dataset.data_vars.values(), key=lambda variable: -variable.size)
    for dims in dict.fromkeys(variable.dims for variable in variables):
        part = dataset[[variable.name for variable in variables if variable.dims == dims]]
        columns = dict.fromkeys([*dims, *part.coords, *part.data_vars])
        arrays = xr.broadcast(*(part[name] for name in columns))
        flat = (array.transpose(*dims).values.ravel() for array in arrays)
        for cells in zip(*flat, strict=True):
            yield dict(zip(map(str, columns), cells, strict=True))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        is_formula = value.startswith(_FORMULA) or value.lstrip().startswith(_FORMULA)
        return f"'{value}" if is_formula else value
    return int(value) if isinstance(value, np.bool_) else value
