"""A study's settings are nested frozen dataclasses; a TOML file overrides any of them."""

import dataclasses
import difflib
import json
import math
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from basinscope.errors import BasinscopeError

S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Bound:
    """A condition on a setting, attached to its type with `Annotated`."""

    wording: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Bound("at least 1", lambda value: value >= 1)]
Positive = Annotated[float, Bound("above 0", lambda value: value > 0)]

MAX_BYTES = 2**20
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def read_overrides(path: Path) -> dict[str, Any]:
    """The tables of a TOML file, as any editor may have saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BasinscopeError(f"Cannot read the settings in {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise BasinscopeError(f"{path} is over the limit of 1 MiB. Is it the file of settings?")
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        # Text pasted from a web page has no-break spaces, which look like spaces in any editor.
        return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))
    except UnicodeDecodeError:
        raise BasinscopeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:  # Also for endless digits or brackets.
        raise BasinscopeError(
            f"{path} is not valid TOML: {error}. Write one `key = value` a line."
        ) from None


def override(settings: S, overrides: Mapping[str, Any]) -> S:
    """A copy of `settings` with the values of `overrides`, each checked against its type."""
    return _table(settings, overrides, prefix="", everywhere=list(_keys(settings)))


def suggestion(name: str, known: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."


def _keys(settings: Any, prefix: str = "") -> Iterator[str]:
    for name, value in _entries(settings).items():
        yield prefix + name
        yield from _keys(value, f"{prefix}{name}.")


def _entries(settings: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(settings):
        return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return settings if isinstance(settings, Mapping) else {}


def _unknown(name: str, prefix: str, here: Iterable[str], everywhere: list[str]) -> BasinscopeError:
    elsewhere = [key for key in everywhere if key.rpartition(".")[2] == name]
    if elsewhere:
        hint = f"Did you mean {' or '.join(elsewhere)}?"
    else:
        close = difflib.get_close_matches(name.lower(), list(here), n=1)
        hint = f"Did you mean {prefix}{close[0]}?" if close else ""
    hint = hint or suggestion(prefix + name, [prefix + key for key in here])
    return BasinscopeError(f"There is no setting {prefix}{name}. {hint}")


def _table(settings: Any, overrides: Mapping[str, Any], prefix: str, everywhere: list[str]) -> Any:
    current = _entries(settings)
    hints = get_type_hints(type(settings), include_extras=True)
    changes = {}
    for name, value in overrides.items():
        if name not in current:
            raise _unknown(name, prefix, current, everywhere)
        changes[name] = _convert(value, hints[name], current[name], prefix + name, everywhere)
    return dataclasses.replace(settings, **changes)


def _convert(value: Any, hint: Any, current: Any, key: str, everywhere: list[str]) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _bounded(_convert(value, arguments[0], current, key, everywhere), arguments[1:], key)
    if origin in (Union, UnionType):
        return _any_of(value, arguments, current, key, everywhere)
    if origin is tuple:
        return _sequence(value, arguments, current, key, everywhere)
    if origin in (dict, Mapping) or dataclasses.is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise _wrong(key, value, f"a table, written [{key}]", None)
        if origin is None:
            return _record(value, hint, current, key, everywhere)
        return _mapping(value, arguments[1], current or {}, key, everywhere)
    if origin is Literal:
        if value not in arguments:
            hint = suggestion(str(value), map(str, arguments))
            raise BasinscopeError(f"The setting {key} cannot be {_written(value)}. {hint}")
        return value
    return _scalar(value, hint, current, key)


def _bounded(value: Any, bounds: Iterable[Bound], key: str) -> Any:
    for bound in bounds:
        if not bound.holds(value):
            raise _wrong(key, value, bound.wording, None)
    return value


def _any_of(value: Any, hints: tuple, current: Any, key: str, everywhere: list[str]) -> Any:
    # TOML has no null, so an optional setting is cleared with the word.
    if NoneType in hints and value == "none":
        return None
    errors = []
    for hint in (hint for hint in hints if hint is not NoneType):
        try:
            return _convert(value, hint, current, key, everywhere)
        except BasinscopeError as error:
            errors.append(error)
    raise errors[0]


def _sequence(value: Any, hints: tuple, current: Any, key: str, everywhere: list[str]) -> tuple:
    if not isinstance(value, list | tuple):
        raise _wrong(key, value, "a list", current)
    if hints[-1] is Ellipsis:
        if current and not value:
            raise _wrong(key, value, "a list of at least one value", current)
        hints = hints[:1] * len(value)
    if len(value) != len(hints):
        raise _wrong(key, value, f"a list of {len(hints)} values", current)
    return tuple(
        _convert(item, hint, None, f"{key}[{position}]", everywhere)
        for position, (item, hint) in enumerate(zip(value, hints, strict=True))
    )


def _record(value: Mapping, kind: Any, current: Any, key: str, everywhere: list[str]) -> Any:
    if current is not None:
        return _table(current, value, f"{key}.", everywhere)
    hints = get_type_hints(kind, include_extras=True)
    for name in value.keys() - hints.keys():
        raise _unknown(name, f"{key}.", hints, [])
    given = {
        name: _convert(item, hints[name], None, f"{key}.{name}", everywhere)
        for name, item in value.items()
    }
    try:
        return kind(**given)
    except TypeError:
        missing = ", ".join(name for name in hints if name not in given)
        raise BasinscopeError(f"The table {key} is incomplete. Add {missing}.") from None


def _mapping(value: Mapping, hint: Any, current: Mapping, key: str, everywhere: list[str]) -> dict:
    for name in value.keys() - current.keys() if current else ():
        raise _unknown(name, f"{key}.", current, [])
    return dict(current) | {
        name: _convert(item, hint, current.get(name), f"{key}.{name}", everywhere)
        for name, item in value.items()
    }


def _scalar(value: Any, kind: type, current: Any, key: str) -> Any:
    if type(value) is int and abs(value) >= 2**63:
        raise BasinscopeError(f"The setting {key} is too large: TOML's integers have 64 bits.")
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise _wrong(key, value, _KINDS[kind], current)
    return value


def _wrong(key: str, value: Any, wanted: str, example: Any) -> BasinscopeError:
    message = f"The setting {key} is {_written(value)}, but must be {wanted}."
    if example is not None:
        message += f" For example: {key} = {_written(example)}"
    return BasinscopeError(message)


def _written(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)
