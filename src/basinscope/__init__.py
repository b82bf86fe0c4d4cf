"""See the loss surface around a PyTorch model, and learn what to do about it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from basinscope.version import __version__ as __version__

if TYPE_CHECKING:
    from basinscope import datasets as datasets
    from basinscope import models as models
    from basinscope import optim as optim
    from basinscope.basins.alignment import align as align
    from basinscope.basins.curves import connect as connect
    from basinscope.basins.curves import train_curve as train_curve
    from basinscope.basins.distance import functional_distance as functional_distance
    from basinscope.basins.merging import merge as merge
    from basinscope.basins.repair import repaired_line as repaired_line
    from basinscope.core.checkpoints import load_weights as load_weights
    from basinscope.core.objective import Objective as Objective
    from basinscope.curvature.dense import spectrum as spectrum
    from basinscope.curvature.densities import density as density
    from basinscope.curvature.extremes import eigenvalues as eigenvalues
    from basinscope.curvature.operators import hessian as hessian
    from basinscope.curvature.traces import trace as trace
    from basinscope.diagnosis.comparison import compare as compare
    from basinscope.diagnosis.inspection import inspect as inspect
    from basinscope.errors import BasinscopeError as BasinscopeError
    from basinscope.errors import BasinscopeWarning as BasinscopeWarning
    from basinscope.formats.results import load as load
    from basinscope.formats.results import save as save
    from basinscope.integrations.monitoring import Monitor as Monitor
    from basinscope.reporting.exporting import export as export
    from basinscope.reporting.figures import plot as plot
    from basinscope.reporting.page import report as report
    from basinscope.slices.lines import line as line
    from basinscope.slices.lines import profile as profile
    from basinscope.slices.planes import barycentric as barycentric
    from basinscope.slices.planes import bilinear as bilinear
    from basinscope.slices.planes import plane as plane
    from basinscope.slices.surfaces import surface as surface
    from basinscope.slices.trajectories import trajectory as trajectory
    from basinscope.training.residual_start import zero_start as zero_start

# Names load on first use, so that `basinscope --help` does not wait for torch.
_HOMES = {
    "BasinscopeError": "errors",
    "BasinscopeWarning": "errors",
    "Monitor": "integrations.monitoring",
    "Objective": "core.objective",
    "align": "basins.alignment",
    "barycentric": "slices.planes",
    "bilinear": "slices.planes",
    "compare": "diagnosis.comparison",
    "connect": "basins.curves",
    "density": "curvature.densities",
    "eigenvalues": "curvature.extremes",
    "export": "reporting.exporting",
    "functional_distance": "basins.distance",
    "hessian": "curvature.operators",
    "inspect": "diagnosis.inspection",
    "line": "slices.lines",
    "load": "formats.results",
    "load_weights": "core.checkpoints",
    "merge": "basins.merging",
    "plane": "slices.planes",
    "plot": "reporting.figures",
    "profile": "slices.lines",
    "repaired_line": "basins.repair",
    "report": "reporting.page",
    "save": "formats.results",
    "spectrum": "curvature.dense",
    "surface": "slices.surfaces",
    "trace": "curvature.traces",
    "train_curve": "basins.curves",
    "trajectory": "slices.trajectories",
    "zero_start": "training.residual_start",
}
_PACKAGES = ("datasets", "models", "optim")

__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"basinscope.{name}")
    if name in _HOMES:
        return getattr(import_module(f"basinscope.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'basinscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
