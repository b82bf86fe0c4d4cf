"""The model and the tokenizer of an objective, from the Hugging Face hub or a folder."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from basinscope.errors import BasinscopeError
from basinscope.weights.pretrained import loading
from basinscope.weights.pretrained.numbering import tokenizer_place
from basinscope.weights.pretrained.parts import network_in
from basinscope.weights.pretrained.widening import make_room


def load_model(name: str, task: str, checkpoints: Sequence[str] = ()) -> Any:
    """The model, with room for `checkpoints`. Of an adapted one, the base is frozen."""
    if loading.is_adapter(name):
        model = _load_adapted(name, task, is_alone=not checkpoints)
    else:
        model = loading.load_whole(name, task)
    make_room(model, checkpoints)
    return model


def _load_adapted(name: str, task: str, *, is_alone: bool) -> Any:
    adapter = loading.load_adapter_config(name)
    if adapter.is_prompt_learning:
        raise BasinscopeError(
            f"{name} is a prompt adapter, which shifts the tokens. Only adapters of the "
            "weights, such as LoRA, are read; for others, build a bs.Objective."
        )
    if not adapter.base_model_name_or_path:
        raise BasinscopeError(
            f"{name} names no base. Put it under base_model_name_or_path in adapter_config.json."
        )
    if task == "auto":
        task = loading.task_named(adapter.task_type or "") or task
    supplied = loading.load_adapter_weights(name)
    base = loading.load_whole(
        adapter.base_model_name_or_path,
        task,
        supplied=supplied,
        # A base into which nothing is written is widened one layer at a time, as it runs.
        as_saved=is_alone and all(".lora_" in key for key in supplied),
        revision=adapter.revision,
    )
    return loading.load_adapted(name, base, supplied, "default")


def load_tokenizer(name: str, model: Any) -> Any:
    """The tokenizer stored with the model, or else that of an adapter's base."""
    tokenizer = loading.load_tokenizer(tokenizer_place(network_in(model)[1]))
    if tokenizer is None:
        raise BasinscopeError(f"{name} has no tokenizer. Add it with tokenizer.save_pretrained.")
    return tokenizer


def task_of(model: nn.Module) -> str:
    """Which of `TASKS` the model's head is for."""
    network = network_in(model)[1]
    return loading.task_of(type(network).__name__, network.config) or "causal"
