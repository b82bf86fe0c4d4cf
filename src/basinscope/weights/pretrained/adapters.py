"""Adapters folded into the weights that they adapt, by `peft`, and checked layer by layer."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.errors import BasinscopeError, brief
from basinscope.runtime.logs import UNSUPPORTED
from basinscope.runtime.switches import seeded
from basinscope.weights.pretrained import probes
from basinscope.weights.pretrained.parts import (
    active_adapters,
    all_adapters,
    network_in,
    pretrained_in,
    tied_names,
    twin,
    with_own_memory,
)

_FACTORS = {".lora_A.": ".lora_B.", ".lora_embedding_A.": ".lora_embedding_B."}


class NotFoldableError(BasinscopeError):
    """An adapter whose function no weights of the plain model give."""


def factor_names(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Those of A and B in each layer of LoRA. AdaLoRA has a third factor between them."""
    for name in names:
        for down, up in _FACTORS.items():
            has_third = name.replace(down, ".lora_E.") in names
            if down in name and name.replace(down, up) in names and not has_third:
                yield name, name.replace(down, up)


def unloaded(model: nn.Module, label: str = "The model") -> Any:
    """A copy of the adapted network as a plain one that computes the same.

    Unlike `merge_and_unload`, it unties a tied weight of which only one use is adapted.
    """
    for config in active_adapters(model).values():
        if config.is_prompt_learning or getattr(config, "is_adaption_prompt", False):
            raise NotFoldableError(
                f"{label} is a prompt adapter ({config.peft_type.value}), which changes no weight. "
                "It fits only an objective whose model has that same adapter."
            )
    network = _replaced(twin(network_in(model)[1]).eval(), lambda n, m: _folded(m, n, label))
    _settle_ties(network, network_in(model)[1])
    return network


def without_adapter(model: nn.Module) -> Any:
    """A copy of the network as it was before it got its adapter, if it has one."""
    return _replaced(twin(network_in(model)[1]), lambda _, layer: _base_layer(layer))


def _base_layer(layer: Any) -> nn.Module:
    layer = getattr(layer, "original_module", layer)
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def with_empty_adapter(plain: nn.Module, like: nn.Module, label: str) -> dict[str, Tensor]:
    """The weights of `plain`, for the network of `like`, whose adapter then changes nothing."""
    from peft import get_peft_model

    active = active_adapters(like)
    (name, config), *others = (active | all_adapters(like)).items()
    if config.is_prompt_learning:
        raise NotFoldableError(
            f"{label} lacks the model's prompt adapter ({config.peft_type.value}), which cannot be "
            "switched off. Build the objective on the base model, without an adapter."
        )
    try:
        with seeded(0):
            owner = get_peft_model(with_own_memory(twin(plain)), _from_the_start(config), name)
            for name, config in others:
                owner.add_adapter(name, _from_the_start(config))
    except UNSUPPORTED as error:
        raise NotFoldableError(
            f"{label} does not fit the model's adapter ({brief(error)}). "
            "Build the objective on the base model, without an adapter."
        ) from error
    adapted = owner.eval().get_base_model()
    # LoRA keeps the model's A, so that on a line from the model its product falls evenly.
    own = network_in(like)[1].state_dict()
    for down, up in factor_names(own):
        with torch.no_grad():
            adapted.get_parameter(down).copy_(own[down])
            adapted.get_parameter(up).zero_()
    for path, layer in _adapter_layers(adapted):
        before = plain.get_submodule(path).eval()
        _require_same(probes.layer_output(before, before), layer, before, path, label)
    # A layer that the adapter replaces is never run, and may be tied to one that is.
    state = {k: v for k, v in adapted.state_dict().items() if ".original_module." not in k}
    idle = all_adapters(like).keys() - active.keys()
    for path, layer in _adapter_layers(network_in(like)[1]):
        kept = layer.state_dict().items()
        state |= {f"{path}.{k}": v for k, v in kept if idle.intersection(k.split("."))}
    return state


def _from_the_start(config: Any) -> Any:
    """With the default start, at which an adapter changes nothing."""
    config = copy.deepcopy(config)
    config.task_type = config.base_model_name_or_path = None
    for key in ("init_lora_weights", "init_ia3_weights", "init_weights"):
        if hasattr(config, key):
            setattr(config, key, True)
    return config


def _adapter_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, child in list(module.named_children()):
        if isinstance(child, BaseTunerLayer) or hasattr(child, "original_module"):
            yield prefix + name, child
        else:
            yield from _adapter_layers(child, f"{prefix}{name}.")


def _replaced(network: Any, plain: Callable[[str, Any], nn.Module]) -> Any:
    if vars(network).pop("peft_config", None):
        for path, layer in list(_adapter_layers(network)):
            network.set_submodule(path, plain(path, layer))
    return network


@torch.no_grad()
def _folded(layer: Any, path: str, label: str) -> nn.Module:
    # `peft` merges in place, into memory that the original model and any tied layer share.
    for part in layer.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(parameter.clone(), parameter.requires_grad))
    base = _base_layer(layer)
    try:
        expected = probes.layer_output(layer, base)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            )
        elif hasattr(layer, "modules_to_save"):
            plain = layer.modules_to_save[layer.active_adapter]
        else:
            layer.merge()
            plain = layer.get_base_layer()
    except UNSUPPORTED as error:
        raise NotFoldableError(
            f"{label} has an adapter that peft cannot merge into {path} ({brief(error)}). "
            "It fits only an objective whose model has that same adapter."
        ) from error
    _require_same(expected, plain, base, path, label)
    return plain


def _require_same(expected: Tensor | None, layer: Any, like: Any, path: str, label: str) -> None:
    found = probes.layer_output(layer, like)
    if expected is not None and found is not None and not probes.agree(expected, found):
        raise NotFoldableError(
            f"{label} gives other outputs at {path} once its adapter is merged into the weights. "
            "It fits only an objective whose model has that same adapter."
        )


def _settle_ties(plain: nn.Module, adapted: nn.Module) -> None:
    """Tie again what folding has left the same, and note in the configuration what it has not."""
    state = plain.state_dict(keep_vars=True)
    for group in tied_names(adapted):
        names = list(dict.fromkeys(name for name in map(plain_layer_name, group) if name in state))
        for name in names[1:]:
            if state[name] is state[names[0]] or probes.agree(state[names[0]], state[name], 1e-6):
                layer, _, attribute = name.rpartition(".")
                setattr(plain.get_submodule(layer), attribute, state[names[0]])
            elif (pretrained := pretrained_in(plain)[1]) is not None:
                pretrained.config.tie_word_embeddings = False


def plain_layer_name(name: str) -> str:
    """The name that a tensor of the base has when no adapter is wrapped around its layer."""
    wrappers = ("base_layer", "original_module", "token_adapter")
    return ".".join(part for part in name.split(".") if part not in wrappers)
