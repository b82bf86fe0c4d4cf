"""What a stored job must share with the call that resumes it."""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from basinscope.core import checkpoint_files, nested
from basinscope.core.batches import Block, Frozen
from basinscope.core.measurement import named_scalars
from basinscope.core.objective import Objective
from basinscope.core.weights import Point
from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.formats.atomic import replacing
from basinscope.formats.summaries import to_json

# What JSON cannot show of the model and the loss, their values on a few examples do.
_PROBE_EXAMPLES = 16


def identity_of(
    objective: Objective,
    kind: str,
    digests: Mapping[str, str],
    point: Point,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    probe = named_scalars(objective.variant(examples=_PROBE_EXAMPLES).measure(point))
    cut_matters = objective.batchnorm == "batch" and objective.has_batchnorm
    identity = {
        "kind": kind,
        "weights": list(digests.items()),
        "data": objective.data.fingerprint,
        "held-out data": objective.held_out and objective.held_out.fingerprint,
        "settings": {
            "batchnorm": objective.batchnorm if objective.has_batchnorm else None,
            "batch size": objective.data.blocks[0].sizes[0] if cut_matters else None,
            "the objective's seed": objective.seed,
            "recorded values": sorted(probe),
            **options,
        },
        "probe": probe["loss"],
    }
    return dict(json.loads(to_json(identity)))


def require_same(stored: Mapping[str, Any], given: Mapping[str, Any], out: Path) -> None:
    if differences := _differences(stored, given):
        raise BasinscopeError(
            f"{out} holds other work: {'; '.join(differences)}. "
            "Choose another output, or replace it with overwrite=True (--overwrite)."
        )


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    if stored["kind"] != given["kind"]:
        return [f"it is of kind {stored['kind']!r}, not {given['kind']!r}"]
    before, now = ([digest for _, digest in each["weights"]] for each in (stored, given))
    changed = [name for i, (name, d) in enumerate(given["weights"]) if before[i : i + 1] != [d]]
    found = [f"the weights differ ({', '.join(changed[:3]) or 'their number'})"] * (before != now)
    found += [
        f"the {key} differs" for key in ("data", "held-out data") if stored[key] != given[key]
    ]
    found += [
        f"{key} was {stored['settings'].get(key)!r} and is now {value!r}"
        for key, value in given["settings"].items()
        if stored["settings"].get(key) != value
    ]
    then, probe = (math.inf if each["probe"] is None else each["probe"] for each in (stored, given))
    if not found and not math.isclose(then, probe, rel_tol=1e-3, abs_tol=1e-7):
        found.append(f"the model or the loss differs (a sample gave {then:.5g}, now {probe:.5g})")
    return found


def with_stored_batches(objective: Objective, file: Path, *, is_new: bool) -> Objective:
    """Data that a second draw would not repeat is stored in `file`, and read back on resume."""
    splits = [split for split in (objective.data, objective.held_out) if split is not None]
    if is_new:
        if not objective.sources.repeatable:
            _store(splits, file)
        return objective
    if not file.exists():
        return objective
    stored = checkpoint_files.read(file)
    same_size = [split.examples for split in splits] == [sum(sum(b[1]) for b in s) for s in stored]
    if not same_size or objective.sources.repeatable:
        return objective
    restored = [_restored(blocks, split) for blocks, split in zip(stored, splits, strict=True)]
    if all(new.fingerprint == old.fingerprint for new, old in zip(splits, restored, strict=True)):
        return objective
    return objective.with_data(*restored)


def _store(splits: list[Frozen], file: Path) -> None:
    stored = [[(list(nested.leaves(b.content)), b.sizes) for b in split.blocks] for split in splits]
    plain = torch.Tensor | str | int | float | list | tuple | None
    if not all(isinstance(x, plain) for split in stored for leaves, _ in split for x in leaves):
        message = "The batches are not plain tensors, so they cannot be stored for a resume."
        warnings.warn(message, BasinscopeWarning, stacklevel=2)
        return
    with replacing(file) as temporary:
        torch.save(stored, temporary)


def _restored(blocks: list[Any], like: Frozen) -> Frozen:
    def rebuilt(leaves: list[Any]) -> Any:
        remaining = iter(leaves)
        return nested.map_leaves(lambda _: next(remaining), like.blocks[0].content)

    return Frozen(tuple(Block(rebuilt(leaves), tuple(sizes)) for leaves, sizes in blocks))
