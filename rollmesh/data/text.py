"""Text files as editors save them."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import TextIO

from rollmesh.errors import InputError
from rollmesh.limits import MIB

_GZIP = b"\x1f\x8b"
# With more to choose from, a Western file's lone sign or dash is taken for Cyrillic or Japanese.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "gb18030", "cp949")
_SEARCHED_MIB = 64
_HIGH_BYTE = re.compile(rb"[\x80-\xff]")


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
    """Text with "\\n" line ends."""
    encoding = _encoding_of(path)
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError:
            raise InputError(
                f"{path}, line {_first_bad_line(path, encoding)}: not {encoding.upper()} text, "
                "which the file starts as; save all of it as UTF-8"
            ) from None


def _encoding_of(path: Path) -> str:
    with open_bytes(path) as file:
        chunks = islice(iter(partial(file.read, MIB), b""), _SEARCHED_MIB)
        chunk = next(filterfalse(bytes.isascii, chunks), b"") + file.read(4096)
    if not (first := _HIGH_BYTE.search(chunk)):
        return "utf-8"
    # Imported here, since every service reads a config, and most are ASCII.
    import chardet

    # One line decides, so that a bad byte further on is an error and changes no other line.
    start = max(0, first.start() - 80)
    sample = chunk[start:] + b"\n\n"
    size = min(sample.index(b"\n", first.start() - start) + 1, 2048)
    found = chardet.detect(sample, max_bytes=size, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as file:
        lines = enumerate(io.TextIOWrapper(file, encoding, errors="replace"), start=1)
        return next((number for number, line in lines if "\ufffd" in line), 1)
