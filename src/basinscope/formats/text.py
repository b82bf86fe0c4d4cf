"""Bytes to text, the same however an editor or a spreadsheet saved them."""

import codecs
import unicodedata
import warnings
from pathlib import Path

import chardet

from basinscope.errors import BasinscopeError, BasinscopeWarning, brief

_READ = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Short texts in these are easily taken for one another, so they are recognised only to be refused.
_TO_BE_NAMED = ("cp1251", "cp932", "gb18030")


def decoded(content: bytes, path: Path, encoding: str | None = None, *, whole: bool = True) -> str:
    """The `normalised` text of a file's bytes. Unless `whole`, they may end inside a character."""
    name = encoding or encoding_of(content, path)
    try:
        return normalised(codecs.getincrementaldecoder(name)().decode(content, final=whole))
    except LookupError as error:
        raise BasinscopeError(
            f"encoding is {encoding!r}, which Python does not know. Try utf-8 or cp1252."
        ) from error
    except UnicodeError as error:
        raise BasinscopeError(
            f"{path} is not {name} text ({brief(error)}). Save it as UTF-8."
        ) from error


def normalised(text: str) -> str:
    """With plain line ends and spaces, composed accents and no byte-order marks."""
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))


def encoding_of(content: bytes, path: Path) -> str:
    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=_READ + _TO_BE_NAMED,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    name = found["encoding"] or "utf-8"
    if content.isascii():  # Such text is the same in every encoding that it could be taken for.
        return name if name.startswith("utf") else "utf-8"
    if name not in _READ:
        raise BasinscopeError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or name its encoding, as in "
            f"encoding=cp1252 or encoding={name}."
        )
    if name == "cp1252":
        warnings.warn(
            f"{path} is not UTF-8, and was read as Windows-1252. If that is wrong, or to silence "
            "this, save it as UTF-8 or name its encoding, as in encoding=cp1252.",
            BasinscopeWarning,
            stacklevel=2,
        )
    return name
