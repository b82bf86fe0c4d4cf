"""What a stored job must share with the call that resumes it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from basinscope.batches.fingerprints import fingerprint
from basinscope.errors import BasinscopeError
from basinscope.formats.ownership import OTHER_OUTPUT
from basinscope.formats.summaries import to_json
from basinscope.objective.landscape import Landscape
from basinscope.objective.measurement import named_scalars
from basinscope.objective.threshold import default_threshold
from basinscope.weights.points import Point

# What JSON cannot show of the model and the loss, their values on a few examples do.
_PROBE_EXAMPLES = 16
_PROBE_TOLERANCE = 1e-4  # Above the rounding of another device.
_ROUNDING = 5e-5  # Of a threshold, since a loss near zero keeps few of its digits.
# Stored jobs have these where the call now chooses for itself.
_FORMER_DEFAULTS = {"rise": 0.1}


def identity_of(
    landscape: Landscape,
    kind: str,
    weights: Mapping[str, Point],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    point = next(iter(weights.values()))
    few = landscape.variant(examples=_PROBE_EXAMPLES)
    probe = named_scalars(few.measure(point))
    cut_matters = landscape.batchnorm == "batch" and landscape.has_batchnorm
    identity = {
        "kind": kind,
        "weights": [(name, fingerprint(each.values())) for name, each in weights.items()],
        "data": landscape.data.fingerprint,
        "held-out data": landscape.held_out and landscape.held_out.fingerprint,
        "trainable": fingerprint(landscape.layout.names),
        "settings": {
            "batchnorm": landscape.batchnorm if landscape.replica.norm_layers else None,
            "batch size": landscape.data.blocks[0].sizes[0] if cut_matters else None,
            "the objective's seed": landscape.seed,
            "recorded values": sorted(probe),
            **({"random draws": "by batch"} if landscape.replica.mode.draws else {}),
            **options,
        },
        "probe": {name: probe[name] for name in ("loss", *landscape.task.metrics)},
        "rounding": _ROUNDING * default_threshold(few, point, probe["loss"]),
    }
    return dict(json.loads(to_json(identity)))


def require_same(stored: Mapping[str, Any], given: Mapping[str, Any], out: Path) -> None:
    if differences := _differences(stored, given):
        raise BasinscopeError(f"{out} holds other work: {'; '.join(differences)}. {OTHER_OUTPUT}")


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    if stored["kind"] != given["kind"]:
        return [f"it is of kind {stored['kind']!r}, not {given['kind']!r}"]
    before, now = ([digest for _, digest in each["weights"]] for each in (stored, given))
    changed = [name for i, (name, d) in enumerate(given["weights"]) if before[i : i + 1] != [d]]
    found = [f"the weights differ ({', '.join(changed[:3]) or 'their number'})"] * (before != now)
    found += [
        f"the {key} differs" for key in ("data", "held-out data") if stored[key] != given[key]
    ]
    if stored.get("trainable", given["trainable"]) != given["trainable"]:  # Older jobs lack it.
        found.append("other parameters are frozen")
    for key in stored["settings"] | given["settings"]:
        was, wanted = stored["settings"].get(key), given["settings"].get(key)
        if was != wanted and not (wanted is None and was == _FORMER_DEFAULTS.get(key)):
            found.append(f"{key} was {was!r} and is now {wanted!r}")
    return found or _probe_differences(stored["probe"], given["probe"], given["rounding"] or 0)


def _probe_differences(
    stored: Mapping[str, Any], given: Mapping[str, Any], rounding: float
) -> list[str]:
    for name in given:
        then, now = (math.inf if each[name] is None else each[name] for each in (stored, given))
        slack = rounding if name == "loss" else 1e-6
        if not math.isclose(then, now, rel_tol=_PROBE_TOLERANCE, abs_tol=slack):
            what = "the model or the loss" if name == "loss" else f"the metric {name!r}"
            return [f"{what} differs (a sample gave {then:.6g}, now {now:.6g})"]
    return []
