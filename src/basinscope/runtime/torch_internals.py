"""Every private part of PyTorch that the library uses, with the reason.

`tests/runtime/test_internals.py` fails when one of them changes, or is used anywhere else.
"""

# ruff: noqa: F401

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from importlib import import_module
from itertools import product
from operator import attrgetter, methodcaller
from typing import Any

import torch

# One kernel for a list of tensors, as in `torch.optim`. A Python loop is slower.
from torch import _foreach_add_ as add_each
from torch import _foreach_copy_ as copy_each
from torch import _foreach_div_ as divide_each
from torch import _foreach_lerp_ as lerp_each
from torch import _foreach_norm as norm_each

# The only common base of the batch norms of every dimension, lazy and synchronised ones included.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

# The public way to register makes a new key each time, and `torch.compile` then compiles again.
from torch.nn.modules.module import _global_forward_pre_hooks as global_forward_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

# Makes the views of a tensor without memory report one storage, as real views do.
from torch.utils._python_dispatch import return_and_correct_aliasing as with_aliases

# Other libraries register their containers here, as Transformers does its outputs.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

# The iterator of every `DataLoader`, which nothing public names.
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

# The dataset that such an iterator reads.
dataset_of = attrgetter("_dataset")
# The child in which `torch.compile` keeps a module. It appears in the names of weights.
COMPILED_CHILD = "_orig_mod"
# How often a tensor was written in place: noticing a write takes no copy and no comparison.
version_of = attrgetter("_version")
# The tensor of which this one is a view, or None.
base_of = attrgetter("_base")
# An operation's argument names, and whether it writes to one.
schema_of = attrgetter("_schema")
# A module's own buffers by name, to read and rebind without the cost of `nn.Module.__setattr__`.
buffers_of = attrgetter("_buffers")
# Likewise its parameters, among which a view may then stand.
parameters_of = attrgetter("_parameters")
# The ending of the key under which a state dict has what `get_extra_state` gave.
EXTRA_STATE = "_extra_state"
# How the names of a weight and its two singular vectors end, in both forms of spectral norm.
SPECTRAL_NORM_ENDINGS = ((".original", ".0._u", ".0._v"), ("_orig", "_u", "_v"))
# What an LSTM and a GRU run at each step on CUDA, when cuDNN is off.
FUSED_RECURRENT_CELLS = ("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
# A filter of warnings does not reach those that C++ prints itself.
set_vmap_fallback_warning = attrgetter("_C._functorch._set_vmap_fallback_warning_enabled")(torch)
# Autograd's stand-in for zeros has no storage, and raises when asked for its address.
is_zero_tensor = methodcaller("_is_zerotensor")
# Keeps the results of operations on a subclass of Tensor from becoming that subclass.
no_torch_function = attrgetter("_C._disabled_torch_function_impl")(torch)


def tensor_without_memory(kind: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a subclass of Tensor, whose `__torch_dispatch__` supplies the values."""
    geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    return kind._make_wrapper_subclass(
        kind, like.shape, dtype=like.dtype, device=device, **geometry
    )


def plain_name(name: str) -> str:
    """The name that a weight has when no module around it is compiled."""
    return name.replace(f"{COMPILED_CHILD}.", "")


# The attribute of a state dict that has each layer's version. Quantised layers need it to load.
VERSIONS = "_metadata"


def with_versions(state: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """A plain copy of `state`, with the versions of the state dict `like` if that has any."""
    if not hasattr(like, VERSIONS):
        return dict(state)
    versioned = OrderedDict(state)
    setattr(versioned, VERSIONS, getattr(like, VERSIONS))
    return versioned


def compiler_is_loaded() -> bool:
    """Nothing can have been compiled before this import, which takes seconds."""
    return "torch._dynamo" in sys.modules


class DispatchMode(TorchDispatchMode):
    """The only way to see each operation that runs, whatever Python code called it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operation imports the compiler.


def default_store() -> Any:
    """The process group's key-value store. Unlike a collective, waiting on it can be given up."""
    return torch.distributed.distributed_c10d._get_default_store()


def forget_accelerator() -> None:
    """Accelerate keeps its first settings for the whole process, and refuses any others."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def clear_step_hooks(optimizer: Any) -> None:
    """Give an optimizer empty step hooks of its own. Nothing public lists or removes them."""
    optimizer._optimizer_step_pre_hooks = OrderedDict()
    optimizer._optimizer_step_post_hooks = OrderedDict()


def set_up_wrapper(wrapper: Any, base: torch.optim.Optimizer) -> None:
    """Do what `Optimizer.__init__` does for hooks. It would also replace the base's state."""
    clear_step_hooks(wrapper)
    for action, when in product(("state_dict", "load_state_dict"), ("pre", "post")):
        setattr(wrapper, name := f"_optimizer_{action}_{when}_hooks", getattr(base, name))
    wrapper._patch_step_function()


class _NoCheckpoint:
    """Reentrant checkpointing refuses `autograd.grad`, or hides its parameters from it."""

    @staticmethod
    def apply(function: Callable[..., Any], _preserve_random_state: bool, *arguments: Any) -> Any:
        return function(*arguments)


def _weight_norm(direction: torch.Tensor, gain: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """The fused kernel's backward treats the norm as a constant, and says nothing."""
    return direction * (gain / torch.norm_except_dim(direction, 2, dim))


def _hardsigmoid(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """PyTorch has no derivative for this function's backward."""
    output = torch.nn.functional.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def _max_pool2d(input: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """What other devices run anyway. The kernel that MPS has instead has one derivative."""
    return torch.ops.aten.max_pool2d_with_indices(input, *arguments, **options)[0]


def _embedding(
    weight: torch.Tensor, indices: torch.Tensor, padding_idx: int = -1, *_: Any, **__: Any
) -> Any:
    """A sparse gradient has no derivative, and one scaled by frequency is not the loss's slope."""
    return torch.ops.aten.embedding(weight, indices, padding_idx)


# Attributes of PyTorch that have no right second derivative, and stand-ins with the same values.
STAND_INS = (
    (import_module("torch.utils.checkpoint"), "CheckpointFunction", _NoCheckpoint),
    (torch, "_weight_norm", _weight_norm),
    (import_module("torch.nn.utils.weight_norm"), "_weight_norm", _weight_norm),
    (torch.nn.functional, "hardsigmoid", _hardsigmoid),
    (torch, "max_pool2d", _max_pool2d),
    (torch, "embedding", _embedding),
)


def restore_default_device(device: torch.device) -> None:
    """The CPU is restored as no default at all, since any default slows every operation."""
    torch.set_default_device(None if device.type == "cpu" else device)  # noqa: TID251
    state = torch._GLOBAL_DEVICE_CONTEXT
    if state.device_context is None:  # With that, `get_default_device` fails in torch 2.6.
        del state.device_context
