"""Readers of the text sets. Each gives a split as a list of tokens."""

from basinscope.datasets.cache import cached_file
from basinscope.errors import BasinscopeError

_PTB_FILES = {"train": "ptb.train.txt", "validation": "ptb.valid.txt", "test": "ptb.test.txt"}


def read_ptb(split: str) -> list[str]:
    """Words, with `<eos>` closing each sentence."""
    return _read("ptb", _PTB_FILES[split]).replace("\n", " <eos> ").split()


def read_shakespeare(split: str) -> list[str]:
    """Characters. The source is one file: its last tenth is the test split."""
    text = _read("tinyshakespeare", "input.txt")
    cut = len(text) * 9 // 10
    return list(text[:cut] if split == "train" else text[cut:])


def _read(dataset: str, name: str) -> str:
    path = cached_file(dataset, name)
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise BasinscopeError(
            f"{path} is damaged: byte {error.start:,} is not text. Delete it to download it again."
        ) from error
