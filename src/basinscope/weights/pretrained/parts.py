"""Finding the pretrained model and the adapter within a module, and copying them cheaply."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.runtime.torch_internals import COMPILED_CHILD, tree_leaves


def pretrained_in(model: nn.Module) -> tuple[str, Any]:
    """The outermost model of `transformers`, or None, and the prefix of its tensors' names."""
    if library := sys.modules.get("transformers.modeling_utils"):  # Any such model imports it.
        for name, module in model.named_modules():
            if isinstance(module, library.PreTrainedModel):
                return name and f"{name}.", module
    return "", None


def adapter_owner(model: nn.Module) -> tuple[str, Any]:
    """The outermost module that has an adapter of `peft`, or None, and its prefix."""
    for name, module in model.named_modules():
        if getattr(module, "peft_config", None) and not hasattr(module, COMPILED_CHILD):
            return name and f"{name}.", module
    return "", None


def has_adapter(model: nn.Module) -> bool:
    return adapter_owner(model)[1] is not None


def all_adapters(model: nn.Module) -> dict[str, Any]:
    """The configuration of each adapter, running or idle, by its name."""
    return getattr(adapter_owner(model)[1], "peft_config", {})


def active_adapters(model: nn.Module) -> dict[str, Any]:
    """The configuration of each adapter that runs, by its name."""
    _, owner = adapter_owner(model)
    if owner is None:
        return {}
    active = getattr(owner, "active_adapters", None) or list(owner.peft_config)
    return {name: owner.peft_config[name] for name in (active() if callable(active) else active)}


def network_in(model: nn.Module) -> tuple[str, Any]:
    """The module that was adapted, else the pretrained one, else `model`; and its prefix."""
    _, owner = adapter_owner(model)
    if owner is None:
        prefix, pretrained = pretrained_in(model)
        return prefix, model if pretrained is None else pretrained
    network = owner.get_base_model() if hasattr(owner, "get_base_model") else owner
    name = next(name for name, module in model.named_modules() if module is network)
    return name and f"{name}.", network


def twin(model: nn.Module, state: Mapping[str, Tensor] | None = None) -> Any:
    """A copy on the CPU, in float32 at least, with the tensors of `state` in place of its own.

    It shares the memory of tensors that need no conversion, so none may be written in place.
    """
    state = state or {}
    names = {id(t): name for name, t in model.state_dict(keep_vars=True).items() if name in state}
    kept = (leaf for module in model.modules() for leaf in tree_leaves(vars(module)))
    # `deepcopy` refuses a tensor that was computed from a parameter, and layers keep some.
    memo: dict[int, Any] = {id(t): t.detach() for t in kept if torch.is_tensor(t) and t.grad_fn}
    for tensor in (*model.parameters(), *model.buffers()):
        value = _widened(state[names[id(tensor)]] if id(tensor) in names else tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
    other = copy.deepcopy(model, memo)
    for group in tied_names(model):
        if differ(state, group):
            untie(other, group, {name: _widened(state[name]) for name in group if name in state})
    return other


def with_own_memory(model: Any) -> Any:
    """A twin that is safe to hand to `peft`, which may write into a base as it adapts it."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model


def _widened(tensor: Tensor) -> Tensor:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to("cpu", torch.float32 if is_narrow else tensor.dtype)


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that several layers share."""
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def differ(state: Mapping[str, Any], names: list[str]) -> bool:
    """Whether `state` has different values under these names."""
    values = [state[name] for name in names if torch.is_tensor(state.get(name))]
    return not all(
        value.shape == values[0].shape
        and (value.is_set_to(values[0]) or value.allclose(values[0].to(value), 0, 0, True))
        for value in values[1:]
    )


def untie(model: nn.Module, names: list[str], values: Mapping[str, Tensor]) -> None:
    """Give each of these names a parameter of its own, which may still share memory."""
    for name in names:
        layer, _, attribute = name.rpartition(".")
        shared = model.get_parameter(name)
        value = values.get(name, shared.detach())
        setattr(model.get_submodule(layer), attribute, nn.Parameter(value, shared.requires_grad))
    if (pretrained := pretrained_in(model)[1]) is not None:
        pretrained.config.tie_word_embeddings = False
