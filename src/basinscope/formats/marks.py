"""Telling the files that basinscope wrote from all others.

A file says what made it in a place that its readers pass over, such as a comment or its metadata.
A program that later saves something else under the same name leaves no such mark.
"""

import json
import mmap
import os
import re
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from basinscope.errors import BasinscopeError, BasinscopeWarning
from basinscope.formats.hdf5 import reading
from basinscope.objective.provenance import KIND

RESULT, REPORT, EXPORT, DIRECTIONS, MERGE = "result", "report", "export", "directions", "merge"
# The mark of results, which also tells a tree without children from a dataset.
CONTAINER = "basinscope_container"
# The mark of a folder, which lists the files that it vouches for.
MANIFEST = ".basinscope.json"

_MARK = re.compile(rb"Made by basinscope: ([a-z0-9 ]+)\.")
_REPORT_HEADER = b'<p class="brand">basinscope</p>'
_END_BYTES = 2**18
_SEAL, _DIGITS = b"Checksum by basinscope: ", 8
# Room for `seal`, in a file whose mark an editor may carry over to other contents.
BLANK_SEAL = _SEAL.decode() + "0" * _DIGITS


def mark(maker: str) -> str:
    """The text to put near either end of a file, for `maker_of` to find."""
    return f"Made by basinscope: {maker}."


def maker_of(path: Path) -> str | None:
    """What made this file or folder, or None if it is absent or someone else's."""
    if path.is_dir():
        return _maker_of_folder(path)
    if not path.is_file():
        return None
    if result_attributes(path):
        return RESULT
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_END_BYTES)
        if _REPORT_HEADER in head:
            return REPORT
        file.seek(max(len(head), path.stat().st_size - _END_BYTES))
        ends = head + file.read()
        if (found := _MARK.search(ends)) and (_SEAL not in ends or _is_intact(path)):
            return found[1].decode()
    return None


def seal(path: Path) -> None:
    """Fill in the `BLANK_SEAL` of a finished file. After any change, it is someone else's."""
    with path.open("rb+") as file, mmap.mmap(file.fileno(), 0) as content:
        place, checksum = _checksum(content)
        content[place] = checksum


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        place, checksum = _checksum(content)
        return content[place] == checksum


def _checksum(content: mmap.mmap) -> tuple[slice, bytes]:
    """The place of the seal's digits, and the checksum of all else."""
    start = content.find(_SEAL) + len(_SEAL)
    with memoryview(content) as view:
        checksum = zlib.crc32(view[start + _DIGITS :], zlib.crc32(view[:start]))
    return slice(start, start + _DIGITS), b"%08x" % checksum


def seal_by_time(path: Path) -> None:
    """For a file with no room for a mark: its checksum becomes the microseconds of its time."""
    time = int(path.stat().st_mtime) * 10**9 + _microseconds(path) * 1000
    os.utime(path, ns=(time, time))


def is_sealed_by_time(path: Path) -> bool:
    return path.stat().st_mtime_ns // 1000 % 10**6 == _microseconds(path)


def _microseconds(path: Path) -> int:
    return zlib.crc32(path.read_bytes()) % 10**6


def is_merge(path: Path) -> bool:
    return (maker_of(path) or "").startswith(MERGE)


def without_merges(listing: list[Any]) -> list[Any]:
    """The paths found in a folder, less the merges that were written among its checkpoints."""
    merges = [path for path in listing if is_merge(path)]
    if len(merges) in (0, len(listing)):
        return listing
    warnings.warn(
        f"Left out {', '.join(map(str, merges))}, which `basinscope merge` wrote. To include a "
        "merge, name the checkpoints one by one.",
        BasinscopeWarning,
        stacklevel=3,
    )
    return [path for path in listing if path not in merges]


def marks_a_result(attributes: Any) -> bool:
    """Also after xarray has saved it again."""
    return CONTAINER in attributes or (KIND in attributes and "format_version" in attributes)


def result_attributes(path: Path) -> dict[str, Any]:
    """Those of the result in this file; none if it holds no result."""
    with suppress(BasinscopeError), reading(path) as file:
        if marks_a_result(file.attrs):
            return dict(file.attrs)
    return {}


def holds_directions(path: Path) -> bool:
    """Ours, or those of tomgoldstein/loss-landscape."""
    with suppress(BasinscopeError), reading(path) as file:
        return "xdirection" in file
    return False


def json_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if it holds none."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def mark_folder(folder: Path, maker: str) -> None:
    files = (file for file in folder.rglob("*") if file.is_file())
    stamps = {file.relative_to(folder).as_posix(): _stamp(file) for file in files}
    (folder / MANIFEST).write_text(json.dumps({"maker": maker, "files": stamps}), encoding="utf-8")


def marked_files(folder: Path) -> Iterable[Path]:
    """Those that its mark lists, as far as they are still there."""
    listed = json_object(folder / MANIFEST).get("files", {})
    if not listed:
        return []
    return [file for file in folder.rglob("*") if file.relative_to(folder).as_posix() in listed]


def _maker_of_folder(folder: Path) -> str | None:
    """It is no longer ours once something has saved over one of its files."""
    manifest = json_object(folder / MANIFEST)
    for file in marked_files(folder):
        if _stamp(file) != manifest["files"][file.relative_to(folder).as_posix()]:
            return None
    return manifest.get("maker")


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]
