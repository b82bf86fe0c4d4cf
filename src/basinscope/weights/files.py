"""Reading checkpoint files without running anything in them. Contents decide, not names."""

import json
import pickle
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from basinscope.errors import BasinscopeError, BasinscopeWarning, brief
from basinscope.weights import archives
from basinscope.weights.distributed import METADATA, read_distributed
from basinscope.weights.pickles import load_saved
from basinscope.weights.safetensors_files import load_safetensors

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
# Where a folder keeps its weights. The first group of patterns that finds anything decides.
_FOLDER_ENTRIES = (
    (METADATA,),
    ("*.safetensors.index.json",),
    ("model.safetensors",),
    ("*.bin.index.json",),
    ("pytorch_model.bin",),
    ("adapter_model.safetensors",),
    ("adapter_model.bin",),
    (f"pytorch_model_fsdp*/{METADATA}",),
    ("*.safetensors",),
    tuple(f"*{suffix}" for suffix in SUFFIXES),
    ("*.tar", "*.nemo"),
)
# Hidden files, and what trainers save beside the weights.
_BESIDE_WEIGHTS = re.compile(
    rf"(?!{METADATA}$)\.|(optimizer|scheduler|scaler|rng_state|training_args)(_\d+)?\."
)
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.safetensors|\.bin)")
_FOLDER_DEPTH = 4
_ARCHIVE_DEPTH = 2


def read(path: Path) -> Any:
    """The content of a checkpoint: a file, a set of shards, or a folder or archive with either."""
    with located(path) as file:
        return read_located(file)


@contextmanager
def located(path: Path, depth: int = 0) -> Iterator[Path]:
    """The file that leads to a checkpoint's weights. An archive stays unpacked for the block."""
    path = _entry_of(path) if path.is_dir() else path
    head = _head(path)
    with _reporting_damage(path):
        packed = not _is_safetensors(head) and archives.is_archive(path, head)
    if not packed:
        yield path
        return
    if depth == _ARCHIVE_DEPTH:
        raise BasinscopeError(f"{path} is an archive inside archives. Unpack it.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        room = min(psutil.virtual_memory().total, int(0.9 * shutil.disk_usage(folder).free))
        with _reporting_damage(path):
            archives.unpack(path, head, Path(folder), room)
        members = [member for member in Path(folder).rglob("*") if member.is_file()]
        try:
            with located(members[0] if len(members) == 1 else Path(folder), depth + 1) as file:
                yield file
        except BasinscopeError as error:
            raise BasinscopeError(str(error).replace(folder, str(path))) from error


def read_located(path: Path) -> Any:
    """The content of the checkpoint that this file is, lists or belongs to."""
    if path.name == METADATA or path.suffix == ".distcp":
        _require_memory(path.parent, *path.parent.glob("*.distcp"))
        with _reporting_damage(path.parent):
            return read_distributed(path.parent)
    if path.name.endswith(".index.json"):
        return _read_listed(path)
    if _SHARD.fullmatch(path.name):
        return _read_shard(path)
    return _read_file(path)


def _entry_of(folder: Path) -> Path:
    found = _entries(folder, _FOLDER_DEPTH)
    if not found:
        raise BasinscopeError(f"{folder} has no checkpoint ({', '.join(SUFFIXES)}) in it.")
    if len(found) > 1 and found != _fellow_shards(found[0]):
        names = ", ".join(str(file.relative_to(folder)) for file in found[:5])
        raise BasinscopeError(
            f"{folder} holds several checkpoints ({names}). Name one; if they are in an archive, "
            "unpack it first."
        )
    return found[0]


def _entries(folder: Path, depth: int) -> list[Path]:
    """The folder's own checkpoints, or else all those of the folders in it."""
    for patterns in _FOLDER_ENTRIES:
        matches = sorted(file for pattern in patterns for file in folder.glob(pattern))
        if found := [f for f in matches if f.is_file() and not _BESIDE_WEIGHTS.match(f.name)]:
            return found
    inner = sorted(path for path in folder.glob("[!.]*") if path.is_dir()) if depth else []
    return [file for each in inner for file in _entries(each, depth - 1)]


def _listed_shards(index: Path) -> dict[str, Path]:
    """The file of each tensor."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return {name: index.with_name(file) for name, file in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise BasinscopeError(
            f"{index} is not an index of shards ({brief(error)}). "
            'It must be JSON whose "weight_map" names files in the same folder.'
        ) from error


def _read_listed(index: Path) -> dict[str, Any]:
    places = _listed_shards(index)
    shards = {file: _read_part(file) for file in sorted(set(places.values()))}
    content = {name: value for shard in shards.values() for name, value in shard.items()}
    # Where two shards have a name, the index says which holds. It may list a tied name in vain.
    return content | {name: shards[f][name] for name, f in places.items() if name in shards[f]}


def _read_shard(path: Path) -> Any:
    """A file that is named like a shard, as the folds and epochs of a run may be too."""
    for index in sorted(path.parent.glob("[!.]*.index.json")):
        if path in _listed_shards(index).values():
            return _read_listed(index)
    shards, total = _fellow_shards(path), path.stem.rpartition("-")[2]
    if len(shards) == 1:
        if total.startswith("000") and int(total) > 1:
            warnings.warn(
                f"{path} is named as one of {int(total)} shards, but the others are not beside "
                "it. It is read alone. Bring them, or rename it if it is whole.",
                BasinscopeWarning,
                stacklevel=2,
            )
        return _read_file(path)
    if len(shards) < int(total) and shards:
        raise BasinscopeError(
            f"{path} is one of {int(total)} shards, and only {len(shards)} are in its folder. "
            "Copy the others there."
        )
    parts = (_read_part(shard) for shard in shards)
    return {k: v for part in parts for k, v in part.items()} if shards else _read_file(path)


def _fellow_shards(path: Path) -> list[Path]:
    """The files named like `path`, itself included, unless they repeat its tensors' names."""
    if not (own := _SHARD.fullmatch(path.name)):
        return []
    alike = sorted(
        file
        for file in path.parent.iterdir()
        if (match := _SHARD.fullmatch(file.name)) and match.groups() == own.groups()
    )
    other = next((file for file in alike if file != path), None)
    return [] if other and set(_read_part(path)) & set(_read_part(other)) else alike


def _read_part(shard: Path) -> dict[str, Any]:
    part = _read_file(shard)
    if not isinstance(part, dict):
        raise BasinscopeError(f"The shard {shard} holds no named tensors.")
    return part


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except FileNotFoundError:
        raise BasinscopeError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise BasinscopeError(f"{path} cannot be read: {error.strerror}.") from error


def _is_safetensors(head: bytes) -> bool:
    """It starts with the length of a JSON header, in eight bytes."""
    return head[4:9] == b"\0\0\0\0{" and not head.startswith(archives.ZIP)


def begins_as_checkpoint(path: Path) -> bool:
    head = _head(path) if path.is_file() else b""
    return _is_safetensors(head) or head.startswith((archives.ZIP, pickle.PROTO))


def _read_file(path: Path) -> Any:
    head = _head(path)
    if head.startswith(b"version https://git-lfs"):
        raise BasinscopeError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    _require_memory(path, path)
    with _reporting_damage(path), path.open("rb") as file:
        if _is_safetensors(head):
            return load_safetensors(path)
        if head.startswith(archives.ZIP):
            if archives.is_torchscript(path):
                raise _torchscript_refusal(path)
            archives.verify_checksums(file, str(path))
        elif not head.startswith(pickle.PROTO):
            raise pickle.UnpicklingError("neither a zip nor a pickle")
        return load_saved(file)


def _require_memory(path: Path, *files: Path) -> None:
    size, room = sum(file.stat().st_size for file in files), psutil.virtual_memory().total
    if size > room:
        raise BasinscopeError(
            f"{path} has {size / 1e9:,.1f} GB, and the limit is this machine's memory, "
            f"{room / 1e9:,.1f} GB. Save the weights without the optimizer's state."
        )


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except BasinscopeError:
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        size = f"{path.stat().st_size:,} bytes" if path.is_file() else brief(error)
        raise BasinscopeError(
            f"{path} is truncated, damaged or not a checkpoint ({size}). Copy or save it again."
        ) from error


def _source_and_target(path: Path) -> tuple[str, str]:
    return repr(str(path)), repr(str(path.with_name(f"{path.stem}-weights.pt")))


def _torchscript_refusal(path: Path) -> BasinscopeError:
    source, target = _source_and_target(path)
    return BasinscopeError(
        f"{path} is a TorchScript program, which we do not run. If you trust it, convert it:\n"
        f'python -c "import torch; torch.save(torch.jit.load({source}).state_dict(), {target})"'
    )


def pickled_code_refusal(path: Path, needed: str) -> BasinscopeError:
    """For weights that are inside an object of the class `needed`."""
    source, target = _source_and_target(path)
    return BasinscopeError(
        f"{path} can only be opened by running pickled code ({needed}), which we never do. "
        "If you trust the file, convert it:\n"
        f"python -c \"import torch; c = torch.load({source}, 'cpu', weights_only=False); "
        "c = next((c[k] for k in ('state_dict', 'model_state_dict', 'model', 'net') "
        "if isinstance(c, dict) and k in c), c); "
        "c = c.state_dict() if hasattr(c, 'state_dict') else c; "
        f'torch.save({{k: v for k, v in c.items() if torch.is_tensor(v)}}, {target})"'
    )
