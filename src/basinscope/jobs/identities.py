"""What a stored job must share with the call that resumes it."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from basinscope.batches.fingerprints import fingerprint
from basinscope.formats.ownership import OTHER_OUTPUT, OtherWorkError
from basinscope.formats.summaries import to_json
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import named_scalars
from basinscope.objective.threshold import default_threshold
from basinscope.runtime.logs import attempt
from basinscope.weights.points import Point

# What JSON cannot show of the model and the loss, their values on a few examples do.
_PROBE_EXAMPLES = 16
_PROBE_TOLERANCE = 1e-4  # Above the rounding of another device.
_ROUNDING = 5e-5  # Of a threshold, since a loss near zero keeps few of its digits.
# Stored jobs have these where the call now chooses for itself.
_FORMER_DEFAULTS = {"rise": 0.1}


def identity_of(
    tasks: Sequence[Landscape],
    kind: str,
    weights: Mapping[str, Point],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    first, *others = (_of_task(task, next(iter(weights.values()))) for task in tasks)
    first["settings"] |= options
    digests = [(name, fingerprint(each.values())) for name, each in weights.items()]
    identity = {"kind": kind, "weights": digests, **first}
    if others:
        identity["other tasks"] = others
    return dict(json.loads(to_json(identity)))


def _probed(landscape: Landscape, point: Point) -> tuple[Landscape, dict[str, float]]:
    """On single rows, as stored jobs were, unless those are too few for batch norm."""
    splits = filter(None, (landscape.data, landscape.held_out))
    few = landscape.with_data(*(each.subset(_PROBE_EXAMPLES, landscape.seed) for each in splits))
    with attempt("probing single rows", ValueError):
        return few, named_scalars(few.measure(point))
    few = landscape.variant(examples=_PROBE_EXAMPLES)
    return few, named_scalars(few.measure(point))


def _of_task(landscape: Landscape, point: Point) -> dict[str, Any]:
    probe = _probed(landscape, point)[1]
    cut_matters = landscape.batchnorm == "batch" and landscape.has_batchnorm
    return {
        "data": landscape.data.fingerprint,
        "held-out data": landscape.held_out and landscape.held_out.fingerprint,
        "trainable": fingerprint(landscape.layout.names),
        "settings": {
            "batchnorm": landscape.batchnorm if landscape.replica.norm_layers else None,
            "batch size": landscape.data.blocks[0].sizes[0] if cut_matters else None,
            "the objective's seed": landscape.seed,
            "recorded values": sorted(probe),
            **({"random draws": "by batch"} if landscape.replica.mode.draws else {}),
        },
        "probe": {name: probe[name] for name in ("loss", *landscape.task.metrics)},
    }


def require_same(
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    out: Path,
    tasks: Sequence[Landscape],
    weights: Mapping[str, Point],
) -> None:
    """`given` is the identity of `tasks` and `weights`."""
    point = next(iter(weights.values()))
    if differences := _differences(stored, given) or _probe_differences(
        stored, given, tasks, point
    ):
        raise OtherWorkError(f"{out} holds other work: {'; '.join(differences)}. {OTHER_OUTPUT}")


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    if stored["kind"] != given["kind"]:
        return [f"it is of kind {stored['kind']!r}, not {given['kind']!r}"]
    before, now = ([digest for _, digest in each["weights"]] for each in (stored, given))
    changed = [name for i, (name, d) in enumerate(given["weights"]) if before[i : i + 1] != [d]]
    found = _task_differences(stored, given)
    others = zip(stored.get("other tasks", ()), given.get("other tasks", ()), strict=False)
    for number, pair in enumerate(others, start=2):
        found += [f"in task {number}, {each}" for each in _task_differences(*pair)]
    if before != now:
        found.insert(0, f"the weights differ ({', '.join(changed[:3]) or 'their number'})")
    return found


def _task_differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    found = [f"the {key} differs" for key in ("data", "held-out data") if stored[key] != given[key]]
    if stored.get("trainable", given["trainable"]) != given["trainable"]:  # Older jobs lack it.
        found.append("other parameters are frozen")
    for key in stored["settings"] | given["settings"]:
        was, wanted = stored["settings"].get(key), given["settings"].get(key)
        if was != wanted and not (wanted is None and was == _FORMER_DEFAULTS.get(key)):
            found.append(f"{key} was {was!r} and is now {wanted!r}")
    return found


def _probe_differences(
    stored: Mapping[str, Any], given: Mapping[str, Any], tasks: Sequence[Landscape], point: Point
) -> list[str]:
    identities = ([each, *each.get("other tasks", ())] for each in (stored, given))
    for old, new, task in zip(*identities, tasks, strict=True):
        for name in new["probe"]:
            values = old["probe"][name], new["probe"][name]
            then, now = (math.inf if value is None else value for value in values)
            if math.isclose(then, now, rel_tol=_PROBE_TOLERANCE):
                continue
            slack = _rounding(task, point) if name == "loss" else 1e-6
            if not abs(then - now) <= slack:
                what = "the model or the loss" if name == "loss" else f"the metric {name!r}"
                return [f"{what} differs (a sample gave {then:.6g}, now {now:.6g})"]
    return []


def _rounding(landscape: Landscape, point: Point) -> float:
    """It takes a search for the best constant, so it is found only for losses that differ."""
    few, probe = _probed(landscape, point)
    return _ROUNDING * default_threshold(few, point, probe["loss"])
