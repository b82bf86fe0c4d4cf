"""Ray workers that take tasks as they become free, and are replaced when they die."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from basinscope.errors import BasinscopeError, brief
from basinscope.parallel.clusters import LOCAL, check_address, connected
from basinscope.parallel.parcels import packed
from basinscope.parallel.workers import Failure, Task, Worker
from basinscope.progress import say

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


@dataclass
class _Hand(Generic[T]):
    actor: Any
    waiting_for: Any  # The reference of its start or its task; None while it is free.
    item: T | None = None
    has: dict[str, Hashable] = field(default_factory=dict)


class Pool:
    """One worker for each GPU; without any, one for each CPU as far as memory allows."""

    def __init__(self, address: str, stack: ExitStack) -> None:
        self._address, self._stack = address, stack
        self._ray: Any = None
        self._hands: list[_Hand[Any]] = []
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
        return len(self._hands)

    def share(self, name: str, version: Hashable, value: Any) -> None:
        """Have each worker hold `value` as `name`. Each version travels to it only once."""
        if name not in self._parcels or self._parcels[name][0] != version:
            parcel = packed(value)
            self._parcels[name] = version, self._connect().put(parcel)

    def results(self, task: Task, queue: Queue[T], *, memory: int = 0) -> Iterator[tuple[T, Any]]:
        """Each item with its result, as they finish. `memory` is the bytes that a worker needs."""
        ray, idle_polls = self._connect(), 0
        try:
            while len(queue) or any(hand.item is not None for hand in self._hands):
                self._hire(len(queue), memory + _INTERPRETER_BYTES)
                self._deal(task, queue)
                busy = {h.waiting_for: h for h in self._hands if h.waiting_for is not None}
                ended, _ = ray.wait(list(busy), timeout=_POLL_SECONDS)
                for reference in ended:
                    yield from self._collect(busy[reference], queue)
                idle = not ended and all(hand.item is None for hand in self._hands)
                idle_polls = idle_polls + 1 if idle else 0
                if idle_polls == _QUIET_POLLS:
                    say("Waiting for Ray to start a worker. Is the cluster busy? See `ray status`.")
        finally:
            self._dismiss(lambda hand: hand.item is not None)

    def _connect(self) -> Any:
        if self._ray is None:
            self._ray = self._stack.enter_context(connected(self._address))
            self._stack.callback(self._dismiss, lambda _: True)
        return self._ray

    def _hire(self, waiting: int, memory: int) -> None:
        wanted = waiting + sum(hand.item is not None for hand in self._hands)
        if len(self._hands) >= wanted:
            return
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        places, resources = staffing(nodes, memory)
        homes = ("HOME", "USERPROFILE") if self._address == LOCAL else ()
        environment = {name: os.environ[name] for name in homes if name in os.environ}
        for _ in range(min(places, wanted) - len(self._hands)):
            actor = self._ray.remote(Worker).options(**resources).remote()
            self._hands.append(_Hand(actor, actor.start.remote(environment, sys.path)))

    def _deal(self, task: Task, queue: Queue[T]) -> None:
        for hand in self._hands:
            if hand.waiting_for is None and (item := queue.take()) is not None:
                news = {k: ref for k, (v, ref) in self._parcels.items() if hand.has.get(k) != v}
                hand.has = {name: version for name, (version, _) in self._parcels.items()}
                hand.item, hand.waiting_for = item, hand.actor.run.remote(task, news, item)

    def _collect(self, hand: _Hand[T], queue: Queue[T]) -> Iterator[tuple[T, Any]]:
        try:
            result = self._ray.get(hand.waiting_for)
        except self._ray.exceptions.RayError as error:
            if hand.item is not None:
                queue.put_back(hand.item)
            self._mourn(hand, error)
            return
        if isinstance(result, Failure):
            raise BasinscopeError(result.message) from RuntimeError(result.trace)
        item, hand.item, hand.waiting_for = hand.item, None, None
        if item is not None:
            self._deaths = 0
            yield item, result

    def _mourn(self, lost: _Hand[Any], error: Exception) -> None:
        self._deaths += 1
        if self._deaths >= _DEATHS_PER_WORKER * len(self._hands):
            raise BasinscopeError(
                f"Ray workers died {self._deaths} times without ending a task ({brief(error)}). "
                "Has every node enough memory, and this version of basinscope?"
            ) from error
        say("A Ray worker died. Another takes over its task.")
        self._dismiss(lambda hand: hand is lost)

    def _dismiss(self, chosen: Callable[[_Hand[Any]], bool]) -> None:
        for hand in filter(chosen, self._hands):
            self._ray.kill(hand.actor)
        self._hands = [hand for hand in self._hands if not chosen(hand)]


def staffing(nodes: list[Mapping[str, float]], memory: int) -> tuple[int, dict[str, float]]:
    """How many workers the nodes can take, and what each reserves."""
    if gpus := sum(int(node.get("GPU", 0)) for node in nodes):
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    places = sum(int(min(node.get("CPU", 0), node.get("memory", 0) // memory)) for node in nodes)
    # With no room, one worker is asked for anyway: an autoscaler may supply its node.
    return (places, {"num_cpus": 1, "memory": memory}) if places else (1, {"num_cpus": 1})
