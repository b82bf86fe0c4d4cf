"""Long work that is stored as it finishes, so that the same call resumes it.

Beside the output lies the folder NAME.resume with a lock, a journal of points and choices, and
finished stages. The output itself is replaced whole now and then, so it can always be read.
Work is deterministic given the journal, so a resume simply runs again and finds its answers.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack

import xarray as xr

from basinscope.core import checkpoint_files
from basinscope.core.fingerprints import fingerprint
from basinscope.core.objective import Objective
from basinscope.core.weights import Point
from basinscope.curvature.keeping import products_kept_by
from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import PathLike
from basinscope.formats.checkpoints import save_weights
from basinscope.formats.journals import Journal
from basinscope.formats.results import Result, load, save
from basinscope.parallel.ranks import alone
from basinscope.progress import say
from basinscope.slices.dispatching import on_workers
from basinscope.slices.identities import OTHER_OUTPUT, identity_of, require_same
from basinscope.slices.job_folders import BATCHES, JOURNAL, clear, locked_folder
from basinscope.slices.stored_batches import store_batches, with_stored_batches
from basinscope.slices.stored_products import StoredProducts

R = TypeVar("R", xr.Dataset, xr.DataTree)
T = TypeVar("T")

_PREVIEW_SECONDS = 5.0
_current: ContextVar["Job | None"] = ContextVar("job", default=None)


class RunOptions(TypedDict, total=False):
    """How a slice, `inspect` or `compare` runs. None of it changes a value."""

    out: PathLike | None
    overwrite: bool
    ray: str | None


class Job:
    """The stored side of one call. This one has no output, so it stores nothing."""

    stores = False

    def recall(self, key: str) -> Any:
        """The JSON value that was recorded under `key`, or None."""

    def record(self, key: str, value: Any) -> None:
        """Keep a JSON value for a resume."""

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        """A JSON value, computed once however often the job is resumed."""
        return compute()

    def stage(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """A result, likewise."""
        return compute()

    def recall_tensors(self, name: str) -> Point | None:
        """The tensors last recorded under `name`, on the CPU."""

    def record_tensors(self, name: str, tensors: Point) -> None:
        """Keep named tensors for a resume, in place of earlier ones."""

    def tensors(self, name: str, compute: Callable[[], Point]) -> Point:
        """Named tensors, computed once. Those that were read back are on the CPU."""
        if (found := self.recall_tensors(name)) is None:
            self.record_tensors(name, found := compute())
        return found

    @contextmanager
    def showing(self, view: Callable[[Any], Any]) -> Iterator[None]:
        """`view` makes a partial result out of the one from further in, or out of None."""
        yield

    def preview(self, *, now: bool = False) -> None:
        """Replace the output by what is known so far, unless that was done a moment ago."""


class StoredJob(Job):
    stores = True

    def __init__(self, out: Path, journal: Journal) -> None:
        self._out, self._journal = out, journal
        self._views: list[Callable[[Any], Any]] = []
        self._next_preview = 0.0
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
        file = self._file(name, ".nc")
        with suppress(BasinscopeError):  # One that is missing or damaged is computed again.
            return load(file)  # type: ignore[return-value]
        with self._keeping_products(name):
            result = compute()
            with self._writing():
                save(result, file)
        return result

    def tensors(self, name: str, compute: Callable[[], Point]) -> Point:
        with self._keeping_products(name):
            return super().tensors(name, compute)

    def recall_tensors(self, name: str) -> Point | None:
        with suppress(BasinscopeError):
            return checkpoint_files.read(self._file(name, ".pt"))
        return None

    def record_tensors(self, name: str, tensors: Point) -> None:
        self._save_tensors(tensors, self._file(name, ".pt"))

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
        start = time.monotonic()
        if start < self._next_preview and not now:
            return
        partial = None
        for view in reversed(self._views):
            partial = view(partial)
        if partial is not None:
            self.publish(partial, complete=False)
            self._next_preview = start + max(_PREVIEW_SECONDS, 30 * (time.monotonic() - start))

    def publish(self, result: Result, *, complete: bool) -> None:
        result.attrs.update(identity=json.dumps(self.recall("identity")), complete=int(complete))
        # Written inside the folder, so that a kill leaves nothing else lying about.
        draft = self._journal.path.with_name("next.nc")
        with self._writing():
            self._journal.sync()
            save(result, draft)
            draft.replace(self._out)

    def run(self, objective: Objective, work: Callable[[Objective], R]) -> R:
        choices = self._journal.under("choice ")
        token = _current.set(self)
        try:
            with objective.choices.stored(choices, lambda k, v: self.record(f"choice {k}", v)):
                result = work(objective)
            self.publish(result, complete=True)
            return result
        except KeyboardInterrupt as interrupt:
            shown = f", and {self._out} shows it" if self._out.exists() else ""
            interrupt.add_note(f"The work so far is kept{shown}. Run the same again to resume.")
            raise
        finally:
            _current.reset(token)

    def _file(self, name: str, suffix: str) -> Path:
        return self._journal.path.with_name(fingerprint([name]) + suffix)

    def _save_tensors(self, tensors: Point, file: Path) -> None:
        with self._writing():
            save_weights(tensors, file)

    @contextmanager
    def _keeping_products(self, name: str) -> Iterator[None]:
        """They are needed only until the block has stored its result."""
        products = StoredProducts(self._file(name, ""), self._save_tensors)
        with products_kept_by(products):
            yield
        products.discard()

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
            self._failure = BasinscopeError(
                f"Cannot write {self._out}: {cause.strerror or cause}. The work so far is kept; "
                "make room, and run the same again to resume."
            )
            raise self._failure from error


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
    # Ranks would plan by their own clocks, so they cannot share the products of a job.
    with alone(), on_workers(run.get("ray")):
        if (name := run.get("out")) is None:
            return work(objective)
        out = Path(name).expanduser().resolve()

        def identify(objective: Objective) -> dict[str, Any]:
            return identity_of(objective, kind, weights, options)

        with locked_folder(out) as folder:
            result = _stored(objective, identify, work, out, folder, bool(run.get("overwrite")))
            clear(folder, keep=BATCHES)
            return result


def _stored(
    objective: Objective,
    identify: Callable[[Objective], dict[str, Any]],
    work: Callable[[Objective], R],
    out: Path,
    folder: Path,
    overwrite: bool,
) -> R:
    journal = Journal(folder / JOURNAL)
    begun = None if overwrite else journal.get("identity")
    earlier = None if overwrite or (begun and journal.get("overwrites")) else _earlier_result(out)
    known = ([begun] if begun else []) + ([] if earlier is None else [_identity_in(earlier, out)])
    if known:
        objective = with_stored_batches(objective, folder / BATCHES)
    identity = identify(objective)
    for each in known:
        require_same(each, identity, out)
    if earlier is not None and earlier.attrs.get("complete") == 1:
        say(f"{out} is complete already.")
        return earlier  # type: ignore[return-value]
    if begun:
        say(f"Resuming {out}.")
        return StoredJob(out, journal).run(objective, work)
    if known:
        say(f"{folder} has lost its journal, so {out} is computed from the start.")
    clear(folder, keep=BATCHES if known else "")
    if not known:
        store_batches(objective, folder / BATCHES)
    job = StoredJob(out, Journal(folder / JOURNAL))
    job.record("overwrites", overwrite)
    job.record("identity", identity)  # From here on there is a job to resume.
    return job.run(objective, work)


def _identity_in(result: Result, out: Path) -> Any:
    with suppress(KeyError, TypeError, ValueError):
        identity = json.loads(result.attrs["identity"])
        if {"kind", "weights", "data", "held-out data", "settings", "probe"} <= set(identity):
            return identity
    raise BasinscopeError(f"{out} exists, and no resumable call wrote it. {OTHER_OUTPUT}")


def _earlier_result(out: Path) -> Result | None:
    if not out.exists() or out.stat().st_size == 0:
        return None
    try:
        return load(out)
    except BasinscopeError as error:
        raise BasinscopeError(f"{error}\n{OTHER_OUTPUT}") from error
