"""Long work that is stored as it finishes, so that the same call resumes it.

Beside the output lies the folder NAME.resume with a lock, a journal of points and choices, and
finished stages. The output itself is replaced whole now and then, so it can always be read.
Work is deterministic given the journal, so a resume simply runs again and finds its answers.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

import xarray as xr
from torch import Tensor

from basinscope.batches.fingerprints import fingerprint
from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import CLOSE_READERS, DRAFT_PREFIX, PathLike, put_in_place, remove
from basinscope.formats.marks import result_attributes
from basinscope.formats.ownership import OTHER_OUTPUT, OtherWorkError, is_vacant
from basinscope.formats.results import Result, load
from basinscope.jobs.identities import identity_of, require_same
from basinscope.jobs.product_cache import StoredProducts
from basinscope.jobs.ranks import alone
from basinscope.jobs.ray_pools import Pool
from basinscope.jobs.store import Journal, SavePacer, locked, recall, write
from basinscope.jobs.stored_batches import store_batches, with_stored_batches, with_stored_head
from basinscope.objective.base_job import Job
from basinscope.objective.landscape import Landscape
from basinscope.runtime.launches import launched_rank
from basinscope.runtime.logs import attempt
from basinscope.runtime.progress import say
from basinscope.weights.files import begins_as_checkpoint
from basinscope.weights.points import Point

R = TypeVar("R", xr.Dataset, xr.DataTree)
T = TypeVar("T")

_PREVIEW_SECONDS = 5.0
_STAGES_MARK, _STAGE_FILES = "stages of version 2", re.compile(r"[0-9a-f]{16}\.(nc|pt)")
_JOURNAL, _BATCHES, _LOCK = "journal", "batches", "lock"
# All that a job writes in its folder. Whatever else lies there is someone else's.
_OWN_FILES = re.compile(
    rf"{_JOURNAL}|{_BATCHES}(-\d+)?\.pt|next\.nc|[0-9a-f]{{16}}(-\d+)?\.(nc|pt)|{re.escape(DRAFT_PREFIX)}.*"
)


class RunOptions(TypedDict, total=False):
    """How a slice, `inspect` or `compare` runs. None of it changes a value."""

    out: PathLike | None
    overwrite: bool
    ray: str | None


@dataclass(frozen=True)
class Output(os.PathLike[str]):
    """An `out`, and the files that were made from its earlier result, which go before it does."""

    path: Path
    derived: Sequence[Path]

    def __fspath__(self) -> str:
        return str(self.path)


class StoredJob(Job):
    stores = True

    def __init__(self, out: Output, journal: Journal, pool: Pool | None) -> None:
        super().__init__(pool)
        self._products: StoredProducts | None = None
        self._out, self._derived, self._journal = out.path, out.derived, journal
        self._views: list[Callable[[Any], Any]] = []
        self._previews = SavePacer(_PREVIEW_SECONDS, at_once=True)
        self._shown_for: BaseException | None = None
        self._failure: BasinscopeError | None = None

    def recall(self, key: str) -> Any:
        return self._journal.get(key)

    def record(self, key: str, value: Any) -> None:
        with self._writing():
            self._journal.put(key, value)

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        if key not in self._journal:
            self.record(key, compute())
        return self._journal[key]

    def stage(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        return self._once(name, ".nc", compute)

    def tensors(self, name: str, compute: Callable[[], Point]) -> Point:
        return self._once(name, ".pt", compute)

    def products(self, identity: list[object], multiply: Callable[[], Tensor]) -> Tensor:
        return self._products(identity, multiply) if self._products else multiply()

    def recall_tensors(self, name: str) -> Point | None:
        return recall(self._file(name, ".pt"))

    def record_tensors(self, name: str, tensors: Point) -> None:
        self._write(tensors, self._file(name, ".pt"))

    def withdraw_overwritten(self) -> None:
        if self.recall("overwrites"):
            with self._writing():
                remove([self._out, *self._derived])

    @contextmanager
    def showing(self, view: Callable[[Any], Any]) -> Iterator[None]:
        self._views.append(view)
        try:
            yield
        except BaseException as error:
            if error is not self._shown_for:  # Views further out would only show less.
                self._shown_for = error
                with suppress(Exception):  # A full disk must not hide the first error.
                    self.preview(now=True)
            raise
        finally:
            self._views.pop()

    def preview(self, *, now: bool = False) -> None:
        if not (self._previews.due() or now):
            return
        shown = None
        for view in reversed(self._views):
            shown = view(shown)
        if shown is not None:
            self.publish(shown, complete=False)
            self._previews.saved()

    def publish(self, result: Result, *, complete: bool) -> None:
        result.attrs.update(identity=json.dumps(self.recall("identity")), complete=int(complete))
        # Written inside the folder, so that a kill leaves nothing else lying about.
        draft = self._journal.path.with_name("next.nc")
        with self._writing():
            self._journal.sync()
            write(result, draft)
            remove(self._derived)
            if complete:
                put_in_place(draft, self._out)
            else:  # On Windows a reader blocks this, and the next preview will do.
                with attempt(f"a preview in {self._out}", PermissionError):
                    draft.replace(self._out)

    def run(self, tasks: list[Landscape], work: Callable[[list[Landscape]], R]) -> R:
        try:
            with ExitStack() as stack:
                for number, task in enumerate(tasks):
                    prefix = f"task {number} choice " if number else "choice "
                    record = partial(self._record_under, prefix)
                    stack.enter_context(task.choices.stored(self._journal.under(prefix), record))
                result = work([task.within(self) for task in tasks])
            self.publish(result, complete=True)
            return result
        except KeyboardInterrupt as interrupt:
            shown = f", and {self._out} shows it" if self._out.exists() else ""
            interrupt.add_note(f"The work so far is kept{shown}. Run the same again to resume.")
            raise

    def _record_under(self, prefix: str, key: str, value: Any) -> None:
        self.record(prefix + key, value)

    def _file(self, name: str, suffix: str) -> Path:
        return self._journal.path.with_name(fingerprint([name]) + suffix)

    def _write(self, value: Any, file: Path) -> None:
        with self._writing():
            write(value, file)

    def _once(self, name: str, suffix: str, compute: Callable[[], T]) -> T:
        """The value in the file, or else a new one, whose products are kept until it is stored."""
        file, outer = self._file(name, suffix), self._products
        self._products = StoredProducts(file.with_suffix(""), self._write)
        try:
            if (value := recall(file)) is None:
                self._write(value := compute(), file)
            self._products.discard()
            return value
        finally:
            self._products = outer

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write ends the job, even if a caller takes it for a failed measurement."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except (OSError, BasinscopeError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if not isinstance(cause, OSError):
                raise
            fix = CLOSE_READERS.lower() if isinstance(cause, PermissionError) else "make room"
            self._failure = BasinscopeError(
                f"Cannot write {self._out}: {cause.strerror or cause}. The work so far is kept; "
                f"{fix}, and run the same again to resume."
            )
            raise self._failure from error


def run_job(
    landscape: Landscape,
    kind: str,
    weights: Mapping[str, Point],
    options: Mapping[str, Any],
    work: Callable[[Landscape], R],
    **run: Unpack[RunOptions],
) -> R:
    """`work(objective)`, stored in `out` if that is given. A job within one shares its journal."""
    return run_tasks([landscape], kind, weights, options, lambda tasks: work(tasks[0]), **run)


def run_tasks(
    tasks: list[Landscape],
    kind: str,
    weights: Mapping[str, Point],
    options: Mapping[str, Any],
    work: Callable[[list[Landscape]], R],
    **run: Unpack[RunOptions],
) -> R:
    """As `run_job`, for several objectives of the same weights."""
    if unknown := run.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"{kind}() got an unexpected keyword argument {unknown.pop()!r}")
    address, outer = run.get("ray"), tasks[0].job
    # Ranks would plan by their own clocks, so they cannot share the products of a job.
    with alone(), nullcontext(outer.pool) if address is None else Pool.at(address) as pool:
        if not outer.stores:
            tasks = [task.within(Job(pool)) for task in tasks]
        if (name := run.get("out")) is None:
            return work(tasks)
        out = Path(name).expanduser().resolve()
        if out.exists() and not out.is_file():
            what = "a folder" if out.is_dir() else "not a regular file"
            raise BasinscopeError(f"Cannot write {out}: it is {what}. Give the name of a .nc file.")
        if overwrite := bool(run.get("overwrite")):
            _require_no_input(out)
        output = Output(out, name.derived if isinstance(name, Output) else ())
        folder = out.with_name(f"{out.name}.resume")
        identify = partial(identity_of, kind=kind, weights=weights, options=options)
        # The ranks of one launch run the same script, so they wait and find the work done.
        with locked(folder / _LOCK, out, wait=launched_rank() is not None):
            result = _stored(tasks, weights, identify, work, output, folder, overwrite)
            _clear(folder, keep_batches=True)
            return result


def _require_no_input(out: Path) -> None:
    """A job is given tensors and batches, and cannot tell from which files they were read."""
    if is_vacant(out) or result_attributes(out):
        return
    if out.suffix.lower() not in (".nc", ".nc4") or begins_as_checkpoint(out):
        raise BasinscopeError(
            f"{out} is no result, and may be an input, so even overwrite does not replace it. "
            "Give the name of a .nc file."
        )


def _clear(folder: Path, *, keep_batches: bool) -> None:
    # The journal goes first: whatever lies there without one is cleared by the next job.
    for file in sorted(folder.iterdir(), key=lambda file: file.name != _JOURNAL):
        is_kept = keep_batches and file.name.startswith(_BATCHES)
        if not is_kept and _OWN_FILES.fullmatch(file.name):
            file.unlink()


def _stored(
    tasks: list[Landscape],
    weights: Mapping[str, Point],
    identify: Callable[[list[Landscape]], dict[str, Any]],
    work: Callable[[list[Landscape]], R],
    output: Output,
    folder: Path,
    overwrite: bool,
) -> R:
    out, journal = output.path, Journal(folder / _JOURNAL)
    begun = None if overwrite else journal.get("identity")
    earlier = None if overwrite or (begun and journal.get("overwrites")) else _earlier_result(out)
    known = ([begun] if begun else []) + ([] if earlier is None else [_identity_in(earlier, out)])
    files = [folder / (f"{_BATCHES}-{n}.pt" if n else f"{_BATCHES}.pt") for n in range(len(tasks))]
    if known:
        tasks = list(map(with_stored_batches, tasks, files))
        tasks[0] = with_stored_head(tasks[0], known[0])
    identity = identify(tasks)
    for each in known:
        require_same(each, identity, out, tasks, weights)
    if earlier is not None and earlier.attrs.get("complete") == 1:
        say(f"{out} is complete already.")
        return earlier  # type: ignore[return-value]
    if begun:
        say(f"Resuming {out}.")
        _discard_older_stages(journal)
        return StoredJob(output, journal, tasks[0].job.pool).run(tasks, work)
    if known:
        say(f"{folder} has lost its journal, so {out} is computed from the start.")
    _clear(folder, keep_batches=bool(known))
    if not known:
        for task, file in zip(tasks, files, strict=True):
            store_batches(task, file)
    job = StoredJob(output, Journal(folder / _JOURNAL), tasks[0].job.pool)
    job.record("overwrites", overwrite)
    job.record(_STAGES_MARK, True)
    job.record("identity", identity)  # From here on there is a job to resume.
    return job.run(tasks, work)


def _discard_older_stages(journal: Journal) -> None:
    """Those of another version are measured again, from the points and products that are kept."""
    if journal["identity"]["kind"] in ("inspect", "compare") and _STAGES_MARK not in journal:
        for file in journal.path.parent.iterdir():
            if _STAGE_FILES.fullmatch(file.name):
                file.unlink()
        journal.put(_STAGES_MARK, True)


def _identity_in(result: Result, out: Path) -> Any:
    with suppress(KeyError, TypeError, ValueError):
        identity = json.loads(result.attrs["identity"])
        if {"kind", "weights", "data", "held-out data", "settings", "probe"} <= set(identity):
            return identity
    raise OtherWorkError(f"{out} exists, and no resumable call wrote it. {OTHER_OUTPUT}")


def _earlier_result(out: Path) -> Result | None:
    if is_vacant(out):
        return None
    try:
        return load(out)
    except BasinscopeError as error:
        raise OtherWorkError(f"{error}\n{OTHER_OUTPUT}") from error
