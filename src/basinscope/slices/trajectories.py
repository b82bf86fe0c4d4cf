"""The optimization trajectories of runs, on the plane of their principal components."""

import json
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import IO, Unpack

import numpy as np
import torch
import xarray as xr

from basinscope.batches.fingerprints import fingerprint
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.formats import scratch
from basinscope.formats.marks import without_merges
from basinscope.jobs.job import RunOptions, run_job
from basinscope.objective.landscape import Landscape, ObjectiveLike, landscape_of
from basinscope.objective.measurement import Array
from basinscope.runtime.precision import Precision
from basinscope.runtime.progress import track
from basinscope.slices import grids
from basinscope.slices.anchored_grids import AnchoredGrid
from basinscope.slices.mixtures import require_mixable
from basinscope.slices.sampling import accuracy_options, sample_points
from basinscope.slices.subspaces import Subspace
from basinscope.weights.ordering import in_order
from basinscope.weights.points import Point, Weights, distinct_names

Checkpoints = Iterable[Weights] | str | os.PathLike[str]
_CHUNK_NUMBERS = 2**22
_DWARFS = 1000


def trajectory(
    objective: ObjectiveLike,
    checkpoints: Checkpoints | Mapping[str, Checkpoints],
    *,
    points: int | Sequence[int] = 25,
    margin: float = 0.2,
    tolerance: float | None = None,
    precision: Precision = "auto",
    **run: Unpack[RunOptions],
) -> xr.Dataset:
    """Project training runs onto their two principal components, and evaluate the loss there.

    The plane runs through the last checkpoint. Its axes come from a principal component analysis
    (PCA) of the other checkpoints minus the last, and are in absolute distance (Li et al., 2018).
    For several runs, the mean of all checkpoints takes the place of the last.
    The optimization trajectory is only a projection, so the loss under it is not the checkpoints'.

    Parameters
    ----------
    objective
        The model, its loss and its data.
    checkpoints
        Three or more: a list of paths, state dicts or modules, a folder, or a pattern of names.
        For several runs, a dict of these by name.
    points, margin
        The points on each axis, and the room around the projected checkpoints, as in `plane`.
    tolerance
        If given, points are interpolated where that stays within this relative error, as in `line`.
    precision
        With a tolerance, "auto" allows bfloat16 or TF32 where that is faster and keeps it.
        "float32" does not. `attrs["precision"]` says which ran.
    **run
        `out`, `overwrite` and `ray`, to store, resume and share the work, as in `line`.

    Returns
    -------
    xarray.Dataset
        `loss` on (`y`, `x`). Along `checkpoint`: the path `path_x` and `path_y`, the true
        `checkpoint_loss`, and the distance `off_plane`. Each axis has its `explained_variance`.
        For a dict, the coordinate `run` says whose each checkpoint is.

    Examples
    --------
    >>> run = bs.trajectory(objective, [initial, second, first], points=3)
    >>> round(float(run.explained_variance.sum()), 6)  # Three points lie in one plane.
    1.0
    """
    landscape = landscape_of(objective)
    across, up = grids.counts(points)
    accuracy = accuracy_options(tolerance, precision)
    named, runs = _named_checkpoints(checkpoints)
    names, ordered = list(named), list(named.values())
    if len(ordered) < 3:
        raise BasinscopeError(
            f"A trajectory needs at least 3 checkpoints, and got {len(ordered)}. "
            "Use line() for two. Give several runs as a dict by name, or each with --run."
        )
    last = landscape.point(ordered[-1])
    landscape.require_finite(last, names[-1])
    # On disk, so that memory does not grow with the number of checkpoints.
    with tempfile.TemporaryFile(prefix="basinscope-") as file:
        dtype = torch.empty(0, dtype=landscape.layout.dtype).numpy().dtype
        offsets = _Rows(file, dtype, (len(ordered), landscape.layout.size))
        digests = _write_offsets(landscape, named, last, offsets)
        origin = last
        if len(set(runs)) > 1:  # So that the plane favours none of them.
            shift = _as_point(landscape, np.hstack([part.mean(0) for part in offsets.chunks()]))
            offsets = replace(offsets, is_centred=True)
            origin = last | {name: last[name] + step for name, step in shift.items()}
        directions, path, off_plane, explained = _principal_plane(offsets)
    _warn_of_a_far_run(path, runs)
    x = grids.covering(path[:, 0], across, margin)
    # A straight run has no extent of its own along y.
    heights = path[:, 1] if explained[1] > 1e-10 else np.ptp(x) * np.array([-0.1, 0.1])
    y = grids.covering(heights, up, margin)
    projection = xr.Dataset(
        {
            "path_x": ("checkpoint", path[:, 0]),
            "path_y": ("checkpoint", path[:, 1]),
            "off_plane": ("checkpoint", off_plane),
            "explained_variance": ("component", explained),
        },
        {"checkpoint": names, "component": [1, 2]},
        {"weights": json.dumps(digests)},
    )
    if runs:
        projection = projection.assign_coords(run=("checkpoint", runs))
    anchors = {names[-1]: origin}
    options = {"points": points, "margin": margin, **accuracy}
    grid = AnchoredGrid(
        "trajectory", anchors, {"x": [0], "y": [0]}, {"y": y, "x": x}, options, projection
    )

    def work(landscape: Landscape) -> xr.Dataset:
        truth = sample_points(landscape, map(landscape.point, ordered), len(ordered), "Checkpoints")
        subspace = Subspace.around(origin, [_as_point(landscape, row) for row in directions])
        cell_x, cell_y = grids.mesh(x, y)
        result = grid.measure(landscape, subspace, [np.ones_like(cell_x), cell_x, cell_y])
        return result.drop_dims("anchor").assign(
            {f"checkpoint_{name}": ("checkpoint", values) for name, values in truth.scalars.items()}
        )

    identity = options | {"the digest of the checkpoints": fingerprint(digests.values())}
    if runs:
        identity["the number of checkpoints of each run"] = json.dumps(Counter(runs))
    return run_job(landscape, "trajectory", anchors, identity, work, **run)


def _warn_of_a_far_run(path: Array, runs: list[str]) -> None:
    lengths = {run: np.ptp(path[np.equal(runs, run)], axis=0).max() for run in runs}
    moving = sorted((run for run in lengths if runs.count(run) > 1), key=lengths.__getitem__)
    if len(moving) > 1 and lengths[moving[-1]] > _DWARFS * lengths[moving[-2]]:
        warnings.warn(
            f"The run {moving[-1]!r} travels over {_DWARFS:,} times as far as the others, which "
            "shrink to a point on its plane. If it diverged, leave it out.",
            BasinscopeWarning,
            stacklevel=3,
        )


def _named_checkpoints(
    checkpoints: Checkpoints | Mapping[str, Checkpoints],
) -> tuple[dict[str, Weights], list[str]]:
    """The checkpoints in order, and the run of each if the runs have names."""
    if not isinstance(checkpoints, Mapping):
        return _of_one_run(checkpoints), []
    named, runs = dict[str, Weights](), list[str]()
    for run, given in checkpoints.items():
        is_weights = isinstance(given, Mapping | torch.Tensor | torch.nn.Module)
        own = (
            _of_one_run(given)
            if isinstance(given, os.PathLike | Iterable) and not is_weights
            else {}
        )
        if not own or str(run) in ("", *runs):
            has = "none" if isinstance(given, list) and not given else f"a {type(given).__name__}"
            raise BasinscopeError(
                f"The run {run!r} needs a name of its own and some checkpoints: a list of them, a "
                f"folder or a pattern. It has {has}."
            )
        named |= {f"{run}/{name}": weights for name, weights in own.items()}
        runs += [str(run)] * len(own)
    return named, runs


def _of_one_run(checkpoints: Checkpoints) -> dict[str, Weights]:
    ordered = in_order(checkpoints)
    if isinstance(checkpoints, str | os.PathLike):
        ordered = without_merges(ordered)
    return dict(zip(distinct_names(ordered, map(str, count())), ordered, strict=True))


@dataclass(frozen=True)
class _Rows:
    """A matrix in a file. A memory map would keep its pages, and crash on a full disk."""

    file: IO[bytes]
    dtype: np.dtype
    shape: tuple[int, int]
    is_centred: bool = False  # Whether each column is read less its mean.

    def append(self, row: np.ndarray) -> None:
        scratch.append(self.file, row.data, "Give fewer, or point TMPDIR at a larger disk.")

    def columns(self, chunk: slice) -> Array:
        start, stop, _ = chunk.indices(self.shape[1])
        part = np.empty((self.shape[0], stop - start))
        for number, row in enumerate(part):
            self.file.seek((number * self.shape[1] + start) * self.dtype.itemsize)
            row[:] = np.frombuffer(self.file.read(len(row) * self.dtype.itemsize), self.dtype)
        return part - part.mean(axis=0) if self.is_centred else part

    def chunks(self) -> Iterator[Array]:
        """All columns, a few at a time."""
        step = max(_CHUNK_NUMBERS // self.shape[0], 1)
        return (self.columns(slice(start, start + step)) for start in range(0, self.shape[1], step))


def _write_offsets(
    landscape: Landscape, checkpoints: dict[str, Weights], last: Point, offsets: _Rows
) -> dict[str, str]:
    digests, origin = {}, landscape.layout.flatten(last).cpu().numpy()
    for name in track(checkpoints, "Reading checkpoints"):
        point = landscape.point(checkpoints[name])
        offsets.append(row := landscape.layout.flatten(point).cpu().numpy() - origin)
        if not np.isfinite(row).all():
            raise BasinscopeError(f"Checkpoint {name} holds NaN or infinity. Leave it out.")
        require_mixable(landscape, {name: point, next(reversed(checkpoints)): last})
        digests[name] = fingerprint(point.values())
    return digests


def _principal_plane(offsets: _Rows) -> tuple[Array, Array, Array, Array]:
    """The two directions, the rows' coordinates and distances, and the shares of variance."""
    gram = np.zeros((offsets.shape[0],) * 2)
    for part in offsets.chunks():
        gram += part @ part.T
    if not gram.any() or offsets.shape[1] < 2:
        raise BasinscopeError("The checkpoints do not differ in two trainable weights or more.")
    variances, mixes = np.linalg.eigh(gram)
    variances, mixes = variances[:-3:-1].clip(0), mixes[:, :-3:-1]
    mixes = mixes * np.where(mixes[0] < 0, -1, 1)  # The run starts at positive coordinates.
    directions = np.hstack([mixes.T @ part for part in offsets.chunks()])
    if variances[1] <= 1e-10 * np.trace(gram):
        directions[1], variances[1] = np.random.default_rng(0).standard_normal(offsets.shape[1]), 0
    directions[0] /= np.linalg.norm(directions[0])
    directions[1] -= (directions[0] @ directions[1]) * directions[0]
    directions[1] /= np.linalg.norm(directions[1])
    path = mixes * np.sqrt(variances)
    if not offsets.is_centred:
        path[-1] = 0
    off_plane = np.sqrt((np.diag(gram) - np.square(path).sum(axis=1)).clip(0))
    return directions, path, off_plane, variances / np.trace(gram)


def _as_point(landscape: Landscape, direction: Array) -> Point:
    vector = torch.from_numpy(direction).to(landscape.layout.dtype).to(landscape.device)
    return landscape.layout.unflatten(vector)
