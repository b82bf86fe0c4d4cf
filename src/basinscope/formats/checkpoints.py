"""Writing weights that `load_weights`, and PyTorch itself, read back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from basinscope.formats.atomic import replacing
from basinscope.formats.marks import BLANK_SEAL, mark, seal
from basinscope.runtime.torch_internals import with_versions
from basinscope.weights.safetensors_files import save_safetensors


def save_weights(state: Mapping[str, Any], path: Path, maker: str = "weights") -> None:
    """Write every entry of `state`, in the format that the suffix names, marked as `maker`'s."""
    text = f"{mark(maker)} {BLANK_SEAL}"
    with replacing(path) as temporary:
        if path.suffix == ".safetensors":
            save_safetensors(state, temporary, {"basinscope": text})
        else:
            torch.save(with_versions(state, state), temporary)
            _add_zip_comment(temporary, text.encode())
        seal(temporary)


def _add_zip_comment(archive: Path, comment: bytes) -> None:
    """A zip without a comment ends in the comment's length, which is two zero bytes."""
    with archive.open("rb+") as file:
        file.seek(-2, 2)
        file.write(len(comment).to_bytes(2, "little") + comment)
