"""The settings of models and adapters that may change the function and no tensor's shape."""

import inspect
import re
from typing import Any

from torch import nn

from basinscope.weights.pretrained.parts import active_adapters, all_adapters, pretrained_in

TIED, CONTEXT = "tie_word_embeddings", "max_position_embeddings"
# What describes a file, and what `numbering` deals with.
_RECORDS = re.compile(
    r"^_|version$|dtype$|token_id$|^architectures$|^use_cache$|^output_|^return_dict$|^auto_map$"
    r"|^problem_type$|label|^vocab_size$"
)
# Those, and what only training or generation reads, or only other settings are derived from.
_NO_EFFECT = re.compile(
    rf"{_RECORDS.pattern}|drop|^initializer|^init_std|^task_specific_params$|^max_window_layers$"
    r"|^chunk_size_feed_forward$"
)
# What decides which tokens see each other, and how. It may act only on a long input.
_ATTENTION = re.compile(r"att(entio)?n|rope|window|position|layer_types")
_SHORT = 16  # A number from here on may be a length that a short text does not reach.
_NO_EFFECT_IN_ADAPTER = re.compile(
    r"version$|dropout$|^init_|^(inference_mode|base_model_name_or_path|revision|auto_mapping"
    r"|runtime_config|task_type|fan_in_fan_out|(loftq|eva|corda|astra|lora_ga)_config)$"
)
# The starts of LoRA that are known to leave the base as it is. PiSSA, for one, does not.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

# A setting's value in the checkpoint and in the model, by its name.
Differences = dict[str, tuple[Any, Any]]


def config_differences(theirs: Any, ours: Any) -> Differences:
    """Between two configurations of `transformers`."""
    return _differences(theirs.to_dict(), ours.to_dict(), _NO_EFFECT)


def portable_differences(theirs: Any, ours: Any) -> Differences:
    """The settings of `theirs` that hold for any weights of that kind, however they are saved."""
    return {
        key: values
        for key, values in _differences(theirs.to_dict(), ours.to_dict(), _RECORDS).items()
        if values[0] is not None and not key.endswith(TIED) and "quantization_config" not in key
    }


def untested(differences: Differences, theirs: Any, ours: Any, *, has_run: bool) -> Differences:
    """Those that may change the outputs, even if two configurations agree on a short text."""
    # Without what other programs have noted in the file.
    declared = {"model_type", "rope_parameters"}.union(
        *(inspect.signature(type(each).__init__).parameters for each in (theirs, ours))
    )
    # Rotary positions have no end, and only their dynamic scaling asks where that is.
    rope = getattr(ours.get_text_config(), "rope_parameters", None)
    harmless = {TIED, CONTEXT} if rope and "dynamic" not in str(rope) else {TIED}
    found = {}
    for key, values in differences.items():
        path = key.split(".")
        is_length = any(isinstance(value, int) and value >= _SHORT for value in values)
        needs_more = not has_run or is_length or _ATTENTION.search(path[-1])
        if path[0] in declared and path[-1] not in harmless and needs_more:
            found[key] = values
    return found


def adapter_differences(theirs: Any, ours: Any) -> Differences:
    """Between two configurations of `peft`. How the adapters started is not among them."""
    if theirs.peft_type != ours.peft_type:
        return {"peft_type": (theirs.peft_type.value, ours.peft_type.value)}
    return _differences(theirs.to_dict(), ours.to_dict(), _NO_EFFECT_IN_ADAPTER)


def model_differences(theirs: nn.Module, ours: nn.Module) -> Differences:
    """Between the configurations of two modules, where both have one."""
    (_, one), (_, other) = pretrained_in(theirs), pretrained_in(ours)
    return {} if one is None or other is None else config_differences(one.config, other.config)


def have_same_adapters(theirs: nn.Module, ours: nn.Module) -> bool:
    """Idle ones count too, since they have tensors and wrap layers."""
    one, other = all_adapters(theirs), all_adapters(ours)
    if one.keys() != other.keys() or active_adapters(theirs).keys() != active_adapters(ours).keys():
        return False
    return not any(adapter_differences(one[name], other[name]) for name in one)


def change_of_base(adapter: Any) -> str:
    """The setting by which an adapter has changed its base's own weights, if any."""
    if (start := getattr(adapter, "init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"init_lora_weights={start}"
    return f"bias={bias}" if (bias := getattr(adapter, "bias", "none")) != "none" else ""


def described(differences: Differences) -> str:
    shown = sorted(differences.items(), key=lambda item: item[1][0] is None)[:4]
    return "; ".join(f"{key}={theirs} where the model has {ours}" for key, (theirs, ours) in shown)


def _differences(theirs: dict[str, Any], ours: dict[str, Any], but: re.Pattern[str]) -> Differences:
    found: Differences = {}
    for key in sorted(theirs.keys() | ours.keys(), key=str):
        one, other = (_comparable(key, each.get(key)) for each in (theirs, ours))
        if but.search(str(key)) or one == other:
            continue
        if isinstance(one, dict) and isinstance(other, dict) and str(key).endswith("_config"):
            found |= {f"{key}.{k}": pair for k, pair in _differences(one, other, but).items()}
        else:
            found[key] = one, other
    return found


def _comparable(key: Any, value: Any) -> Any:
    """JSON has neither sets nor tuples, and the order of modules means nothing."""
    if not isinstance(value, set | list | tuple):
        return value
    return (
        sorted(set(value)) if "modules" in str(key) else [_comparable(key, each) for each in value]
    )
