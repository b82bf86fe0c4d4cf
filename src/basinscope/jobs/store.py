"""The store of all resumable work: a job's, a study's runs and a monitor's.

A file appears whole or not at all, so its presence marks a piece of work as done. Values too
small for a file each go into a journal. A lock keeps a folder to one process.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import replacing
from basinscope.formats.checkpoints import save_weights
from basinscope.formats.results import load, save
from basinscope.weights import files

WAIT_OVER_COST = 30


def write(value: Any, file: Path) -> None:
    """Store a result or tensors, whole or not at all, in the format that the suffix names."""
    if file.suffix == ".nc":
        save(value, file, overwrite=True)
    elif file.suffix == ".safetensors":
        save_weights(value, file)
    else:
        save_tensors(value, file)


def recall(file: Path) -> Any:
    """What `write` stored, or None if it is missing or damaged, and so has to be computed."""
    with suppress(BasinscopeError):
        return load(file) if file.suffix == ".nc" else files.read(file)
    return None


def save_tensors(tensors: Any, path: Path) -> None:
    """Write a checkpoint, whole or not at all.

    Parameters
    ----------
    tensors
        Tensors in plain containers, such as the state dict of a model or an optimizer.
    path
        The file, in the format of `torch.save`. Missing folders are made.

    Examples
    --------
    >>> from basinscope.studies.runs import load_tensors, save_tensors
    >>> save_tensors({"model": model.state_dict(), "epoch": 3}, "progress.pt")
    >>> load_tensors("progress.pt")["epoch"]
    3
    """
    with replacing(path) as temporary:
        torch.save(tensors, temporary)


def load_tensors(path: Path) -> dict[str, Any]:
    """Read a checkpoint that `save_tensors` wrote, running no code from the file.

    Parameters
    ----------
    path
        The file. One that holds other objects than tensors and plain values is refused.

    Returns
    -------
    dict
        What was saved, with its tensors on the CPU.

    Examples
    --------
    >>> from basinscope.studies.runs import load_tensors, save_tensors
    >>> save_tensors(second, "final.pt")
    >>> model.load_state_dict(load_tensors("final.pt"))
    <All keys matched successfully>
    """
    return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def locked(file: Path, out: Path, *, wait: bool) -> Iterator[None]:
    """Keep other processes out of the folder of `file`, which holds the work on `out`.

    The folder is removed afterwards if it holds nothing. A killed process leaves no lock.
    """
    lock = FileLock(file, blocking=wait)
    try:
        while not _acquire(lock, file):
            lock.release()
    except Timeout:
        raise BasinscopeError(
            f"Another process is writing {out}. Wait for it, or choose another output."
        ) from None
    except OSError as error:
        raise BasinscopeError(f"Cannot write {out}: {error.strerror}.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        lock.release()
        with suppress(OSError):
            file.parent.rmdir()


def _acquire(lock: FileLock, file: Path) -> bool:
    """False if its last holder removed the file: a lock on a removed file keeps nobody out."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError), file.open("ab") as before:
        lock.acquire()
        return os.path.samestat(os.fstat(before.fileno()), file.stat())
    return False


class SavePacer:
    """Spaces saves by `least` seconds, or by 30 times what the last one took if that is more."""

    def __init__(self, least: float, *, at_once: bool = False) -> None:
        self._least, self._asked = least, time.monotonic()
        self._next = self._asked + (0 if at_once else least)

    def due(self) -> bool:
        """Whether to save now. The save is timed from this call to `saved`."""
        self._asked = time.monotonic()
        return self._asked >= self._next

    def saved(self) -> None:
        cost = time.monotonic() - self._asked
        self._next = self._asked + max(self._least, WAIT_OVER_COST * cost)


class Journal(Mapping[str, Any]):
    """Lines of a checksum and a JSON pair of key and value. The last value of a key counts.

    Values stay on disk. A line that is torn or damaged is passed over, and costs only itself.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[str, int] = {}
        if not path.exists():
            return
        with path.open("rb") as file:
            offset = 0
            for line in file:
                checksum, _, text = line.strip().partition(b" ")
                if text and checksum == _checksum(text):
                    self._offsets[json.loads(text)[0]] = offset
                offset += len(line)

    def __getitem__(self, key: str) -> Any:
        offset = self._offsets[key]
        with self.path.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline().partition(b" ")[2])[1]

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def put(self, key: str, value: Any) -> None:
        text = json.dumps([key, value]).encode()
        with self.path.open("ab") as file:
            offset = file.tell() + 1
            # The newline comes first, so that it also ends a line that was left torn.
            file.write(b"\n" + _checksum(text) + b" " + text)
        self._offsets[key] = offset

    def sync(self) -> None:
        """Make what was put survive the machine too, and not only the process."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def under(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): self[key] for key in self if key.startswith(prefix)}


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
