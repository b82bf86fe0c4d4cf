"""Running two models on a few made-up inputs, to see whether they compute the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from basinscope.runtime.logs import UNSUPPORTED, attempt
from basinscope.runtime.torch_internals import tree_leaves

_TOKENS = 32


def probe_tokens(model: Any, among: Tensor) -> Tensor:
    """The places in `among` of one short text, which has no padding and ends as texts do."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    length = min(_TOKENS, positions - 2) if positions > 2 else _TOKENS  # RoBERTa loses two.
    padding, end = (getattr(config, f"{role}_token_id", None) for role in ("pad", "eos"))
    usable = torch.nonzero(among != (padding if isinstance(padding, int) else -1))[:, 0]
    places = usable[torch.randint(len(usable), (length,), generator=_generator())]
    if isinstance(end, int) and end != padding and (among == end).any():
        places[-1] = (among == end).nonzero()[0, 0]
    return places


@torch.no_grad()
def text_output(model: Any, tokens: Tensor) -> Tensor | None:
    """The logits or the last states of a model of text. None if it needs other inputs."""
    inputs = {"input_ids": tokens[None]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[None]
    with attempt("running the checkpoint on made-up tokens", *UNSUPPORTED):
        return next(leaf for leaf in tree_leaves(model.eval()(**inputs)) if torch.is_tensor(leaf))
    return None


@torch.no_grad()
def layer_output(layer: Callable[[Tensor], Tensor], like: nn.Module) -> Tensor | None:
    """The output of `layer` on an input that the plain layer `like` takes, if that is known."""
    weight: Any = getattr(like, "weight", None)
    if isinstance(like, nn.Embedding):
        return layer(torch.randint(len(weight), (1, _TOKENS), generator=_generator()))
    if isinstance(like, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        sizes = (
            2 * size * step for size, step in zip(like.kernel_size, like.dilation, strict=True)
        )
        shape = (1, like.in_channels, *sizes)
    elif features := getattr(like, "in_features", None) or getattr(like, "nx", None):
        shape = (1, 4, features)  # `nx` is the name in the Conv1D of GPT-2.
    else:
        return None
    return layer(torch.randn(shape, generator=_generator(), dtype=weight.dtype))


@torch.no_grad()
def agree(first: Tensor, second: Tensor, tolerance: float = 1e-3) -> bool:
    """To a share of the largest entry. Weights that diverged agree by giving NaN in both."""
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    is_close = torch.isclose(first, second.to(first.dtype), rtol=0, atol=tolerance * scale)
    return bool((is_close | ~(first.isfinite() | second.isfinite())).all())


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
