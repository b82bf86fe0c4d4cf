"""A private copy of the model that can be moved to any point and run on a batch."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from basinscope.batches import objects
from basinscope.objective import batchnorm
from basinscope.objective.copies import ModelCopy, copy_into, split_complex, stored_tensors
from basinscope.objective.extra_state import ExtraState
from basinscope.objective.function_modes import MixedDevices, WithoutDetach, WithoutDropout
from basinscope.objective.references import GENERATORS, Snapshot
from basinscope.objective.task import Task
from basinscope.runtime.devices import in_precision
from basinscope.runtime.logs import is_out_of_memory
from basinscope.runtime.precision import FULL
from basinscope.runtime.switches import arithmetic, seeded, without_cudnn
from basinscope.runtime.torch_internals import parameters_of
from basinscope.weights.borrowed import Borrowed
from basinscope.weights.points import IN_THE_LOSS

# Where every module keeps its hooks and parameters, which measurements may change.
MACHINERY = vars(nn.Module()).keys() - {"_buffers"}
_WIDE_MATRIX = 2**16


@dataclass(frozen=True)
class RunMode:
    """How a model must be run to be a fixed function of its weights. The guard finds it out."""

    gradients: bool = False  # It differentiates something itself, such as a force.
    input_gradients: bool = False  # And expects its inputs to require a gradient.
    training: frozenset[type] = frozenset()  # Modules of these classes stay in training mode.
    reloads: bool = False  # It keeps state, so it is reset and loaded again before each batch.
    unswitched: frozenset[str] = frozenset()  # These change weights when their mode is switched.
    resting: frozenset[str] = frozenset()  # These stay in evaluation mode during training.
    ignores_detach: bool = False  # For the curvature of a loss with a stop-gradient in it.
    draws: bool = False  # Its loss depends on random numbers.
    changes_batches: bool = False
    mixes_devices: bool = False  # It was written for the CPU, or needs some tensors there.

    def __str__(self) -> str:
        """The precautions, for the log."""
        classes = ", ".join(sorted(kind.__name__ for kind in self.training))
        taken = {
            "with gradients on": self.gradients,
            f"with {classes} in training mode": self.training,
            "loaded anew for each batch": self.reloads,
            "without detach()": self.ignores_detach,
        }
        return ", ".join(words for words, is_taken in taken.items() if is_taken) or "as it is"


class Replica:
    """Its `tensors` are those of a point. They have no values until one is loaded."""

    def __init__(
        self, source: ModelCopy, mode: RunMode, device: torch.device, dtype: torch.dtype, seed: int
    ) -> None:
        self.copy = own = source.copy(device, dtype)
        self.module, self.task, self.mode = own.module, own.task, mode
        self.device, self.dtype, self.seed = device, dtype, seed
        self.precision = FULL
        self._extra = ExtraState(self.module)
        stored = stored_tensors(self.module)[0]
        self.tensors = split_complex(self.module, stored) | self._extra.tensors()
        self.has_views = bool(own.views) or any(self.tensors[n] is not stored[n] for n in stored)
        self._trains_loss = any(name.startswith(IN_THE_LOSS) for name in stored)
        is_wide = any(t.ndim == 2 and t.numel() >= _WIDE_MATRIX for t in stored.values())
        self.arithmetic = partial(arithmetic, device, wide=is_wide)
        self._named_norms = batchnorm.named_norm_layers(self.module)
        self.norm_layers = list(self._named_norms.values())
        self._modules = [each for each in own.objects if isinstance(each, nn.Module)]
        self._generators = [each for each in own.objects if isinstance(each, GENERATORS)]
        for layer in map(self.module.get_submodule, mode.unswitched):
            vars(layer)["train"] = partial(nn.Module.train, layer)
        is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in self._modules)
        self._is_recurrent_on_cuda = is_recurrent and device.type == "cuda"
        self._pristine = self._snapshot() if mode.reloads else None
        self._channels_last = self._loaded = self._trains = False

    @property
    def is_plain(self) -> bool:
        """Whether fast paths may take its forward pass for a function of its tensors alone."""
        mode = self.mode
        slower = mode.gradients or mode.training or mode.reloads or mode.mixes_devices
        return not (slower or mode.ignores_detach or self.has_views or self._trains_loss)

    @property
    def has_generators(self) -> bool:
        return bool(self._generators)

    def set_mode(self, mode: RunMode) -> None:
        """Only what needs no new copy may differ: not `reloads` or `unswitched`."""
        before, self.mode = self.mode, mode
        if mode.training != before.training:
            self._rest()

    def load(self, point: Mapping[str, Tensor]) -> None:
        copy_into(self.tensors, point)
        if self.mode.reloads and not self._loaded:  # Each batch will put it at rest.
            for layer in self.norm_layers:
                layer.training = self._trains
        elif not (self._loaded or self._trains):
            self._rest()
        self._loaded = True

    def snapshot(self) -> dict[str, Tensor]:
        def copied(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Borrowed):
                return Borrowed.of(tensor, tensor.dtype)
            layout = torch.contiguous_format if tensor.ndim == 4 else torch.preserve_format
            return tensor.detach().clone(memory_format=layout)

        return {name: copied(tensor) for name, tensor in self.tensors.items()}

    def live_norms(self, resting: Collection[str]) -> list[Any]:
        return [layer for name, layer in self._named_norms.items() if name not in resting]

    @contextmanager
    def running(self, statistics: str = "keep", resting: Collection[str] = ()) -> Iterator[None]:
        """One repeatable pass over data. The batch norms in `resting` use stored statistics."""
        assert self._loaded, "a replica has no weights until a point is loaded"
        layers = self.live_norms(resting) if statistics == "batch" else []
        with (
            self._seeded(self.seed),
            self.arithmetic(self.precision),
            batchnorm.batch_statistics(layers),
            self._gradients(),
            self._mending(),
        ):
            try:
                yield
            except RuntimeError as error:
                if is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError):
                    raise torch.OutOfMemoryError(str(error)) from error
                raise

    @contextmanager
    def computing_in(self, precision: str) -> Iterator[None]:
        """The arithmetic of the passes that are `running` within it."""
        before, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = before

    def drawing(self, draw: int | None) -> AbstractContextManager[None]:
        """Random numbers that depend on `draw` alone, so that every pass gives a batch the same."""
        if draw is None or not self.mode.draws or self._trains:
            return nullcontext()
        return self._seeded(self.seed + 1_000_003 * draw)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Run as a training loop does: with dropout, and with state that changes."""
        self._trains = True
        self.module.train()
        for name, layer in self.module.named_modules():
            if name in self.mode.resting:
                layer.training = False
        try:
            with self._mending():
                yield
        finally:
            self._trains = False
            self._rest()

    def forward(self, batch: Any) -> tuple[Any, Any]:
        """The output and target of a batch, which is left as it was."""
        if self._trains or (self.is_plain and not self._is_recurrent_on_cuda):
            return self.task.apply(self.module, self.placed(batch))
        with self._gradients(), self._detaching(), ExitStack() as stack:
            if self.mode.training:
                stack.enter_context(WithoutDropout())
            if self._is_recurrent_on_cuda and torch.is_grad_enabled():
                stack.enter_context(without_cudnn())
            if self._pristine is not None:
                self._reload(self._pristine)
            return self.task.apply(self.module, self.placed(batch))

    def score(self, output: Any, target: Any) -> Tensor:
        """The mean loss of a batch."""
        with self._detaching():
            return self.task.score(output, target).mean()

    def placed(self, batch: Any) -> Any:
        def place(tensor: Tensor) -> Tensor:
            dtype, mode = in_precision(tensor.dtype, self.dtype), self.mode
            tensor = tensor.to(self.device, dtype, copy=mode.changes_batches or mode.gradients)
            wanted = mode.input_gradients and tensor.is_floating_point()
            return tensor.requires_grad_() if wanted else tensor

        return objects.map_all_tensors(place, batch)

    def set_channels_last(self, on: bool) -> None:
        if on == self._channels_last:
            return
        self._channels_last = on
        layout = torch.channels_last if on else torch.contiguous_format
        for kernel in self.kernels():
            kernel.data = torch.empty_like(kernel, memory_format=layout).copy_(kernel.data)

    def kernels(self) -> list[Tensor]:
        """Those whose memory format may be changed."""
        convolutions = (nn.Conv2d, nn.ConvTranspose2d) if self.is_plain else ()
        layers = [layer for layer in self.module.modules() if isinstance(layer, convolutions)]
        weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
        return [w for w in weights if w.ndim == 4 and not isinstance(w, Borrowed)]

    def _rest(self) -> None:
        set_modes(self.module, self.task, self.mode.training)

    @contextmanager
    def _gradients(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.mode.gradients:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
            yield

    def _detaching(self) -> AbstractContextManager[Any]:
        return WithoutDetach() if self.mode.ignores_detach and not self._trains else nullcontext()

    def _mending(self) -> AbstractContextManager[Any]:
        return MixedDevices(self.device) if self.mode.mixes_devices else nullcontext()

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        for number, generator in enumerate(self._generators):
            _seed(generator, (seed + 7919 * (number + 1)) % 2**32)
        with seeded(seed, self.device):
            yield

    def _snapshot(self) -> Snapshot:
        """Of all but PyTorch's own layers, which keep no state that they are not told to."""
        plain = [m for m in self._modules if m in self.norm_layers or is_from_torch_nn(m)]
        left = {id(vars(m)[name]) for m in self._modules for name in MACHINERY & vars(m).keys()}
        left |= {id(each) for m in plain for each in (m, *vars(m).values())}
        return Snapshot(each for each in self.copy.objects if id(each) not in left)

    def _reload(self, pristine: Snapshot) -> None:
        """Do as a user would with a new model: load a state dict, and call `eval()`."""
        normalising = [layer.training for layer in self.norm_layers]
        pristine.restore()
        pristine.swap_tensors(lambda t: t if isinstance(t, nn.Parameter) else t.clone())
        self.module.train()
        if not any(isinstance(layer, torch.jit.ScriptModule) for layer in self._modules):
            parameters = [dict(parameters_of(layer)) for layer in self._modules]
            state = self.module.state_dict(keep_vars=True)
            for name in [name for name, value in state.items() if getattr(value, "grad_fn", None)]:
                del state[name]  # The view of a complex weight.
            state.update(self._extra.rebuilt(self.tensors))
            # Assigning runs the model's own hooks without a write, which would spoil kept graphs.
            self.module.load_state_dict(state, strict=False, assign=True)
            for layer, own in zip(self._modules, parameters, strict=True):
                parameters_of(layer).update(own)
        self._rest()
        for layer, training in zip(self.norm_layers, normalising, strict=True):
            layer.training = training


def is_from_torch_nn(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def set_modes(model: nn.Module, task: Task, training: frozenset[type]) -> None:
    """Evaluation mode, but for the classes in `training`."""
    for root in (task.loss, model):
        if isinstance(root, nn.Module):
            root.eval()
            for layer in root.modules() if training else ():  # Parents come before children.
                layer.train(type(layer) in training)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
