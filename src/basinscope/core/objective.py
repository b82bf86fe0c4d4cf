"""A model, a loss and some data as one fixed function of the weights."""

import copy
import json
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from basinscope.core import nested, tuning
from basinscope.core.batches import Frozen
from basinscope.core.batchnorm import MODES
from basinscope.core.checkpoints import load_weights
from basinscope.core.checks import one_of, whole_number
from basinscope.core.choices import Choices
from basinscope.core.copies import stored_tensors, unwrapped, working_dtype
from basinscope.core.devices import choose_device
from basinscope.core.evaluator import Evaluator
from basinscope.core.fingerprints import fingerprint
from basinscope.core.freezing import Sources, freeze
from basinscope.core.local import Local
from basinscope.core.measurement import Measurement, named_scalars
from basinscope.core.replica import Replica
from basinscope.core.results import labelled
from basinscope.core.task import Forward, Scorer, Task
from basinscope.core.weights import Layout, Point, Slots, Weights, weights_name
from basinscope.errors import BasinscopeError, brief
from basinscope.heap import reuse_freed_memory

HELD_OUT = "held_out_"
_RESERVED = {"loss", "loss_se", "alpha", "beta", "x", "y", "t", "distance", "anchor", "evaluated"}


class Objective:
    """What `loss` would give on all of `data` as one batch, as a function of the weights.

        L(θ) = loss(model_θ(inputs), targets) + penalty(model_θ)

    The data is drawn once under `seed` and frozen, and all work is done on a private copy of
    the model. `batchnorm` is "keep" (stored statistics), "recompute" (estimated again on `data`
    at each point) or "batch" (each frozen batch by its own, as in training).

    `evaluate` is the only public method; the measurements use the others.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Scorer | None,
        data: Any,
        *,
        held_out: Any = None,
        examples: int | None = None,
        seed: int = 0,
        forward: Forward | None = None,
        penalty: Callable[[Any], Any] | None = None,
        metrics: Mapping[str, Scorer] | None = None,
        batchnorm: str = "keep",
        batch_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        task = Task(loss, forward, penalty, dict(metrics or {}))
        _check_parts(model, task)
        self.model = model
        self.seed = whole_number("seed", seed, least=0)
        self.batchnorm = one_of("batchnorm", batchnorm, MODES)
        examples = None if examples is None else whole_number("examples", examples)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.device = choose_device(device, model)
        reuse_freed_memory()
        dtype = working_dtype(model)
        self.replica = Replica(model, task, self.device, dtype, self.seed)
        self.slots = Slots(self.replica.tensors, self.replica.first_name)
        trainable = {name: t.shape for name, t in self.replica.tensors.items() if t.requires_grad}
        self.layout = Layout(tuple(trainable), tuple(trainable.values()), dtype)

        self.choices = Choices()
        draw = partial(freeze, examples=examples, seed=seed, batch_size=batch_size, dtype=dtype)
        self.data = draw(data, "data").resident_on(self.device)
        self.held_out = (
            None if held_out is None else draw(held_out, "held_out").resident_on(self.device)
        )
        self.sources = Sources(draw, [(data, self.data), (held_out, self.held_out)])
        self._bytes_per_example = self._try_out(self.data, "data")
        if self.held_out is not None:
            self._try_out(self.held_out, "held_out")
        self._evaluators: dict[tuple[Frozen, str], Evaluator] = {}
        self._subsets: dict[tuple[Frozen, int, int], Frozen] = {}

    def evaluate(self, weights: Weights = None) -> xr.Dataset:
        """`loss`, its standard error `loss_se` and, for classifiers, `accuracy` from 0 to 1."""
        point = self.point(weights)
        scalars = xr.Dataset(named_scalars(self.measure(point)))
        return labelled(scalars, "evaluation", self, {weights_name(weights, "model"): point})

    def __repr__(self) -> str:
        return (
            f"Objective({type(self.model).__name__}, {self.layout.size:,} trainable parameters, "
            f"{self.examples:,} examples, batchnorm={self.batchnorm!r}, device='{self.device}')"
        )

    @property
    def examples(self) -> int:
        return self.data.examples

    @property
    def has_batchnorm(self) -> bool:
        return bool(self.replica.norm_layers)

    @property
    def task(self) -> Task:
        return self.replica.task

    def variant(
        self,
        *,
        batchnorm: str | None = None,
        examples: int | None = None,
        held_out: bool = True,
        draw: int = 0,
    ) -> "Objective":
        """The same function in another batch-norm mode, or on a seeded subset of the data.

        Subsets with different `draw` are independent.
        """
        other = copy.copy(self)
        other.batchnorm = one_of("batchnorm", batchnorm or self.batchnorm, MODES)
        other.held_out = self.held_out if held_out else None
        if examples is not None:
            other.data = self._subset(self.data, whole_number("examples", examples), draw)
            other.held_out = other.held_out and self._subset(other.held_out, examples, draw)
        return other

    def with_data(self, data: Frozen, held_out: Frozen | None = None) -> "Objective":
        """The same function on other frozen batches."""
        other = copy.copy(self)
        other.data = data.resident_on(self.device)
        other.held_out = held_out and held_out.resident_on(self.device)
        return other

    def point(self, weights: Weights = None) -> Point:
        """`weights` checked against the model. None means the model's weights as they are now."""
        label = weights_name(weights, "The state dict")
        if weights is None or isinstance(weights, nn.Module):
            live, _ = stored_tensors(unwrapped(self.model if weights is None else weights))
            state = {name: tensor.detach().clone() for name, tensor in live.items()}
            label = "The module"
        elif isinstance(weights, str | os.PathLike):
            state = load_weights(weights)
        elif isinstance(weights, Mapping):
            state = dict(weights)
        else:
            raise BasinscopeError(
                f"Weights must be None, a state dict, a module or a path, not a "
                f"{type(weights).__name__}."
            )
        given = self.slots.fit(state, label)
        if len(given) < len(self.slots.tensors):  # Frozen tensors need not be saved.
            given = self.slots.fit(stored_tensors(unwrapped(self.model))[0], "The model") | given
        return {name: given[name] for name in self.slots.tensors}

    def state_dict(self, point: Point) -> dict[str, Any]:
        """`point` as the user's model loads it: its names, its precision, on the CPU."""
        own, _ = stored_tensors(unwrapped(self.model))
        values = {
            id(tensor): point[name.replace("_orig_mod.", "")].to("cpu", tensor.dtype, copy=True)
            for name, tensor in own.items()
        }
        state = self.model.state_dict(keep_vars=True)
        return {name: values.get(id(value), value) for name, value in state.items()}

    def evaluator(self, data: Frozen | None = None) -> Evaluator:
        """The evaluator of `data`, shared with every variant that can share it."""
        data = data or self.data
        mode = self.batchnorm if self.has_batchnorm else "keep"
        if (data, mode) not in self._evaluators:
            self._evaluators[data, mode] = Evaluator(
                self.replica,
                data,
                mode,
                self.choices,
                self._batch_size is not None,
                self._bytes_per_example,
            )
        return self._evaluators[data, mode]

    def measure(self, point: Mapping[str, Tensor] | None = None) -> dict[str, Measurement]:
        """Measure at `point`, or where the replica stands. Keys are the prefixes of variables."""
        self.settle(point)
        found = {"": self.evaluator().measure()}
        if self.held_out is not None:
            found[HELD_OUT] = self.evaluator(self.held_out).measure()
        return found

    def settle(self, point: Mapping[str, Tensor] | None = None) -> None:
        """Move the replica to `point`, with the statistics that the mode asks for."""
        if point is not None:
            self.replica.load(point)
        self.replica.set_channels_last(self.choices.remember("channels last", self._time_formats))
        if self.batchnorm == "recompute" and self.has_batchnorm:
            self.evaluator().recompute_statistics(self.replica)

    def with_statistics(self, point: Point) -> Point:
        """`point` with batch-norm statistics estimated again on `data`."""
        self.variant(batchnorm="recompute").settle(point)
        return self.replica.snapshot()

    def require_finite(self, point: Point, label: str) -> Measurement:
        """The measurement at the start of some long work, which is pointless if it diverges."""
        found = self.variant(held_out=False).measure(point)[""]
        if math.isfinite(found.loss):
            return found
        broken = next((name for name, t in point.items() if not t.isfinite().all()), None)
        batches = (t for block in self.data.blocks for t in nested.tensors(block.content))
        if broken is not None:
            cause = f"{broken} holds NaN or infinity. Use a checkpoint from before it diverged."
        elif not all(tensor.isfinite().all() for tensor in batches):
            cause = "The data holds NaN or infinity. Remove or fill those values."
        else:
            cause = "The weights and data are finite, so check the loss for a log of 0 or overflow."
        raise BasinscopeError(f"The loss at {label} is {found.loss}, not a finite number. {cause}")

    def local(self, weights: Weights = None, dtype: torch.dtype | None = None) -> Local:
        """A differentiable copy at `weights`, which later evaluations do not disturb."""
        point = self.point(weights)
        self.replica.load(point)
        evaluator = self.evaluator()
        evaluator.accounts  # noqa: B018  The audit needs the replica at a real point.
        own = Replica(
            self.replica.module, self.task, self.device, dtype or self.layout.dtype, self.seed
        )
        own.changes_batches = self.replica.changes_batches
        local = Local(own, evaluator)
        local.load(point)
        return local

    def provenance(self, weights: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
        digests = {name: fingerprint(point.values()) for name, point in weights.items()}
        held_out = {} if self.held_out is None else {
            "held_out": self.held_out.fingerprint,
            "held_out_examples": self.held_out.examples,
        }  # fmt: skip
        return {
            "seed": self.seed,
            "weights": json.dumps(digests),
            "data": self.data.fingerprint,
            "examples": self.examples,
            **held_out,
            "batchnorm": self.batchnorm,
            "batchnorm_layers": len(self.replica.norm_layers),
            "device": str(self.device),
            "evaluator": json.dumps(self.choices.reported(self.evaluator().name)),
        }

    def _subset(self, data: Frozen, examples: int, draw: int) -> Frozen:
        if (data, examples, draw) not in self._subsets:
            self._subsets[data, examples, draw] = data.subset(examples, self.seed + draw)
        return self._subsets[data, examples, draw]

    @torch.no_grad()
    def _time_formats(self) -> bool:
        accounts = self.evaluator().accounts
        small = self.data.head(min(32, accounts.batch_size or 32))
        with self.replica.running():
            batch = small if accounts.any_cut else accounts.pieces()[0].batch
            return tuning.channels_last_is_faster(self.replica, batch)

    def _try_out(self, data: Frozen, name: str) -> int:
        """Fail now if the model cannot take the data. A whole batch gets the second try."""
        try:
            try:
                return self.replica.try_out(data.head(2))
            except Exception:
                return self.replica.try_out(data.blocks[0].cut(None)[0])
        except BasinscopeError:
            raise
        except Exception as error:
            first = nested.tensors(data.blocks[0].cut(None)[0])
            shapes = ", ".join(
                f"{tuple(t.shape)} {t.dtype}".replace("torch.", "") for t in first[:4]
            )
            raise BasinscopeError(
                f"The model or the loss fails on the first batch of {name} ({shapes}):\n"
                f"{brief(error)}\nIf a batch needs other handling, pass forward=."
            ) from error


def _check_parts(model: Any, task: Task) -> None:
    if not isinstance(model, nn.Module):
        raise BasinscopeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BasinscopeError(
            "The model has no trainable parameters. Call requires_grad_() on those to study."
        )
    if isinstance(task.loss, type) or not (task.loss is None or callable(task.loss)):
        raise BasinscopeError(
            f"loss is {task.loss!r}; it must be a function of (output, target), such as "
            "torch.nn.CrossEntropyLoss() with its parentheses."
        )
    if task.metrics and task.loss is None:
        raise BasinscopeError(
            "metrics need the model's outputs, and loss=None gives only the loss."
        )
    for name in task.metrics:
        if not isinstance(name, str) or not name or name in _RESERVED:
            raise BasinscopeError(f"A metric cannot be named {name!r} in a result. Rename it.")


def require_objective(objective: object) -> None:
    if not isinstance(objective, Objective):
        raise BasinscopeError(
            f"objective is a {type(objective).__name__}. Build one: Objective(model, loss, data)."
        )
