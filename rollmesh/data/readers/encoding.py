"""Opens a text file, gzipped or not, in the encoding that chardet names."""

import gzip
import io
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
# What Excel saves in. With KOI8 or cp866 too, a Western file's signs would pass for Cyrillic.
_CANDIDATES = ["utf-8", "utf-16", "utf-32", "cp874", "cp932", "cp949", "gb18030", "big5"]
_CANDIDATES += ["mac-roman", "cp850", *(f"cp{page}" for page in range(1250, 1258))]
# On a line or two, another code page may lead by this much although the text is Western.
_CHANCE_LEAD = 0.02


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
    """The file's encoding. Other code pages fail as UTF-8: they are too alike for a safe guess."""
    with open_bytes(path) as file:
        chunks = (file.read(MIB) + file.readline(MIB) for _ in range(_SEARCHED_MIB))
        chunk = next(filterfalse(bytes.isascii, chunks), b"")
    if not (lines := list(filterfalse(bytes.isascii, chunk.splitlines(keepends=True)))):
        return "utf-8"
    # Imported here, since every service reads a config, and most are ASCII.
    import chardet

    # ASCII lines would drown the evidence. UTF-16 and UTF-32 cannot be cut into lines.
    sample = chunk if b"\0" in chunk else b"".join(lines)
    found = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CANDIDATES)
    scores = {guess["encoding"]: guess["confidence"] for guess in found}
    is_western = scores.get("Windows-1252", 0) + _CHANCE_LEAD >= max(scores.values())
    # A bad byte in UTF-8 is an error, and must not change how the other lines are read.
    if is_western and all("\ufffd" in line.decode(errors="replace") for line in lines):
        return "Windows-1252"
    return next((name for name in ("UTF-16", "UTF-32") if name in scores), "utf-8-sig")


def _first_bad_line(path: Path, encoding: str) -> int:
    with open_bytes(path) as file:
        lines = enumerate(io.TextIOWrapper(file, encoding, errors="replace"), start=1)
        return next((number for number, line in lines if "\ufffd" in line), 1)
