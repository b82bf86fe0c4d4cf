"""The commands that take one measurement and write it to one netCDF file."""

import json
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

import basinscope as bs
from basinscope.cli import options, outputs, specs
from basinscope.cli.inputs import inputs_of
from basinscope.cli.options import Source, takes_source
from basinscope.errors import BasinscopeError
from basinscope.formats.ranges import parse_range
from basinscope.runtime.launches import launched_rank

Points = Annotated[int, typer.Option(help="Points along each axis.")]
Range = Annotated[
    str | None, typer.Option(metavar="MIN:MAX:COUNT", help="The axis, as in --x=-1:1:51.")
]
Matrix = Annotated[str, typer.Option(help="hessian or gauss-newton.")]
Parameters = Annotated[
    list[str] | None,
    typer.Option(help="Only these parameters: a name or pattern. May be repeated."),
]
Preconditioner = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="A checkpoint with the Adam or RMSprop state to scale by; or the word weights, for "
        "the curvature that rescaling layers does not change.",
    ),
]
ByLayer = Annotated[bool, typer.Option("--by-layer", help="For each layer's own block.")]


def _load(source: Source, out: Path, *checkpoints: str | None) -> list[Any]:
    """The objective, then the weights, once it is sure that the result can be saved."""
    outputs.require_result_file(out, inputs_of(source, *checkpoints))
    return specs.load_objective_and_weights(source, *checkpoints)


def _axis(text: str | None, span: tuple[float, float], points: int) -> tuple[Any, int]:
    if text is None:
        return span, points
    low, high, count = parse_range(text)
    return (low, high), count


@takes_source
def line(
    source: Source,
    start: Annotated[str, typer.Argument(metavar="START", help="The checkpoint at alpha 0.")],
    end: Annotated[str, typer.Argument(metavar="END", help="The checkpoint at alpha 1.")],
    out: options.ResultFile = Path("line.nc"),
    points: Points = 25,
    x: Range = None,
    tolerance: options.Tolerance = None,
    overwrite: options.Overwrite = False,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> str:
    """The loss and the barrier on the line between two checkpoints."""
    span, points = _axis(x, (0, 1), points)
    job: Any = {"tolerance": tolerance, "out": out, "overwrite": overwrite, "ray": ray}
    outputs.require_result_file(out, inputs_of(source, start, end))
    specs.require_files([start, end])
    tasks, first = specs.load_tasks(source, start, end)
    a, b = (specs.load_checkpoint(name, source, first) for name in (start, end))
    result = bs.line(tasks, a, b, points=points, span=span, **job)
    return outputs.result_text(result, out, as_json)


@takes_source
def surface(
    source: Source,
    checkpoint: options.Checkpoint = None,
    out: options.ResultFile = Path("surface.nc"),
    directions: Annotated[
        str, typer.Option(help="filter, layer, weight, none, hessian, or an .h5 file of them.")
    ] = "filter",
    points: Points = 51,
    x: Range = None,
    y: Range = None,
    seed: Annotated[int, typer.Option(help="Of the random directions.")] = 0,
    eigenvalues: Annotated[
        bool, typer.Option("--eigenvalues", help="Also map the Hessian's extreme eigenvalues.")
    ] = False,
    save_directions: Annotated[
        Path | None, typer.Option(help="Write them to this .h5 file.")
    ] = None,
    tolerance: options.Tolerance = None,
    overwrite: options.Overwrite = False,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> str:
    """The loss on a plane around one point."""
    spans, counts = zip(*(_axis(text, (-1, 1), points) for text in (x, y)), strict=True)
    if save_directions is not None:
        from basinscope.formats.ownership import require_no_input

        outputs.require_writable(save_directions, folder=False)
        require_no_input(save_directions, inputs_of(source, checkpoint))
    result = bs.surface(
        *_load(source, out, checkpoint),
        directions=directions,
        points=counts[0] if counts[0] == counts[1] else counts,
        span=spans,
        seed=seed,
        eigenvalues=eigenvalues,
        save_directions=save_directions,
        tolerance=tolerance,
        out=out,
        overwrite=overwrite,
        ray=ray,
    )
    return outputs.result_text(result, out, as_json)


@takes_source
def eigenvalues(
    source: Source,
    checkpoint: options.Checkpoint = None,
    out: options.ResultFile = Path("eigenvalues.nc"),
    k: Annotated[int, typer.Option("--k", "-k", help="How many.")] = 1,
    which: Annotated[str, typer.Option(help="largest, smallest, magnitude or both.")] = "largest",
    tol: Annotated[float, typer.Option(help="Bound on the relative error.")] = 1e-3,
    matrix: Matrix = "hessian",
    parameters: Parameters = None,
    preconditioner: Preconditioner = None,
    by_layer: ByLayer = False,
    method: options.Method = "autograd",
    memory: options.Memory = None,
    overwrite: options.Replace = False,
    as_json: options.Json = False,
) -> str:
    """The extreme eigenvalues of the Hessian."""
    wanted: Any = {"k": k, "which": which, "tol": tol, "by_layer": by_layer}
    chosen = _matrix_options(matrix, parameters, preconditioner, method, memory)
    result = _measured(bs.eigenvalues, source, checkpoint, wanted | chosen, out, overwrite)
    return "" if launched_rank() else outputs.result_text(result, out, as_json)


@takes_source
def density(
    source: Source,
    checkpoint: options.Checkpoint = None,
    out: options.ResultFile = Path("density.nc"),
    probes: Annotated[int, typer.Option(help="More give a smaller error.")] = 8,
    steps: Annotated[int, typer.Option(help="More give a finer resolution.")] = 60,
    matrix: Matrix = "hessian",
    parameters: Parameters = None,
    preconditioner: Preconditioner = None,
    by_layer: ByLayer = False,
    method: options.Method = "autograd",
    memory: options.Memory = None,
    overwrite: options.Replace = False,
    as_json: options.Json = False,
) -> str:
    """The density of the Hessian's eigenvalues."""
    wanted: Any = {"probes": probes, "steps": steps, "by_layer": by_layer}
    chosen = _matrix_options(matrix, parameters, preconditioner, method, memory)
    result = _measured(bs.density, source, checkpoint, wanted | chosen, out, overwrite)
    return "" if launched_rank() else outputs.result_text(result, out, as_json)


def _measured(
    measure: Callable[..., Any],
    source: Source,
    checkpoint: str | None,
    settings: dict[str, Any],
    out: Path,
    overwrite: bool,
) -> Any:
    """Measure and save. That replaces the same measurement of the same weights and data."""
    from basinscope.formats.marks import result_attributes
    from basinscope.formats.ownership import require_no_input, require_replaceable

    require_no_input(out, inputs_of(source, settings["preconditioner"]))
    objective, weights = _load(source, out, checkpoint)

    def is_own(file: Path) -> bool:
        earlier = result_attributes(file)
        if earlier.get("kind") != measure.__name__:
            return False
        now = objective.provenance({"": objective.point(weights)})
        before, digests = (json.loads(each.get("weights", "{}")) for each in (earlier, now))
        return earlier.get("data") == now["data"] and [*before.values()] == [*digests.values()]

    require_replaceable(out, is_own, overwrite=overwrite)
    result = measure(objective, weights, **settings)
    if not launched_rank():
        bs.save(result, out, overwrite=overwrite)
    return result


def _matrix_options(
    matrix: str, parameters: list[str] | None, state: str | None, method: str, memory: float | None
) -> Any:
    return {
        "matrix": matrix,
        "parameters": parameters or None,
        "preconditioner": state,
        "method": method,
        "memory": options.gigabytes_to_bytes(memory),
        "distributed": launched_rank() is not None,
    }


@takes_source
def trajectory(
    source: Source,
    checkpoints: Annotated[
        list[str] | None,
        typer.Argument(metavar="CHECKPOINT...", help="Files, or one folder or pattern."),
    ] = None,
    runs: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="FOLDER", help="Or a folder or pattern for each run."),
    ] = None,
    out: options.ResultFile = Path("trajectory.nc"),
    points: Points = 25,
    tolerance: options.Tolerance = None,
    overwrite: options.Overwrite = False,
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> str:
    """The path of a run, or of several, on the plane that shows most of them."""
    from basinscope.formats.marks import without_merges
    from basinscope.weights.ordering import in_order

    if bool(checkpoints) == bool(runs):
        raise BasinscopeError(
            "Give either the checkpoints of one run, or --run FOLDER for each of several."
        )
    listings = runs or checkpoints or []
    if runs or len(listings) == 1:
        files = {listing: without_merges(in_order(listing)) for listing in listings}
    else:
        files = {"": in_order(listings)}
    objective, *loaded = _load(source, out, *map(str, chain(*files.values())))
    remaining = iter(loaded)
    weights = {run: list(islice(remaining, len(own))) for run, own in files.items()}
    job: Any = {"tolerance": tolerance, "out": out, "overwrite": overwrite, "ray": ray}
    result = bs.trajectory(objective, weights if runs else loaded, points=points, **job)
    return outputs.result_text(result, out, as_json)
