"""The checks, on real examples, that a replica is the user's model and follows its weights.

A list of odd models would never be complete. So what every measurement relies on is tested
instead. Where a test fails, a slower way of running the model is tried, and the last resort is an
error that names the module. `gradient_check` does the same for derivatives.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.errors import BasinscopeError
from basinscope.objective import observations
from basinscope.objective.copies import frozen_base, moved, stored_tensors, unwrapped
from basinscope.objective.function_modes import WithoutDropout
from basinscope.objective.lightning_modules import detach_from_trainer
from basinscope.objective.model_copies import ModelCopies
from basinscope.objective.observations import LOSS, Observation, first_difference, observe
from basinscope.objective.quantisation import hold_observers
from basinscope.objective.references import Snapshot
from basinscope.objective.replica import Replica, RunMode, set_modes
from basinscope.objective.task import Task
from basinscope.runtime.logs import UNSUPPORTED, attempt, gave_up
from basinscope.runtime.precision import FULL
from basinscope.runtime.switches import seeded
from basinscope.weights.borrowed import Borrowed
from basinscope.weights.points import Point

_STEP = 0.05  # From the weights to others, relative to their size.


@torch.no_grad()
def faithful_mode(copies: ModelCopies, point: Point) -> tuple[RunMode, Observation]:
    """The plainest mode in which a replica follows its weights, and what it gives at `point`."""
    mode, failure = copies.skeleton.mode, ""
    candidates = [
        replace(mode, gradients=gradients, reloads=reloads)
        for gradients in (mode.gradients, True)
        for reloads in (mode.reloads, True)
    ]
    for candidate in dict.fromkeys(candidates):
        with attempt(f"running the model {candidate}", *(UNSUPPORTED if failure else ())):
            found, fault = _round_trip(copies, candidate, point, by_module=False)
            if fault is None:
                return candidate, found
            gave_up(f"running the model {candidate}", failure := fault)
    reloading = replace(mode, reloads=True)
    with attempt("finding the module at fault", *UNSUPPORTED):
        failure = _round_trip(copies, reloading, point, by_module=True)[1] or failure
    raise BasinscopeError(
        f"The model is no fixed function of its weights: {failure}. It keeps something where a "
        "copy cannot reset it, such as a global variable, a class attribute or an lru_cache. Keep "
        "that in an attribute of the module, or compute it in each pass."
    )


def _round_trip(
    copies: ModelCopies, mode: RunMode, point: Point, *, by_module: bool
) -> tuple[Observation, str | None]:
    """Load `point`, other weights and `point` again, and compare with new copies."""
    sample, size = copies.skeleton.sample, cache(partial(observations.unfitted_loss, copies, point))

    def at_other_weights(replica: Replica) -> Observation:
        replica.load(point)
        observations.perturb(replica, _STEP)
        with attempt("the check at other weights", *UNSUPPORTED):  # A scale may now be negative.
            return observe(replica, sample, by_module)
        return {}

    replica = copies.new(mode)
    replica.load(point)
    first, state = observe(replica, sample, by_module), dict(_numbers_kept(replica))
    second = at_other_weights(replica)
    replica.load(point)
    again = None
    with attempt("the check with gradients on", RuntimeError), torch.enable_grad():
        again = observe(replica, sample, by_module)
    again = again or observe(replica, sample, by_module)
    # Kernels that run only without gradients may differ where the loss does not look.
    if place := first_difference(first, again if by_module else {LOSS: again[LOSS]}, size):
        return first, f"{place} gives another result when the same weights are loaded again"
    if not mode.reloads and (place := first_difference(state, dict(_numbers_kept(replica)))):
        return first, f"{place} changes as the model runs"
    if place := _rewritten(replica, point):
        if not (mode.reloads or isinstance(replica.tensors[place], nn.Parameter)):
            return first, f"{place} changes as the model runs"
        # A weight may be clipped, as long as doing that twice does no more.
        once = replica.snapshot()
        observe(replica, sample)
        if place := _rewritten(replica, once):
            return first, f"{place} changes each time that the model runs"
    del replica
    new = copies.new(replace(mode, reloads=True, unswitched=frozenset()))
    if place := first_difference(at_other_weights(new), second, size):
        return first, f"{place} gives other results after other weights than in a new copy"
    return first, None


def _rewritten(replica: Replica, point: Point) -> str | None:
    return next(
        (
            name
            for name, tensor in replica.tensors.items()
            if not observations.thin(tensor).allclose(
                observations.thin(point[name]), 1e-6, 0, equal_nan=True
            )
        ),
        None,
    )


def _numbers_kept(replica: Replica) -> Iterator[tuple[str, Tensor]]:
    for name, layer in replica.module.named_modules():
        for attribute, value in (*vars(layer).items(), *layer.named_buffers(recurse=False)):
            if type(value) in (int, float):
                yield f"{name}.{attribute}", torch.tensor(float(value), dtype=torch.float64)
            elif isinstance(value, Tensor) and not value.is_nested:
                yield f"{name}.{attribute}", observations.thin(value, 64)


def foreign_tensors(model: nn.Module, originals: list[Any]) -> dict[int, str]:
    """What a replica must never read, by id: the user's trainable weights and their results."""
    kept = {id(t): "a result" for t in originals if isinstance(t, Tensor) and t.grad_fn is not None}
    return kept | {id(p): name for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def leaving_untouched(model: nn.Module) -> Iterator[None]:
    def state() -> Observation:
        modes = {f"the mode of {n or 'the model'}": m.training for n, m in model.named_modules()}
        tensors = {name: observations.thin(t, 64) for name, t in stored_tensors(model)[0].items()}
        return tensors | {name: torch.tensor(float(mode)) for name, mode in modes.items()}

    before = state()
    yield
    if place := first_difference(before, state()):
        raise BasinscopeError(
            f"Running a copy changed {place} in your own model, so some code reaches that by a "
            "global name. Use `self`, or the model that forward= and penalty= are given."
        )


@torch.no_grad()
def require_agreement(
    copies: ModelCopies, model: nn.Module, task: Task, originals: list[Any], found: Observation
) -> None:
    """Hold what a replica `found` against the user's own model, which is then as it was."""
    model, skeleton, replica = unwrapped(model), copies.skeleton, copies.new()
    batch, has_generators = replica.placed(skeleton.sample), replica.has_generators
    if has_generators or any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        gave_up("the check against the model itself", "its state could not be put back")
        return
    arithmetic = replica.arithmetic
    del replica
    borrowed = frozen_base(model) if skeleton.borrows else set()

    def own(by_module: bool) -> Observation:
        state, mode = Snapshot(originals), skeleton.mode

        def stand_in(tensor: Tensor) -> Tensor:
            device, dtype = skeleton.device, skeleton.layout.dtype
            if id(tensor) in borrowed:
                other: Tensor = Borrowed.of(tensor.detach().to(device), dtype)
            else:
                other = moved(tensor, device, dtype)
            is_weight = isinstance(tensor, nn.Parameter)
            return nn.Parameter(other, tensor.requires_grad) if is_weight else other

        with (
            seeded(copies.seed, skeleton.device),
            arithmetic(FULL),  # The same kernels, since a sharp model magnifies their rounding.
            torch.inference_mode(False),
            torch.set_grad_enabled(mode.gradients),
            WithoutDropout() if mode.training else nullcontext(),
        ):
            try:
                state.swap_tensors(stand_in)
                with attempt("the check against the model itself", BasinscopeError, *UNSUPPORTED):
                    set_modes(model, task, mode.training)
                    hold_observers(model)
                    detach_from_trainer(model)
                    return observations.observed(
                        model, task, lambda: task.apply(model, batch), by_module
                    )
                return {}
            finally:
                state.restore()

    def size() -> float:
        return observations.unfitted_loss(copies, skeleton.read(model, "The model"))

    if first_difference(own(by_module=False), found, size):
        replica = copies.new()
        replica.load(skeleton.read(model, "The model"))
        place = first_difference(own(by_module=True), observe(replica, skeleton.sample, True))
        raise BasinscopeError(
            f"A copy of the model does not compute what the model does: {place or LOSS} differs. "
            "It loses something in copy.deepcopy, or keeps a result from earlier weights. Check "
            "its __getstate__ and __deepcopy__, and any table that has modules for keys."
        )
