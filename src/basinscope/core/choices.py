"""Decisions that timing or free memory made, kept so that a resumed job repeats them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Choices:
    """Values are JSON. A key reads "what:where"; results record those that `reported` gives."""

    def __init__(self) -> None:
        self.made: dict[str, Any] = {}
        self._store: Callable[[str, Any], None] | None = None

    def remember(self, key: str, choose: Callable[[], T]) -> T:
        if key not in self.made:
            self.revise(key, choose())
        return self.made[key]

    def revise(self, key: str, value: Any) -> None:
        self.made[key] = value
        if self._store is not None:
            self._store(key, value)

    def reported(self, *places: str) -> dict[str, Any]:
        """The choices made for everywhere, or for one of `places`."""
        split = ((*key.partition(":"), value) for key, value in self.made.items())
        return {what: value for what, _, where, value in split if not where or where in places}

    @contextmanager
    def stored(
        self, earlier: Mapping[str, Any], store: Callable[[str, Any], None]
    ) -> Iterator[None]:
        """Adopt the `earlier` choices, and pass all others to `store`."""
        for key in self.made.keys() - earlier.keys():
            store(key, self.made[key])
        self.made.update(earlier)
        self._store = store
        try:
            yield
        finally:
            self._store = None
