"""Opens a text file, gzipped or not, in the encoding that chardet names."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import TextIO

from rollmesh.errors import InputError
from rollmesh.limits import MIB

_GZIP = b"\x1f\x8b"
_SEARCHED_MIB = 64
# The encodings that are read beside UTF-8.
_READ = ("UTF-16", "UTF-32", "Windows-1252")
# Other scripts' code pages. Were they no candidates, their files would pass for Windows-1252.
_REFUSED = ("cp874", "cp932", "cp949", "gb18030", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256")
_CONTEXT_BYTES = 24


def read_text(path: Path) -> str:
    """The whole text of a file."""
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
    """The file as text with "\\n" line ends. A byte that does not decode is refused by line."""
    encoding = _encoding_of(path)
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError:
            line = _first_bad_line(path, encoding)
            raise InputError(
                f"{path}, line {line}: not UTF-8 text; save the file as UTF-8"
            ) from None


def _encoding_of(path: Path) -> str:
    """The encoding of the first line that is not ASCII. Later lines must then be valid in it."""
    with open_bytes(path) as file:
        chunks = (file.read(MIB) + file.readline(MIB) for _ in range(_SEARCHED_MIB))
        chunk = next(filterfalse(bytes.isascii, chunks), b"")
    if not (line := re.search(rb"[\x80-\xff][^\r\n]*", chunk)):
        return "utf-8"
    # Imported here, since every service reads a config, and most are ASCII.
    import chardet

    start = max(0, line.start() - _CONTEXT_BYTES)
    found = chardet.detect(
        chunk[start:], max_bytes=line.end() - start, include_encodings=("utf-8", *_READ, *_REFUSED)
    )["encoding"]
    return found if found in _READ else "utf-8-sig"


def _first_bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as file:
        lines = enumerate(io.TextIOWrapper(file, encoding, errors="replace"), start=1)
        return next((number for number, line in lines if "\ufffd" in line), 1)
