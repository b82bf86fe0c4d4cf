"""A Ray worker that keeps what it was sent, and runs one task at a time."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from basinscope.errors import BasinscopeError, brief

# A function of what the worker holds, and of one item. It may keep things of its own there.
Task = Callable[[dict[str, Any], Any], Any]


class Failure(NamedTuple):
    """An error as text, since its class may not exist in the driver."""

    message: str
    trace: str


class Worker:
    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def start(self, environment: Mapping[str, str], path: Sequence[str]) -> None:
        """Slow imports happen here, while the worker holds no task that another could take."""
        os.environ.update(environment)  # noqa: TID251 (For good: this process is ours alone.)
        sys.path += [folder for folder in path if folder not in sys.path]
        import_module("torch")

    def run(self, task: Task, parcels: Mapping[str, Any], item: Any) -> Any:
        """`parcels` are references to those that this worker has not had yet."""
        import ray

        from basinscope.jobs.ray_parcels import unpacked

        try:
            for name, reference in parcels.items():
                self._held.pop(name, None)  # Or the old and the new would be in memory together.
                self._held[name] = unpacked(ray.get(reference))
            return task(self._held, item)
        except BasinscopeError as error:
            return Failure(str(error), traceback.format_exc())
        except Exception as error:
            advice = " Install it on every node." if isinstance(error, ImportError) else ""
            return Failure(f"A Ray worker failed: {brief(error)}.{advice}", traceback.format_exc())
