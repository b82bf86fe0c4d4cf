"""Write files so that each appears whole or not at all, and never beside those of other work."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from basinscope.errors import BasinscopeError

PathLike = str | os.PathLike[str]

DRAFT_PREFIX = ".partial-"
_WAITS = (0.01, 0.03, 0.1, 0.3, 1, 2)  # Seconds, for a reader or a virus scanner to let go.
CLOSE_READERS = "If another program has it open, close it there"


def real_path(path: PathLike) -> Path:
    """Where a write to `path` lands: through a link, not over it."""
    return Path(os.path.realpath(Path(path).expanduser()))


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place if the block ends well.

    Missing folders are made. After any failure, an earlier file at `path` is as it was.
    """
    with replacing_together([path]) as (draft,):
        yield draft


@contextmanager
def replacing_together(
    paths: Sequence[PathLike], stale: Iterable[Path] = ()
) -> Iterator[list[Path]]:
    """`replacing` for files that belong together. See `put_together` for their order."""
    targets = [real_path(path) for path in paths]
    # The suffix stays, since writers choose their format by it.
    drafts = [
        target.parent / f"{DRAFT_PREFIX}{secrets.token_hex(8)}{Path(path).suffix}"
        for path, target in zip(paths, targets, strict=True)
    ]
    try:
        with reporting_failure(paths[0]):
            for path, target, draft in zip(paths, targets, drafts, strict=True):
                _require_regular(path, target)
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.touch(exist_ok=False)
            try:
                yield drafts
            except Exception:
                # Writers such as torch.save hide a full disk behind errors of their own.
                with drafts[0].open("ab") as file:
                    file.write(bytes(2**16))
                raise
            put_together(dict(zip(targets, drafts, strict=True)), stale)
    except BasinscopeError as error:
        for path, draft in zip(paths, drafts, strict=True):  # A writer knows only its draft.
            error.args = (str(error).replace(str(draft), str(path)),)
        raise
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def put_together(drafts: Mapping[Path, Path], stale: Iterable[Path] = ()) -> None:
    """Rename each finished draft to its key, and remove the `stale` files of the earlier set.

    The earlier files go from the last to the second, the first is replaced in one step, and the
    others follow it. So a kill leaves the beginning of one set, and never parts of two.
    """
    for draft in drafts.values():
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
    first, *others = drafts
    remove(path for path in [*others, *stale] if path != first)
    for target, draft in drafts.items():
        put_in_place(draft, target)


def remove(paths: Iterable[Path]) -> None:
    """Delete those that exist, the last one first."""
    for path in reversed(list(paths)):
        path.unlink(missing_ok=True)


@contextmanager
def reporting_failure(path: PathLike) -> Iterator[None]:
    """Turn the system's refusal to write into an error that names `path`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        hint = f" {CLOSE_READERS}." if isinstance(error, PermissionError) else ""
        raise BasinscopeError(
            f"Cannot write {path}: {reason}. Check the folder, its permissions and its free space."
            + hint
        ) from error


def _require_regular(path: PathLike, target: Path) -> None:
    if target.exists() and not target.is_file():
        what = "a folder" if target.is_dir() else "not a regular file"
        raise BasinscopeError(f"Cannot write {path}: it is {what}. Give the name of a file.")


def put_in_place(draft: Path, target: Path) -> None:
    """Rename `draft` to `target`. Windows refuses that while `target` is open, so wait a little."""
    for seconds in _WAITS:
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(seconds)
    draft.replace(target)


def write_text(text: str, path: PathLike) -> None:
    """Replace `path` by this text, in UTF-8."""
    with replacing(path) as temporary:
        # File names that are not valid Unicode reach us as lone surrogates.
        temporary.write_bytes(text.encode("utf-8", errors="replace"))
