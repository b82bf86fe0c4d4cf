"""Which panels each kind of result gets."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import xarray as xr

from basinscope.core.results import KIND
from basinscope.errors import BasinscopeError
from basinscope.formats.results import Result
from basinscope.reporting import (
    curves,
    histories,
    layers,
    maps,
    matrices,
    networks,
    scalars,
    spectra,
)
from basinscope.reporting.panel import Panel
from basinscope.reporting.style import shortened


class Kind(NamedTuple):
    """How to draw a kind, and the main variable without which it cannot be drawn."""

    panels: Callable[[xr.Dataset], list[Panel]]
    variable: str
    dimensions: tuple[int, ...]
    may_be_empty: bool = False


KINDS = {
    "evaluation": Kind(scalars.evaluation_panels, "loss", (0,)),
    "line": Kind(curves.line_panels, "loss", (1,)),
    "connect": Kind(curves.connect_panels, "loss", (1,)),
    "profile": Kind(curves.profile_panels, "loss", (1,)),
    "descent": Kind(curves.descent_panels, "loss", (1,)),
    "plane": Kind(maps.map_panels, "loss", (1, 2)),
    "bilinear": Kind(maps.map_panels, "loss", (1, 2)),
    "barycentric": Kind(maps.map_panels, "loss", (1, 2)),
    "surface": Kind(maps.surface_panels, "loss", (1, 2)),
    "trajectory": Kind(maps.trajectory_panels, "path_x", (1,)),
    "functional_distance": Kind(scalars.distance_panels, "distance", (0,)),
    "barrier_matrix": Kind(matrices.barrier_matrix_panels, "barrier", (2,)),
    "eigenvalues": Kind(spectra.eigenvalues_panels, "eigenvalue", (1,)),
    "spectrum": Kind(spectra.spectrum_panels, "eigenvalue", (1,)),
    "density": Kind(spectra.density_panels, "density", (1,)),
    "trace": Kind(scalars.trace_panels, "trace", (0,)),
    "layers": Kind(layers.layers_panels, "parameters", (1,)),
    "monitor": Kind(histories.monitor_panels, "sharpness", (1,), may_be_empty=True),
    "alignment": Kind(networks.alignment_panels, "units", (1,), may_be_empty=True),
    "merge": Kind(networks.merge_panels, "loss", (1,)),
    "branches": Kind(networks.branches_panels, "stuck", (1,), may_be_empty=True),
}


def datasets_in(result: Result) -> Iterator[tuple[str, xr.Dataset]]:
    """A result, or every node of a tree, depth first, each with its path in the tree."""
    if isinstance(result, xr.Dataset):
        yield "", result
        return
    yield result.path.strip("/"), result.to_dataset()
    for child in result.children.values():
        yield from datasets_in(child)


def panels_of(result: Result) -> list[Panel]:
    """The panels of a result, or of all in a tree. Kinds that we do not know have none."""
    return [panel for _, dataset in datasets_in(result) for panel in _panels(dataset)]


def subject_of(result: xr.Dataset) -> str:
    """The names of the weights that were measured."""
    labels = [shortened(label, 40) for label in json.loads(result.attrs.get("weights", "{}"))]
    return " · ".join(labels if len(labels) <= 4 else [labels[0], "…", labels[-1]])


def nothing_to_draw(result: Result) -> BasinscopeError:
    """The error for a result that has no panel."""
    kinds = {str(data.attrs[KIND]) for _, data in datasets_in(result) if KIND in data.attrs}
    found = f"its kind is {', '.join(map(repr, sorted(kinds)))}" if kinds else "it has no kind"
    return BasinscopeError(
        f"There is no figure for this result: {found}. "
        f"attrs[{KIND!r}] must be one of {', '.join(KINDS)}."
    )


def _panels(result: xr.Dataset) -> list[Panel]:
    name = str(result.attrs.get(KIND))
    if name not in KINDS:
        return []
    kind = KINDS[name]
    main = result.get(kind.variable)
    if main is None or main.ndim not in kind.dimensions or not (main.size or kind.may_be_empty):
        raise BasinscopeError(
            f"Cannot draw this {name}: it needs values of {kind.variable!r} on "
            f"{kind.dimensions[-1]} dimensions. Give the result as it was measured."
        )
    first, *others = (replace(panel, subject=subject_of(result)) for panel in kind.panels(result))
    return [replace(first, title=str(result.attrs.get("title", first.title))), *others]
