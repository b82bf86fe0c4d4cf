"""Cheap signals of each training step, by layer: the size of its gradient and of its update."""

import math
import weakref
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from basinscope.curvature.parameter_names import named_parameters
from basinscope.diagnosis.problems.observed_pass import owner, owners
from basinscope.runtime.torch_internals import norm_each

_SAMPLE = 4096  # The most entries of a tensor that are kept from one step to the next.
_LOOK_EVERY, _LOOKS = 5, 10  # A unit is dead if so many looks, so many steps apart, find it off.
_HAVE_UNITS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Reading:
    """One step. The arrays have an entry for each layer."""

    step: int
    loss: float | None
    gradient: np.ndarray | None  # Norms. None if the optimizer was not called.
    weights: np.ndarray  # Norms, after the step.
    update_ratio: np.ndarray  # The norm of the update over that of the weights.
    dead: np.ndarray | None  # The share of units without a gradient, now and then.
    trained: np.ndarray  # False if it is frozen, or its learning rate is zero.


@dataclass(frozen=True)
class _Unread:
    step: int
    steps: int
    parts: dict[str, Tensor]  # Still on the device.


class SignalReader:
    """Reads the user's tensors and never writes to them.

    Gradients are read by a hook after the optimizer's step, when they are unscaled and not yet
    cleared. Optimizers leave hooks out of their copies and pickles.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        named = [(name, weight) for name, weight in named_parameters(model) if weight.numel()]
        self._weights = [weight for _, weight in named]
        self.layers = owners(name for name, _ in named)
        places = {layer: place for place, layer in enumerate(self.layers)}
        self._layer_of = np.array([places[owner(name)] for name, _ in named])
        with_units = _weights_of(model, _HAVE_UNITS)
        self._with_units = [i for i, weight in enumerate(self._weights) if id(weight) in with_units]
        tables = _weights_of(model, (nn.Embedding, nn.EmbeddingBag))
        self.is_lookup = self._by_layer(np.array([id(w) in tables for w in self._weights])) > 0
        double = any(w.dtype in (torch.float64, torch.complex128) for w in self._weights)
        self._dtype = torch.float64 if double else torch.float32
        self._strides = np.array([_stride(_real(weight).numel()) for weight in self._weights])
        samples = self._samples()
        self._before = torch.cat(samples).to(self._dtype)
        self._tensor_of = torch.repeat_interleave(torch.tensor([len(each) for each in samples]))
        self._from_hook: dict[str, Tensor] = {}
        self._alive: dict[int, Tensor] = {}
        self._calls = 0
        self._unread: list[_Unread] = []

        # Lightning and Accelerate wrap an optimizer, and only the inner one runs hooks.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        self._optimizer = optimizer
        method = weakref.WeakMethod(self._read_gradients)
        hook = optimizer.register_step_post_hook(lambda *_: (read := method()) and read())
        self.close = weakref.finalize(self, hook.remove)  # Also if the monitor is just dropped.

    @property
    def is_due(self) -> bool:
        """Reading from an accelerator waits for it, so there several steps are read at once."""
        return len(self._unread) >= (1 if self._before.is_cpu else 8)

    @torch.no_grad()
    def note(self, step: int, steps: int, loss: Tensor | None) -> None:
        """Take the signals of the `steps` that end at `step`, without waiting for the device."""
        parts, self._from_hook = self._from_hook, {}
        now = torch.cat(self._samples()).to(self._dtype)
        self._tensor_of, zeros = self._tensor_of.to(now.device), now.new_zeros(len(self._weights))
        for name, values in (("weights", now), ("update", now - self._before.to(now.device))):
            parts[name] = zeros.index_add(0, self._tensor_of, values * values)
        if loss is not None:
            parts["loss"] = loss.detach().to(self._dtype, copy=True).mean()
        self._before = now
        self._unread.append(_Unread(step, steps, parts))

    def readings(self) -> list[Reading]:
        """Fetch what was noted since the last call."""
        unread, self._unread = self._unread, []
        groups = self._optimizer.param_groups
        moved = {id(weight) for group in groups if group.get("lr", 1) for weight in group["params"]}
        trained = np.array([w.requires_grad and id(w) in moved for w in self._weights])
        with np.errstate(all="ignore"):
            return [self._reading(each, trained) for each in unread]

    def _reading(self, unread: _Unread, trained: np.ndarray) -> Reading:
        parts = {name: part.cpu().double().numpy() for name, part in unread.parts.items()}
        weights, update = (
            np.sqrt(self._by_layer(parts[name] * self._strides)) for name in ("weights", "update")
        )
        gradient = np.sqrt(self._by_layer(parts["gradient"] ** 2)) if "gradient" in parts else None
        dead = None
        if "dead" in parts:
            dead = np.full(len(self.layers), np.nan)
            dead[self._layer_of[self._with_units]] = parts["dead"]
        return Reading(
            unread.step,
            float(parts["loss"]) if "loss" in parts else None,
            gradient,
            weights,
            np.where(update == 0, 0, update / weights / unread.steps),
            dead,
            self._by_layer(trained) > 0,
        )

    def _by_layer(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._layer_of, values, len(self.layers))

    @torch.no_grad()
    def _samples(self) -> list[Tensor]:
        flat = (_real(weight).flatten() for weight in self._weights)
        pairs = zip(flat, self._strides.tolist(), strict=True)
        return _together([each if stride == 1 else each[::stride] for each, stride in pairs])

    @torch.no_grad()
    def _read_gradients(self) -> None:
        nothing = self._before.new_zeros(1)
        gradients = [nothing if w.grad is None else _real(w.grad) for w in self._weights]
        norms = list(norm_each(gradients, 2, dtype=self._dtype))
        self._from_hook["gradient"] = torch.stack(_together(norms))
        if self._with_units and self._calls % _LOOK_EVERY == 0:
            self._look_at_units(self._calls // _LOOK_EVERY)
        self._calls += 1

    def _look_at_units(self, look: int) -> None:
        """A unit that is off for a whole batch leaves its row of the gradient exactly zero."""
        for index in self._with_units:
            weight = self._weights[index]
            if weight.grad is None or weight.grad.is_sparse:
                alive = weight.new_zeros(len(weight), dtype=torch.bool)
            else:
                alive = weight.grad.flatten(1).abs().amax(1) != 0
            self._alive[index] = alive | self._alive.get(index, alive)
        if look % _LOOKS == 0:  # The first look alone says how things stood at the start.
            shares = [(~each).float().mean().to(self._before) for each in self._alive.values()]
            self._from_hook["dead"], self._alive = torch.stack(shares), {}


def _weights_of(model: nn.Module, kinds: Any) -> set[int]:
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    return {id(dict(layer.named_parameters(recurse=False)).get("weight")) for layer in layers}


def _together(tensors: list[Tensor]) -> list[Tensor]:
    """On one device, for a model that is spread over several."""
    device = tensors[0].device
    return [each if each.device == device else each.to(device) for each in tensors]


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _stride(entries: int) -> int:
    """One that shares no factor with any axis, so that the sample visits every row and column."""
    return next(n for n in count(math.ceil(entries / _SAMPLE)) if math.gcd(n, entries) == 1)
