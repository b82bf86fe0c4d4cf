"""Ray workers that take tasks as they become free, and are replaced when they die."""

import os
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from basinscope.errors import BasinscopeError, brief
from basinscope.jobs.ray_clusters import LOCAL, check_address, connected
from basinscope.jobs.ray_parcels import packed
from basinscope.jobs.ray_workers import Failure, Task, Worker
from basinscope.runtime.progress import say

T = TypeVar("T")

_INTERPRETER_BYTES = 2**29
_DEATHS_PER_WORKER = 3
_POLL_SECONDS = 5
_QUIET_POLLS = 6


class Queue(Protocol[T]):
    """Items of work. `take` gives None while none is ready."""

    def take(self) -> T | None: ...

    def put_back(self, item: T) -> None: ...

    def __len__(self) -> int: ...


class Waiting(deque[T]):
    """A queue whose items are all ready."""

    def take(self) -> T | None:
        return self.popleft() if self else None

    def put_back(self, item: T) -> None:
        self.appendleft(item)


@dataclass
class _WorkerHandle(Generic[T]):
    actor: Any
    waiting_for: Any  # The reference of its start or its task; None while it is free.
    item: T | None = None
    has: dict[str, Hashable] = field(default_factory=dict)


class Pool:
    """One worker for each GPU; without any, one for each CPU as far as memory allows."""

    def __init__(self, address: str, stack: ExitStack) -> None:
        self._address, self._stack = address, stack
        self._ray: Any = None
        self._workers: list[_WorkerHandle[Any]] = []
        self._parcels: dict[str, tuple[Hashable, Any]] = {}
        self._deaths = 0  # Since the last task that ended.

    @classmethod
    @contextmanager
    def at(cls, address: str) -> Iterator["Pool"]:
        """Ray starts when the first task needs it, and all that was started ends with the block."""
        check_address(address)
        with ExitStack() as stack:
            yield cls(address, stack)

    @property
    def size(self) -> int:
        return len(self._workers)

    def share(self, name: str, version: Hashable, value: Any) -> None:
        """Have each worker hold `value` as `name`. Each version travels to it only once."""
        if name not in self._parcels or self._parcels[name][0] != version:
            parcel = packed(value)
            self._parcels[name] = version, self._connect().put(parcel)

    def results(self, task: Task, queue: Queue[T], *, memory: int = 0) -> Iterator[tuple[T, Any]]:
        """Each item with its result, as they finish. `memory` is the bytes that a worker needs."""
        ray, idle_polls = self._connect(), 0
        try:
            while len(queue) or any(worker.item is not None for worker in self._workers):
                self._start_workers(len(queue), memory + _INTERPRETER_BYTES)
                self._assign_tasks(task, queue)
                busy = {h.waiting_for: h for h in self._workers if h.waiting_for is not None}
                ended, _ = ray.wait(list(busy), timeout=_POLL_SECONDS)
                for reference in ended:
                    yield from self._collect(busy[reference], queue)
                idle = not ended and all(worker.item is None for worker in self._workers)
                idle_polls = idle_polls + 1 if idle else 0
                if idle_polls == _QUIET_POLLS:
                    say("Waiting for Ray to start a worker. Is the cluster busy? See `ray status`.")
        finally:
            self._stop_workers(lambda worker: worker.item is not None)

    def _connect(self) -> Any:
        if self._ray is None:
            self._ray = self._stack.enter_context(connected(self._address))
            self._stack.callback(self._stop_workers, lambda _: True)
        return self._ray

    def _start_workers(self, waiting: int, memory: int) -> None:
        wanted = waiting + sum(worker.item is not None for worker in self._workers)
        if len(self._workers) >= wanted:
            return
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        places, resources = worker_capacity(nodes, memory)
        homes = ("HOME", "USERPROFILE") if self._address == LOCAL else ()
        environment = {name: os.environ[name] for name in homes if name in os.environ}
        for _ in range(min(places, wanted) - len(self._workers)):
            actor = self._ray.remote(Worker).options(**resources).remote()
            self._workers.append(_WorkerHandle(actor, actor.start.remote(environment, sys.path)))

    def _assign_tasks(self, task: Task, queue: Queue[T]) -> None:
        for worker in self._workers:
            if worker.waiting_for is None and (item := queue.take()) is not None:
                news = {k: ref for k, (v, ref) in self._parcels.items() if worker.has.get(k) != v}
                worker.has = {name: version for name, (version, _) in self._parcels.items()}
                worker.item, worker.waiting_for = item, worker.actor.run.remote(task, news, item)

    def _collect(self, worker: _WorkerHandle[T], queue: Queue[T]) -> Iterator[tuple[T, Any]]:
        try:
            result = self._ray.get(worker.waiting_for)
        except self._ray.exceptions.RayError as error:
            if worker.item is not None:
                queue.put_back(worker.item)
            self._replace_dead(worker, error)
            return
        if isinstance(result, Failure):
            raise BasinscopeError(result.message) from RuntimeError(result.trace)
        item, worker.item, worker.waiting_for = worker.item, None, None
        if item is not None:
            self._deaths = 0
            yield item, result

    def _replace_dead(self, lost: _WorkerHandle[Any], error: Exception) -> None:
        self._deaths += 1
        if self._deaths >= _DEATHS_PER_WORKER * len(self._workers):
            raise BasinscopeError(
                f"Ray workers died {self._deaths} times without ending a task ({brief(error)}). "
                "Has every node enough memory, and this version of basinscope?"
            ) from error
        say("A Ray worker died. Another takes over its task.")
        self._stop_workers(lambda worker: worker is lost)

    def _stop_workers(self, chosen: Callable[[_WorkerHandle[Any]], bool]) -> None:
        for worker in filter(chosen, self._workers):
            self._ray.kill(worker.actor)
        self._workers = [worker for worker in self._workers if not chosen(worker)]


def worker_capacity(nodes: list[Mapping[str, float]], memory: int) -> tuple[int, dict[str, float]]:
    """How many workers the nodes can take, and what each reserves."""
    if gpus := sum(int(node.get("GPU", 0)) for node in nodes):
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    places = sum(int(min(node.get("CPU", 0), node.get("memory", 0) // memory)) for node in nodes)
    # With no room, one worker is asked for anyway: an autoscaler may supply its node.
    return (places, {"num_cpus": 1, "memory": memory}) if places else (1, {"num_cpus": 1})
