"""Results as CSV, for spreadsheets."""

import csv
from itertools import repeat
from typing import Any

import numpy as np
import xarray as xr

from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import PathLike, replacing

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(datasets: dict[str, xr.Dataset], path: PathLike) -> None:
    """Write a row for each point, cell or mode, and a column for each variable on those.

    Single numbers repeat in every row. Datasets with a name are told apart by the column
    `result`, and a cell is empty where its column belongs to another of them.
    """
    tables = [_columns(dataset, name) for name, dataset in datasets.items() if dataset.data_vars]
    if not tables:
        raise BasinscopeError(f"Cannot write {path}: the result has no variables.")
    header = list(dict.fromkeys(column for table in tables for column in table))
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8-sig", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        for table in tables:
            columns = [table.get(column, repeat("")) for column in header]
            writer.writerows(map(_cell, row) for row in zip(*columns, strict=False))


def _columns(dataset: xr.Dataset, name: str) -> dict[str, np.ndarray]:
    """The rows are those of the first variable with the most dimensions."""
    main = max(dataset.data_vars.values(), key=lambda variable: variable.ndim)
    part = dataset.drop_dims(set(dataset.dims) - set(main.dims))
    by_rank = sorted(part.data_vars, key=lambda variable: -part[variable].ndim)
    columns = {"result": np.full(main.size, name)} if name else {}
    for column in dict.fromkeys([*main.dims, *part.coords, *by_rank]):
        columns[str(column)] = part[column].variable.set_dims(main.sizes).values.ravel()
    return columns


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        is_formula = value.startswith(_FORMULA) or value.lstrip().startswith(_FORMULA)
        return f"'{value}" if is_formula else value
    return int(value) if isinstance(value, np.bool_) else value
