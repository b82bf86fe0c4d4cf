"""Having `transformers` and `peft` load a model or an adapter, without running its code."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from basinscope.errors import BasinscopeError, brief
from basinscope.runtime.switches import seeded
from basinscope.weights.pretrained.parts import pretrained_in

TASKS = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
_TASK_BY_ENDING = {
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "CAUSAL_LM": "causal",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
    "ForSequenceClassification": "classification",
    "SEQ_CLS": "classification",
}
PEFT_PREFIX = "base_model.model."
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")


def task_named(architecture: str) -> str | None:
    return next((task for end, task in _TASK_BY_ENDING.items() if architecture.endswith(end)), None)


def task_of(architecture: str, config: Any) -> str | None:
    task = task_named(architecture)
    return "seq2seq" if config.is_encoder_decoder and task != "classification" else task


def load_config(name: str, like: Any = None, **where: Any) -> Any:
    """In the class of `like`'s configuration if that is the same kind, as it may be the user's."""
    with quiet_transformers(name) as transformers:
        stated = transformers.PretrainedConfig.get_config_dict(name, **where)[0].get("model_type")
        if like is not None and stated == like.config.model_type:
            return type(like.config).from_pretrained(name, **where)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **where)


def load_whole(
    name: str,
    task: str = "auto",
    like: Any = None,
    supplied: Mapping[str, Tensor] | None = None,
    *,
    as_saved: bool = False,
    **where: Any,
) -> Any:
    """The model in float32 or `as_saved`, with the head of `task` or of the model in `like`.

    `supplied` holds the weights that an adapter will add, such as a classifier's head.
    """
    supplied, like = supplied or {}, None if like is None else pretrained_in(like)[1]
    config = load_config(name, like, **where)
    precision = config.dtype
    for key, weight in supplied.items():
        is_head = re.fullmatch(r"(score|classifier|classifier\.out_proj)\.weight", key)
        if is_head and like is not None:  # The base's names are those of the head that it had.
            config.id2label = {number: f"LABEL_{number}" for number in range(len(weight))}
        elif is_head and config.num_labels != len(weight):
            config.num_labels = len(weight)
    config.use_cache = False
    with quiet_transformers(name) as transformers:
        model, found = _model_class(transformers, name, config, task, like).from_pretrained(
            name,
            config=config,
            dtype="auto" if as_saved else torch.float32,
            attn_implementation="eager",  # The fused kernels have no second derivative.
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            **where,
        )
    if missing := sorted(set(found["missing_keys"]) - supplied.keys()):
        raise BasinscopeError(
            f"{name} lacks {len(missing)} tensors of a {type(model).__name__}, such as "
            f"{missing[0]}, and they would be random.\n"
            "Give a model trained for that task, or choose another task."
        )
    model.saved_dtype = precision if isinstance(precision, torch.dtype) else None
    model.tokenizer_name_or_path = place_of(name)
    return model


def _model_class(transformers: Any, name: str, config: Any, task: str, like: Any) -> Any:
    architecture = (config.architectures or ["model of no stated architecture"])[0]
    if like is not None:
        if type(config) is type(like.config):
            return type(like)
        task = task_named(type(like).__name__) or "auto"
        if task == "auto" and hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    chosen = task_of(architecture, config) if task == "auto" else task
    if chosen is None:
        raise BasinscopeError(
            f"{name} is a {architecture}, which is not a language model or a text classifier.\n"
            f"If it can serve as one, give task={'|'.join(TASKS)}; otherwise write a "
            "function that returns a bs.Objective."
        )
    if config.is_encoder_decoder and chosen in ("causal", "masked"):
        raise BasinscopeError(f"{name} is an encoder-decoder. Give task=seq2seq, not {chosen}.")
    return getattr(transformers, TASKS[chosen])


def load_tokenizer(name: str, **where: Any) -> Any:
    """None if its files are absent: transformers then makes one up, of special tokens alone."""
    with quiet_transformers(name, "the tokenizer of ") as transformers:
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **where)
    return found if len(found) > len(found.all_special_ids) else None


def read_settings(file: Path) -> dict[str, Any]:
    """The object in a JSON file. Empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError, OSError) as error:
        raise BasinscopeError(f"{file} is damaged ({brief(error)}). Copy it again.") from error


def load_adapter_config(name: str) -> Any:
    require("peft")
    import peft

    with quiet_transformers(name):
        config = peft.PeftConfig.from_pretrained(name)
    if getattr(config, "megatron_config", None):  # `peft` would import the module that it names.
        raise BasinscopeError(
            f"{name} is an adapter for Megatron, whose code basinscope never runs. "
            "Load it with peft yourself, and pass the module."
        )
    return config


def load_adapter_weights(name: str) -> dict[str, Tensor]:
    """Under the names that they have in the adapted network."""
    import peft

    with quiet_transformers(name):
        saved = peft.load_peft_weights(name, device="cpu")
    return {key.removeprefix(PEFT_PREFIX): value for key, value in saved.items()}


def load_adapted(name: str, base: Any, supplied: Mapping[str, Tensor], adapter: str) -> Any:
    """`base`, which is changed, with the adapter at `name`. Only that is trainable."""
    import peft

    options = {"adapter_name": adapter, "is_trainable": True, "torch_device": "cpu"}
    if "strict_adapter_check" in inspect.signature(peft.PeftModel.from_pretrained).parameters:
        options["strict_adapter_check"] = "ignore"  # It objects to copies that peft itself saves.
    with quiet_transformers(name):
        _resize_for(base, supplied, name)
        model = peft.PeftModel.from_pretrained(base, name, **options)
        needed = peft.get_peft_model_state_dict(model, None, adapter, save_embedding_layers=False)
    # Counted, since `peft` renames the tensors of some older adapters as it loads them.
    missing = [key for key in needed if key.removeprefix(PEFT_PREFIX) not in supplied]
    if missing and len(supplied) < sum(not key.endswith("bias") for key in needed):
        raise BasinscopeError(
            f"{name} lacks {len(missing)} tensors that its adapter_config.json asks for, such as "
            f"{missing[0]}. Save it again with save_pretrained."
        )
    if has_tokenizer(name):
        base.tokenizer_name_or_path = place_of(name)
    return model


def _resize_for(base: Any, supplied: Mapping[str, Tensor], name: str) -> None:
    counts = saved_token_counts(base, supplied)
    base.has_adapters_embeddings = any(counts)  # Another adapter must not run on those.
    if not any(counts) or max(counts) == (own := base.get_input_embeddings().num_embeddings):
        return
    if not all(counts):
        raise BasinscopeError(
            f"{name} has {max(counts):,} tokens and its base {own:,}, but it holds only one of the "
            "embedding and the head, so the other would be random. "
            "Save it with save_embedding_layers=True."
        )
    base.resize_token_embeddings(max(counts), mean_resizing=False)


def saved_token_counts(base: Any, supplied: Mapping[str, Tensor]) -> list[int]:
    """The rows of each table of tokens that an adapter brings along, as it does if they grew."""
    try:
        tables = [base.get_input_embeddings(), base.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return []
    endings = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    rows: dict[int, int] = {}
    for layer, module in base.named_modules():
        if isinstance(tables[0], torch.nn.Embedding) and any(module is each for each in tables):
            found = [len(supplied.get(f"{layer}.{ending}", ())) for ending in endings]
            rows[id(module.weight)] = max(rows.get(id(module.weight), 0), *found)
    return list(rows.values())


def place_of(name: str) -> str:
    """A hub name as it is, and a folder in a form that holds in any working directory."""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def is_adapter(name: str) -> bool:
    return file_of(name, "adapter_config.json") is not None


def is_whole_model(name: str) -> bool:
    """Other libraries call a file config.json too."""
    config = file_of(name, "config.json")
    return config is not None and b'"model_type"' in config.read_bytes()


def has_tokenizer(name: str, **where: Any) -> bool:
    return any(file_of(name, filename, **where) for filename in _TOKENIZER_FILES)


def file_of(name: str, filename: str, **where: Any) -> Path | None:
    """One file of a folder or of a model on the hub."""
    if Path(name).is_dir():
        return Path(name, filename) if Path(name, filename).is_file() else None
    require("transformers")
    from transformers.utils import cached_file

    try:
        found = cached_file(name, filename, **where)
    except (OSError, ValueError):
        return None  # If the whole model is out of reach, loading it will say why.
    return Path(found) if found else None


def require(package: str) -> None:
    if find_spec(package) is None:
        raise BasinscopeError(f"This needs {package}: pip install {package}")


@contextmanager
def quiet_transformers(name: str, part: str = "") -> Iterator[Any]:
    """Import transformers, hush its reports, and turn its many failures into one of ours."""
    require("transformers")
    import transformers

    if Path(name).is_file() or (name.startswith(("/", ".")) and not Path(name).is_dir()):
        raise BasinscopeError(
            f"{name} is not a folder. Give a hub name, or the folder that save_pretrained wrote."
        )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        # Building a model draws initial weights, which must not move the user's random state.
        with seeded(0, lock=False):  # A download must not hold other threads up.
            yield transformers
    except BasinscopeError:
        raise
    except Exception as error:
        where = "" if Path(name).is_dir() else " from the hub (there is no folder of that name)"
        raise BasinscopeError(f"Cannot load {part}{name}{where}: {_cause(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__context__)]


def _cause(error: Exception) -> str:
    message = " ".join(str(error).split())
    if "trust_remote_code" in message:
        return (
            "it needs code of its own, which basinscope never runs.\nIf you trust that code, "
            "load the model yourself in a function that returns a bs.Objective."
        )
    if any("weights_only" in str(cause) for cause in _chain(error)):
        return (
            "its weights are a pickle that would run code.\nIf you trust it, load it yourself "
            "and write it again as safetensors with save_pretrained."
        )
    return f"{type(error).__name__}: {message[:300]}"
