"""Findings about one checkpoint: its sharpness, and its residual branches."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from basinscope.findings.finding import Finding
from basinscope.findings.words import matrix_name, number, with_error, with_sampling_error
from basinscope.objective.provenance import options_of

LIMIT_CONDITIONS = (
    "A stability limit holds for full-batch training near this point, with dropout off. "
    "Minibatch noise can need a lower rate, and the limit moves as training goes on."
)


@dataclass(frozen=True)
class Advice:
    """The largest learning rate at which an optimizer is stable near a point."""

    optimizer: str
    largest_stable: float
    error: float
    sharpness: float
    converged: bool
    preconditioned: bool = False
    in_checkpoint: float | None = None  # The rate that the optimizer was saved with.


def sharpness_finding(name: str, result: xr.Dataset) -> Finding:
    values, options = result["eigenvalue"].values, options_of(result)
    matrix = matrix_name(result)
    value = with_error(values[0], result["error"][0] if "error" in result else np.nan)
    which = options.get("which", "largest")
    end = {"smallest": "smallest", "magnitude": "dominant"}.get(which, "largest")
    parts = [] if _first_is_known(result) else ["It had not converged."]
    value, sampling = with_sampling_error(result.isel(mode=0), value)
    parts += filter(None, [sampling])
    if which == "both":
        parts.append(f"The smallest is {number(values[-1])}.")
    caveats = []
    if end == "largest" and matrix == "Hessian" and values[0] > 0 and not options.get("parameters"):
        if result.attrs.get("batchnorm") != "batch" and result.attrs.get("batchnorm_layers"):
            parts.append('For a limit to the learning rate, measure with batchnorm="batch".')
        else:
            limit, caveats = number(2 / values[0]), [LIMIT_CONDITIONS]
            parts.append(f"The stability limit of plain gradient descent is a rate of {limit}.")
    headline = f"The {end} eigenvalue of the {matrix} at {name} is {value}."
    return Finding("Sharpness", headline, " ".join(parts), caveats=caveats)


def _first_is_known(result: xr.Dataset) -> bool:
    """A search that was cut short may have lacked only its other eigenvalues."""
    if result.get("converged", True):
        return True
    allowed = options_of(result).get("tol", 0) * abs(result["eigenvalue"][0])
    return result.sizes["mode"] > 1 and bool(result["error"][0] <= allowed)


def stuck_names(branches: xr.Dataset) -> list[str]:
    return [str(name) for name in branches["branch"].values[branches["stuck"].values.astype(bool)]]


def branches_finding(result: xr.Dataset) -> Finding | None:
    stuck = stuck_names(result)
    if not stuck:
        return None
    more = f" and {len(stuck) - 8} more" if len(stuck) > 8 else ""
    return Finding(
        "Residual branches",
        f"{len(stuck)} of {result.sizes['branch']} branches are stuck at a flat stationary point.",
        f"In {', '.join(stuck[:8])}{more}, both the gradient and the curvature vanish, so they "
        "will hardly train. Initialise all but one layer of each at the usual scale.",
        "warning",
    )
