"""The one error and the one warning that basinscope raises on purpose."""


class BasinscopeError(Exception):
    """Bad input. The message names the cause, the value and the fix."""


class BasinscopeWarning(UserWarning):
    """A result was computed, but one of its usual guarantees does not hold."""


def brief(error: BaseException) -> str:
    """Someone else's exception in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
