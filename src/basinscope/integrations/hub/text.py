"""Text files as editors and spreadsheets really save them."""

import gzip
import zlib
from pathlib import Path

from basinscope.errors import BasinscopeError, brief
from basinscope.formats.text import decoded

_NOT_TEXT = {
    b"PK\x03\x04": "a Word, Excel or zip file",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"PAR1\x15": "a Parquet file",
}
_GZIP = b"\x1f\x8b"


def read_text(path: Path, *, encoding: str | None = None, limit: int | None = None) -> str:
    """The text of a file, or of its first `limit` bytes, the same however it was saved.

    Line ends become "\\n", no-break spaces become spaces, accents are composed, and byte-order
    marks and blank space at the end are dropped.
    """
    content = _read_bytes(path, limit)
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


def _read_bytes(path: Path, limit: int | None) -> bytes:
    try:
        with path.open("rb") as file:
            compressed = file.peek(len(_GZIP)).startswith(_GZIP)
            return (gzip.GzipFile(fileobj=file) if compressed else file).read(limit or -1)
    except FileNotFoundError as error:
        raise BasinscopeError(f"{path} does not exist. Give the path of a text file.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BasinscopeError(f"Cannot read {path}: {brief(error)}") from error
