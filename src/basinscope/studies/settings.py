"""A study's settings are nested frozen dataclasses; a TOML file overrides any of them."""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, ConfigDict, TypeAdapter, ValidationError

from basinscope.errors import BasinscopeError
from basinscope.formats.text import decoded

__all__ = ["Count"]

S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Bound:
    """A condition on a setting, attached to its type with `Annotated`."""

    wording: str
    holds: Callable[[Any], bool]

    def check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.wording)
        return value

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return AfterValidator(self.check).__get_pydantic_core_schema__(source, handler)


Count = Annotated[int, Bound("at least 1", lambda value: value >= 1)]
"""The type of a setting that must be a whole number, at least 1."""
Positive = Annotated[float, Bound("above 0", lambda value: value > 0)]
"""The type of a setting that must be a number above 0."""

MAX_BYTES = 2**20
_INTEGER = re.compile(r"[\[ ](-?\d+)[],}]")
_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
# The words of pydantic's messages, and ours.
_WORDS = {"Input should": "It must", "Value error,": "It must be", "an object": "a table"}


def read_overrides(path: Path) -> dict[str, Any]:
    """The tables of a TOML file, as any editor may have saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BasinscopeError(f"Cannot read the settings in {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise BasinscopeError(f"{path} is over the limit of 1 MiB. Is it the file of settings?")
    try:
        return tomllib.loads(decoded(raw, path))
    except (ValueError, RecursionError) as error:  # Also for endless digits or brackets.
        raise BasinscopeError(
            f"{path} is not valid TOML: {error}. Write one `key = value` a line."
        ) from None


def override(settings: S, overrides: Mapping[str, Any]) -> S:
    """A copy of `settings` with the values of `overrides`, each checked against its type."""
    return _applied(overrides, type(settings), settings, "", list(_keys(settings)))


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The sentence that follows a complaint about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    choices = ", ".join(prefix + each for each in known)
    return f"Did you mean {prefix}{close[0]}?" if close else f"Choose from {choices}."


def _keys(settings: Any, prefix: str = "") -> Iterator[str]:
    for name, value in _entries(settings).items():
        yield prefix + name
        yield from _keys(value, f"{prefix}{name}.")


def _entries(settings: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(settings):
        return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return settings if isinstance(settings, Mapping) else {}


def _applied(value: Any, hint: Any, current: Any, key: str, keys: list[str]) -> Any:
    """A table changes the entries that it names. Any other value replaces the current one."""
    entries, is_record = _entries(current), dataclasses.is_dataclass(current)
    if not (isinstance(value, Mapping) and (entries or is_record)):
        return _validated(value, hint, current, key)
    hints = get_type_hints(type(current), include_extras=True) if is_record else {}
    prefix, changes = f"{key}." if key else "", {}
    for name, item in value.items():
        if name not in entries:
            elsewhere = " or ".join(each for each in keys if each.rpartition(".")[2] == name)
            fix = f"Did you mean {elsewhere}?" if elsewhere else suggestion(name, entries, prefix)
            raise BasinscopeError(f"There is no setting {prefix}{name}. {fix}")
        kind = hints[name] if is_record else _item_type(hint)
        changes[name] = _applied(item, kind, entries[name], prefix + name, keys)
    table = dataclasses.replace(current, **changes) if is_record else {**current, **changes}
    for bound in getattr(hint, "__metadata__", ()):
        if not bound.holds(table):
            raise BasinscopeError(f"The table {key} is {table}. It must be {bound.wording}.")
    return table


def _item_type(hint: Any) -> Any:
    """The type of a mapping's values, even if the mapping is optional or bounded."""
    inner = get_args(hint)
    return inner[1] if get_origin(hint) in (dict, Mapping) else _item_type(inner[0])


def _validated(value: Any, hint: Any, current: Any, key: str) -> Any:
    if isinstance(current, tuple) and current:
        hint = Annotated[hint, Bound("a list of at least one value", bool)]
    # As JSON, where strict validation takes lists for tuples and tables for dataclasses; and in
    # a list, since pydantic takes no configuration for a bare dataclass.
    adapter = TypeAdapter(list[hint], config=_STRICT)
    text = json.dumps([value], default=lambda other: dict(_entries(other)))
    if any(abs(int(digits)) >= 2**63 for digits in _INTEGER.findall(text)):
        raise BasinscopeError(f"The setting {key} is too large: TOML's integers have 64 bits.")
    with suppress(ValidationError):  # TOML has no null, so the word clears an optional setting.
        return adapter.validate_json(text.replace('"none"', "null"))[0]
    try:
        return adapter.validate_json(text)[0]
    except ValidationError as error:
        raise BasinscopeError(_explained(error.errors()[0], value, current, key)) from None


def _explained(error: Any, value: Any, current: Any, key: str) -> str:
    """One of pydantic's errors, in terms of the file."""
    inner = "".join(f"[{n}]" if isinstance(n, int) else f".{n}" for n in error["loc"][1:])
    fault = {"missing": "Add it", "unexpected_keyword_argument": "There is no such setting"}
    fix = fault.get(error["type"], error["msg"])
    for theirs, ours in _WORDS.items():
        fix = fix.replace(theirs, ours)
    shown = error["input"] if inner else value
    given = "missing" if error["type"] == "missing" else _written(shown)
    message = f"The setting {key}{inner} is {given}. {fix}."
    if current in (None, ()) or _entries(current):
        return message
    return f"{message} For example: {key} = {_written(current)}"


def _written(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)
