"""The weights of a pretrained model from the Hugging Face hub or a folder, as a checkpoint."""

from pathlib import Path

from torch import Tensor, nn

from basinscope.integrations.hub.models import load_model
from basinscope.objective.copies import unwrapped
from basinscope.weights.pretrained.reading import loaded_for
from basinscope.weights.pretrained.translation import translated

__all__ = ["hub_weights"]


def hub_weights(name: str | Path, *, like: nn.Module | None = None) -> dict[str, Tensor]:
    """Load the weights of a pretrained model, to use as a checkpoint of a `hub_objective`.

    Parameters
    ----------
    name
        A name on the Hugging Face hub, or a folder that `save_pretrained` wrote. It may hold a
        whole model or an adapter of `peft`.
    like
        The objective's model. The weights are laid out so that it computes what the checkpoint
        does: with its head and its numbers for tokens and classes, and with an adapter merged
        into its base unless `like` has the same adapter. If no weights can do that, as with
        another activation, it is an error.

    Returns
    -------
    dict
        The state dict, in float32 on the CPU.

    Examples
    --------
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    >>> GPT2LMHeadModel(config).save_pretrained("tuned")
    >>> hub_weights("tuned", like=GPT2LMHeadModel(config))["lm_head.weight"].shape
    torch.Size([8, 4])
    """
    if like is None:
        return dict(load_model(str(name), "auto").state_dict())
    return dict(translated(loaded_for(unwrapped(like), str(name)), unwrapped(like), str(name)))
