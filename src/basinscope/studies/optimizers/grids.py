"""Runs laid out on named axes, and their results gathered on the same axes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from basinscope.studies.claims import Estimate
from basinscope.studies.runs import Run, Store


class Grid:
    """`Grid(make, optimizer=[...], seed=[...])` holds `make(optimizer, seed)` for each pair."""

    def __init__(self, make: Callable[..., Run], **axes: Iterable[Any]) -> None:
        self._make = make
        self.axes = {name: list(labels) for name, labels in axes.items()}
        self.runs = [make(*labels) for labels in product(*self.axes.values())]

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def at(self, **labels: Any) -> Any:
        return self._make(*(labels[name] for name in self.axes))

    def results(self, store: Store, *only: str) -> xr.Dataset:
        """The runs' variables, stacked. Their own coordinates are taken from the first run."""
        each = [store.result(run) for run in self.runs]
        if only:
            each = [result[list(only)] for result in each]
        shape = tuple(map(len, self.axes.values()))
        variables = {
            name: (
                (*self.axes, *first.dims),
                np.reshape([result[name].values for result in each], (*shape, *first.shape)),
            )
            for name, first in each[0].data_vars.items()
        }
        return xr.Dataset(variables, {**each[0].coords, **self.axes})


def stacked(results: Mapping[str, xr.Dataset], dim: str) -> xr.Dataset:
    return xr.concat(list(results.values()), dim, join="outer").assign_coords({dim: list(results)})


def table(
    values: xr.DataArray, estimate: Callable[[np.ndarray], Estimate]
) -> Mapping[str, Any] | list[float]:
    """[value, low, high] over seeds, nested by the labels of the other dimensions."""
    others = [dim for dim in values.dims if dim != "seed"]
    if not others:
        return [float(f"{number:.4g}") for number in estimate(values.values)]
    first = others[0]
    return {
        str(label): table(values.isel({first: index}), estimate)
        for index, label in enumerate(values[first].values)
    }


def geometric_mean(values: xr.DataArray, dim: str) -> xr.DataArray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return values.reduce(lambda array, axis: np.exp(np.log(array).mean(axis)), dim)
