"""Text files as editors save them."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rollmesh.errors import InputError

_GZIP = b"\x1f\x8b"
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """The file's content, gzipped or not."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Text with "\\n" line ends. It is UTF-8 unless a byte-order mark says otherwise."""
    with open_bytes(path) as file:
        start = file.peek(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        if encoding is None and b"\0" in start:
            raise InputError(f"{path}: not UTF-8 text (it has NUL bytes); save the file as UTF-8")
        try:
            yield io.TextIOWrapper(file, encoding or "utf-8-sig")
        except UnicodeDecodeError:
            line = "" if encoding else _first_line_not_utf8(path)
            raise InputError(f"{path}{line}: not UTF-8 text; save the file as UTF-8") from None


def _first_line_not_utf8(path: Path) -> str:
    with open_bytes(path) as file:
        for number, line in enumerate(file, start=1):
            if line.decode(errors="ignore").encode() != line:
                return f", line {number}"
    return ""
