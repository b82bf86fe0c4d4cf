"""The one rule for outputs: no input is ever replaced, and another's file only on request."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import DRAFT_PREFIX, PathLike, real_path
from basinscope.formats.marks import json_object, maker_of

OTHER_OUTPUT = "Choose another output, or replace it with overwrite=True (--overwrite)."
_NEVER = "Nothing is written onto itself, even with overwrite. Choose another output."


class OtherWorkError(BasinscopeError):
    """The output of a job holds something that the job cannot resume."""


def require_replaceable(
    path: PathLike,
    own: str | Callable[[Path], bool],
    *,
    overwrite: bool,
    inputs: Iterable[PathLike] = (),
) -> None:
    """Refuse to write the file `path` if that would lose something.

    `own` is the mark of a file that this job wrote earlier, or a test for such a file.
    """
    require_no_input(path, inputs)
    target = real_path(path)
    if overwrite or not target.is_file() or is_vacant(target):
        return
    if not (maker_of(target) == own if isinstance(own, str) else own(target)):
        raise BasinscopeError(f"Cannot write {path}: it holds other work. {OTHER_OUTPUT}")


def is_vacant(path: Path) -> bool:
    """Whether nothing is there to lose. The drafts that a kill leaves do not count."""
    if path.is_dir():
        return all(entry.name.startswith(DRAFT_PREFIX) for entry in path.iterdir())
    return not path.exists() or path.stat().st_size == 0


def require_no_input(path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Refuse an output that is an input, lies in one, or holds one, however either is spelled.

    In a folder that is an input, every file counts but those that basinscope wrote.
    """
    target = real_path(path)
    if not target.exists():
        return
    for given in inputs:
        source = real_path(given)
        if not source.exists():
            continue
        if target.samefile(source):
            raise BasinscopeError(f"The output is {path}, which is an input. {_NEVER}")
        parts = [source, *_linked_from(source)]
        if any(_lies_in(part, target) for part in parts):
            raise BasinscopeError(
                f"The output is {path}, a folder that is not empty: it holds the input {given}. "
                "Name a new one."
            )
        is_part = _lies_in(target, source) or any(map(target.samefile, parts))
        if is_part and not (is_vacant(target) or _is_ours(target)):
            raise BasinscopeError(
                f"The output is {path}, which is an input, as a part of {given}. {_NEVER}"
            )


def _is_ours(path: Path) -> bool:
    return bool(maker_of(path)) or (path.name == "summary.json" and "findings" in json_object(path))


def _linked_from(folder: Path) -> Iterator[Path]:
    """Its files, which may be links to elsewhere, as those of the hub's cache are."""
    if folder.is_dir():
        yield from (real_path(entry) for entry in folder.iterdir() if entry.is_file())


def _lies_in(path: Path, folder: Path) -> bool:
    # By identity, since a file system may ignore case or mount one folder twice.
    return folder.is_dir() and any(map(folder.samefile, path.parents))
