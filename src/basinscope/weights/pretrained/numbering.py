"""Tokens and classes, matched by their names where two models number them differently."""

import filecmp
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from basinscope.errors import BasinscopeError
from basinscope.runtime.logs import attempt
from basinscope.weights.pretrained import loading

ABSENT = -1
# Rows that a model keeps free, and a fine-tune may give a name of its own.
_SPARE_TOKEN = re.compile(r"[<\[].*(unused|reserved|placeholder|extra_|control_|SPECIAL_).*[>\]]")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "added_tokens.json")


@dataclass(frozen=True)
class Numbering:
    """For each of the model's tokens or classes, its number in a checkpoint, or `ABSENT`."""

    setting: str  # That of the configuration which holds their count.
    theirs: Tensor
    count: int  # How many the checkpoint has.

    @property
    def is_same(self) -> bool:
        return self.theirs.equal(torch.arange(self.count))

    @property
    def shared(self) -> Tensor:
        """The model's numbers of those that both have."""
        return torch.nonzero(self.theirs != ABSENT)[:, 0]

    def applied(self, tensor: Tensor, axis: int, own: Tensor) -> Tensor:
        """`tensor` in the model's numbering, with the entries of `own` for what it lacks."""
        taken = tensor.index_select(axis, self.theirs[self.shared])
        return own.detach().to(tensor).index_copy(axis, self.shared, taken)


def token_count(config: Any) -> int:
    """The rows of a pretrained model's embedding. Zero if it reads no tokens."""
    return getattr(config.get_text_config(), "vocab_size", None) or 0


def tokenizer_place(model: Any) -> str:
    """Where the tokenizer of a pretrained model is, if it has one."""
    return getattr(model, "tokenizer_name_or_path", None) or model.name_or_path


def token_numbering(place: str, count: int, model: Any, label: str) -> Numbering:
    """Of a checkpoint with `count` rows and a tokenizer at `place`. Without one, by position."""
    numbers = [number if number < count else ABSENT for number in range(token_count(model.config))]
    if not numbers or have_same_files(place, tokenizer_place(model)):
        return Numbering("vocab_size", torch.tensor(numbers, dtype=torch.long), count)
    theirs, ours = vocabulary_at(place, count), vocabulary_at(tokenizer_place(model), len(numbers))
    lacked, unknown = (
        named(one.keys() - two, model) for one, two in ((ours, theirs), (theirs, ours))
    )
    if lacked and unknown:
        raise BasinscopeError(
            f"{label} has another tokenizer than the model: it has {_some(unknown)} in place of "
            f"{_some(lacked)}, so its rows cannot be matched to the model's. Give it an objective "
            "of its own, or if the fine-tunes only renamed a reserved token, name them all in "
            "hub_objective(..., checkpoints=[...])."
        )
    matched = {ours[token]: theirs[token] for token in ours.keys() & theirs.keys()}
    taken = set(matched.values())
    # A row that only one of them has named, such as a spare one, goes by its position.
    numbers = [matched.get(own, ABSENT if n in taken else n) for own, n in enumerate(numbers)]
    return Numbering("vocab_size", torch.tensor(numbers), count)


def named(tokens: Iterable[str], model: Any) -> list[str]:
    """Those that do not merely keep a row free."""
    renamed = getattr(model, "renamed_tokens", ())
    return sorted(each for each in tokens if not (each in renamed or _SPARE_TOKEN.fullmatch(each)))


def _some(tokens: list[str]) -> str:
    more = f" and {len(tokens) - 1:,} more" if len(tokens) > 1 else ""
    return f"the token {tokens[0]!r}{more}"


def vocabulary_at(place: str, rows: int) -> dict[str, int]:
    """The tokens that have a row. Empty if there is no tokenizer on this machine."""
    if not place or not loading.has_tokenizer(place, local_files_only=True):
        return {}
    return {token: number for token, number in _tokens_at(place).items() if number < rows}


def _tokens_at(place: str) -> dict[str, int]:
    with attempt("loading a checkpoint's tokenizer", BasinscopeError):
        tokenizer = loading.load_tokenizer(place, local_files_only=True)
        return {} if tokenizer is None else tokenizer.get_vocab()
    # A tokenizer with code of its own may still list its tokens in the usual file.
    if (file := loading.file_of(place, "tokenizer.json", local_files_only=True)) is None:
        return {}
    with loading.quiet_transformers(place, "the tokenizer of ") as transformers:
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(file)).get_vocab()


def have_same_files(first: str, second: str) -> bool:
    """Then neither tokenizer need be loaded."""
    if first == second or not first or not second:
        return True
    pairs = [
        [loading.file_of(place, name, local_files_only=True) for place in (first, second)]
        for name in _VOCABULARY_FILES
    ]
    found = [(one, other) for one, other in pairs if one or other]
    return bool(found) and all(a and b and filecmp.cmp(a, b, shallow=False) for a, b in found)


def class_numbering(config: Any, model: Any, label: str) -> Numbering:
    """Classes without names of their own, or of a model without a classifier, go by position."""
    theirs, ours = _class_names(config), _class_names(model.config)
    numbers = list(range(config.num_labels))
    is_named = theirs and ours and len(theirs) == len(ours)
    if is_named and theirs != ours and axes_of(model, "num_labels"):
        numbers = [_class_named(name, theirs) for name in ours]
        if sorted(numbers) != list(range(len(theirs))):
            raise BasinscopeError(
                f"{label} has the classes {', '.join(theirs[:8])}, and the model has "
                f"{', '.join(ours[:8])}, so it is not known which is which. "
                "Give them the same names in id2label, in its config.json."
            )
    return Numbering("num_labels", torch.tensor(numbers), config.num_labels)


def _class_names(config: Any) -> list[str]:
    names = [str(name).casefold() for _, name in sorted((config.id2label or {}).items())]
    is_default = all(name in (f"label_{n}", str(n)) for n, name in enumerate(names))
    return [] if is_default else names


def _class_named(name: str, names: list[str]) -> int:
    """By its name, or by a short form such as "neg"."""
    same = [n for n, other in enumerate(names) if other == name]
    alike = [n for n, other in enumerate(names) if other.startswith(name) or name.startswith(other)]
    return (same or alike)[0] if len(same or alike) == 1 else ABSENT


def axes_of(model: Any, setting: str) -> dict[str, int]:
    """The axis of each tensor that counts tokens or classes: that which grows with `setting`."""
    shapes = []
    for more in (0, 1):
        config = type(model.config).from_dict(model.config.to_dict())
        owner = config.get_text_config() if setting == "vocab_size" else config
        setattr(owner, setting, getattr(owner, setting) + more)
        with loading.quiet_transformers(type(model).__name__), torch.device("meta"):
            shapes.append({name: t.shape for name, t in type(model)(config).state_dict().items()})
    return {
        name: axis
        for name, shape in shapes[0].items()
        for axis, size in enumerate(shape)
        if size != shapes[1][name][axis]
    }
