"""Long work that is stored as it finishes, so that the same call resumes it.

Beside the output lies the folder NAME.resume with a lock, a journal of points and choices, and
finished stages. The output itself is replaced whole now and then, so it can always be read.
Work is deterministic given the journal, so a resume simply runs again and finds its answers.
"""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

import xarray as xr
from filelock import FileLock, Timeout

from basinscope.core import checkpoint_files
from basinscope.core.fingerprints import fingerprint
from basinscope.core.objective import Objective
from basinscope.core.weights import Point
from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import PathLike
from basinscope.formats.checkpoints import save_weights
from basinscope.formats.journals import Journal
from basinscope.formats.results import Result, load, save
from basinscope.progress import say
from basinscope.slices.identities import identity_of, require_same, with_stored_batches

R = TypeVar("R", xr.Dataset, xr.DataTree)
T = TypeVar("T")

_PREVIEW_SECONDS = 5.0
_current: ContextVar["Job | None"] = ContextVar("job", default=None)


class RunOptions(TypedDict, total=False):
    """How a slice, `inspect` or `compare` runs. None of it changes a value."""

    out: PathLike | None
    overwrite: bool


class Job:
    """The stored side of one call. Without an output it stores nothing."""

    def __init__(self, out: Path | None = None, journal: Journal | None = None) -> None:
        self._out, self.journal = out, journal
        self.identity: Mapping[str, Any] = {}
        self._views: list[Callable[[Any], Any]] = []
        self._previewed = -_PREVIEW_SECONDS

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """A JSON value, computed once however often the job is resumed."""
        if self.journal is None:
            return compute()
        if key not in self.journal.entries:
            self.journal.put(key, compute())
        return self.journal.entries[key]  # type: ignore[no-any-return]

    def stage(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """A result, computed once however often the job is resumed."""
        return self._kept(f"{fingerprint([name])}.nc", compute, save, load)

    def tensors(self, name: str, compute: Callable[[], Point]) -> Point:
        """Named tensors, likewise. Those that were read back are on the CPU."""
        return self._kept(f"{fingerprint([name])}.pt", compute, save_weights, checkpoint_files.read)

    def _kept(
        self,
        name: str,
        compute: Callable[[], T],
        write: Callable[[T, Path], None],
        read: Callable[[Path], Any],
    ) -> T:
        if self.journal is None:
            return compute()
        file = self.journal.path.with_name(name)
        if file.exists():
            return read(file)  # type: ignore[no-any-return]
        write(value := compute(), file)
        return value

    @contextmanager
    def showing(self, view: Callable[[Any], Any]) -> Iterator[None]:
        """`view` makes a partial result out of the one from further in, or out of None."""
        self._views.append(view)
        try:
            yield
        except BaseException:
            with suppress(Exception):  # A full disk must not hide the first error.
                self.preview(now=True)
            self._views.clear()  # Those further out would only show less.
            raise
        self._views.pop()

    def preview(self, *, now: bool = False) -> None:
        """Replace the output by what is known so far, unless that was done a moment ago."""
        start = time.monotonic()
        if self._out is None or not self._views or (start < self._previewed and not now):
            return
        partial = None
        for view in reversed(self._views):
            partial = view(partial)
        if partial is not None:
            self.publish(partial, complete=False)
            self._previewed = start + max(_PREVIEW_SECONDS, 30 * (time.monotonic() - start))

    def publish(self, result: Result, *, complete: bool) -> None:
        if self._out is None or self.journal is None:
            return
        result.attrs.update(identity=json.dumps(self.identity), complete=int(complete))
        # Written inside the folder, so that a kill leaves nothing else lying about.
        draft = self.journal.path.with_name("next.nc")
        save(result, draft)
        draft.replace(self._out)


def current_job() -> Job:
    return _current.get() or Job()


def run_job(
    objective: Objective,
    kind: str,
    weights: Mapping[str, Point],
    options: Mapping[str, Any],
    work: Callable[[Objective], R],
    **run: Unpack[RunOptions],
) -> R:
    """`work(objective)`, stored in `out` if that is given. A job within one shares its journal."""
    if unknown := run.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"{kind}() got an unexpected keyword argument {unknown.pop()!r}")
    if (name := run.get("out")) is None:
        return work(objective)
    out = Path(name).expanduser().resolve()
    folder = out.with_name(f"{out.name}.resume")
    with _locked(out, folder), ExitStack() as stack:
        if run.get("overwrite"):
            _clear(folder)
        journal = Journal(folder / "journal")
        earlier = None if run.get("overwrite") else _earlier_result(out)
        known = journal.entries.get("identity") or _identity_in(earlier)
        objective = with_stored_batches(objective, folder / "batches.pt", is_new=not known)
        digests = {name: fingerprint(point.values()) for name, point in weights.items()}
        job = Job(out, journal)
        job.identity = identity_of(objective, kind, digests, next(iter(weights.values())), options)
        if known:
            require_same(known, job.identity, out)
        if earlier is not None and earlier.attrs["complete"] and _identity_in(earlier) == known:
            say(f"{out} is complete already.")
            result: Any = earlier
        else:
            if "identity" in journal.entries:
                say(f"Resuming {out}.")
            job.remember("identity", lambda: job.identity)
            choices = journal.under("choice ")
            stack.enter_context(
                objective.choices.stored(choices, lambda k, v: journal.put(f"choice {k}", v))
            )
            stack.callback(_current.reset, _current.set(job))
            result = work(objective)
            job.publish(result, complete=True)
        _clear(folder, keep="batches.pt")
    return result  # type: ignore[no-any-return]


def _identity_in(result: Result | None) -> Any:
    return None if result is None else json.loads(result.attrs["identity"])


def _earlier_result(out: Path) -> Result | None:
    if not out.exists() or out.stat().st_size == 0:
        return None
    advice = "Choose another output, or replace it with overwrite=True (--overwrite)."
    try:
        earlier = load(out)
    except BasinscopeError as error:
        raise BasinscopeError(f"{error}\n{advice}") from error
    if "identity" not in earlier.attrs:
        raise BasinscopeError(f"{out} exists, and is not the output of a resumable call. {advice}")
    return earlier


@contextmanager
def _locked(out: Path, folder: Path) -> Iterator[None]:
    if out.is_dir():
        raise BasinscopeError(f"Cannot write {out}: it is a folder. Give the name of a .nc file.")
    lock = FileLock(folder / "lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BasinscopeError(
            f"Another process is writing {out}. Wait for it, or choose another output."
        ) from None
    except OSError as error:
        raise BasinscopeError(f"Cannot write {out}: {error.strerror}.") from error
    try:
        yield
    finally:
        if not any(file.stat().st_size for file in folder.iterdir() if file.name != "lock"):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def _clear(folder: Path, keep: str = "") -> None:
    # The journal goes last: without it, stages left behind would pass for a later job's.
    for file in sorted(folder.iterdir(), key=lambda file: file.name == "journal"):
        if file.name not in ("lock", keep):
            file.unlink()
