"""Text files as editors and spreadsheets really save them."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import SEEK_END, BufferedIOBase
from pathlib import Path

import numpy as np

from basinscope.errors import BasinscopeError, brief
from basinscope.formats.text import decoded, encoding_of, normalised

_NOT_TEXT = {
    b"PK\x03\x04": "a Word, Excel or zip file",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"PAR1\x15": "a Parquet file",
}
_GZIP = b"\x1f\x8b"
_WIDEST = 4  # The bytes of a character, and of a byte-order mark.


def read_text(path: Path, *, encoding: str | None = None, limit: int | None = None) -> str:
    """The text of a file, or of its first `limit` bytes, the same however it was saved.

    Line ends become "\\n", no-break spaces become spaces, accents are composed, and byte-order
    marks and blank space at the end are dropped.
    """
    with _opened(path) as file:
        content = file.read(limit or -1)
    for signature, kind in _NOT_TEXT.items():
        if content.startswith(signature):
            raise BasinscopeError(f"{path} is {kind}. Save it as plain text or as CSV.")
    text = decoded(content, path, encoding, whole=len(content) != limit)
    if "\0" in text:
        raise BasinscopeError(f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
    text = text.rstrip("\x1a").rstrip()  # DOS tools end a file with Ctrl-Z.
    if not text:
        raise BasinscopeError(f"{path} is empty. Give a file with text in it.")
    return text


def passages_of(text: str, number: int, length: int, seed: int) -> list[str]:
    """So many passages of `length` characters from all over a text; the text, if it is short."""
    if len(text) <= number * length:
        return [text]
    return [text[start : start + length] for start in _starts(len(text), number, length, seed)]


def read_passages(
    path: Path, number: int, length: int, seed: int, *, encoding: str | None = None
) -> list[str]:
    """`passages_of` a file. Of a large one, the rest is never decoded."""
    width = _WIDEST * length
    with _opened(path) as file:
        head = file.read(number * width)
        if (size := file.seek(0, SEEK_END)) == len(head):
            return passages_of(read_text(path, encoding=encoding), number, length, seed)
        chunks = []
        for start in _starts(size // _WIDEST, number, length, seed):
            file.seek(_WIDEST * start)
            chunks.append(file.read(width))
    # Plain ASCII at the start does not tell the encoding of the rest.
    lines = (chunk.partition(b"\n")[2].rpartition(b"\n")[0] for chunk in chunks)
    name = encoding or encoding_of(head + b"".join(lines) if head.isascii() else head, path)
    # The file's first bytes hold any mark, and a chunk may begin or end inside a character.
    texts = ((head[:_WIDEST] + chunk).decode(name, "ignore") for chunk in chunks)
    return [normalised(text[_WIDEST:]) for text in texts]


def _starts(total: int, number: int, length: int, seed: int) -> list[int]:
    """A seeded place in each of `number` equal stretches."""
    places = np.arange(number) + np.random.default_rng(seed).random(number)
    return [int(place * (total - length) / number) for place in places]


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    try:
        with path.open("rb") as file:
            compressed = file.peek(len(_GZIP)).startswith(_GZIP)
            yield gzip.GzipFile(fileobj=file) if compressed else file
    except FileNotFoundError as error:
        raise BasinscopeError(f"{path} does not exist. Give the path of a text file.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BasinscopeError(f"Cannot read {path}: {brief(error)}") from error
