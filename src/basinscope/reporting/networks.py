"""What was done to, or found in, a network: its alignment, a merge, its residual branches."""

import numpy as np
import xarray as xr

from basinscope.findings.words import number, percent
from basinscope.reporting import style
from basinscope.reporting.bars import Bar, Group, bars_panel
from basinscope.reporting.panel import Z_95, Panel, names, scalar, table_along

_ROLES = {"parent": style.BLUE, "stage": style.MUTED, "merged": style.GREEN}


def alignment_panels(result: xr.Dataset) -> list[Panel]:
    before, after = scalar(result, "distance_before"), scalar(result, "distance_after")
    bars = [Bar("as given", before, colour=style.MUTED), Bar("aligned", after)]
    reading = (
        f"Reordering {int(result['moved'].sum()):,} of {int(result['units'].sum()):,} units, in "
        f"{result.sizes['group']} groups, takes the distance between the weights from "
        f"{number(before)} to {number(after)} and changes the outputs by "
        f"{number(scalar(result, 'output_error'))}."
    )
    if not result["moved"].any():
        reading = f"Of {int(result['units'].sum()):,} units that can be reordered, none was moved."
    if result.sizes.get("fixed"):
        table = table_along(result, "fixed", "Axes left in their order", {"fixed_reason": "why"})
    else:
        table = table_along(result, "group", "Units by group", {"units": "units", "moved": "moved"})
    return [bars_panel("Alignment", reading, [Group("distance between the weights", bars)], table)]


def merge_panels(result: xr.Dataset) -> list[Panel]:
    held_out = "held_out_loss" in result
    prefix, where = ("held_out_", "held-out ") if held_out else ("", "")
    roles, losses = result["role"].values, result[f"{prefix}loss"].values

    def bars(name: str) -> list[Bar]:
        margins = Z_95 * result.get(f"{name}_se", result[name] * np.nan).values
        colours = [_ROLES.get(role, style.BLUE) for role in roles]
        rows = zip(names(result, "network"), result[name].values, margins, colours, strict=True)
        return [Bar(*row) for row in rows]

    groups = [Group(f"{where}loss", bars(f"{prefix}loss"))]
    if f"{prefix}accuracy" in result:
        groups.append(Group(f"{where}accuracy", bars(f"{prefix}accuracy"), percent))
    parents = ", ".join(number(loss) for loss in losses[roles == "parent"])
    reading = (
        f"The merged network has a {where}loss of {number(losses[-1])}; its parents have {parents}."
    )
    return [bars_panel("The merge beside its parents", reading, groups)]


def branches_panels(result: xr.Dataset) -> list[Panel]:
    stuck, count = result["stuck"].values.astype(bool), result.sizes["branch"]
    bars = [Bar("stuck", stuck.sum(), colour=style.ORANGE), Bar("free", count - stuck.sum())]
    reading = f"No residual branch is stuck at a flat stationary point, of {count} found."
    if stuck.any():
        first = names(result, "branch")[int(stuck.argmax())]
        reading = (
            f"{stuck.sum()} of {count} residual branches are stuck at a flat stationary point, "
            f"the first being {first}."
        )
    if not count:
        reading = "No residual branch was found."
    columns = {
        "stuck": "stuck",
        "layers": "layers",
        "near_zero": "near zero",
        "gradient_ratio": "gradient ratio",
        "curvature_ratio": "curvature ratio",
    }
    table = table_along(result, "branch", "Table by branch", columns)
    return [bars_panel("Residual branches", reading, [Group("branches", bars)], table)]
