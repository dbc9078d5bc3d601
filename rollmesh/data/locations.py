"""From a config's `path` to the files that it names, each with the reader for its format."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from rollmesh.config.data_keys import Selection
from rollmesh.config.fields import Paths
from rollmesh.data.csv_files import read_csv
from rollmesh.data.json_files import read_json
from rollmesh.data.rows import Record, Row, Wanted, make_rows
from rollmesh.data.saved_sets import TRAINING_SPLITS, hub_table, saved_files
from rollmesh.data.text import open_bytes, open_text
from rollmesh.errors import InputError

_SLICE = re.compile(r"(.+)@\[\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|parquet|pq|arrow|csv|tsv|txt|gz|xlsx?|zip)", re.I)
_USUAL_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ARROW_MARKS = (b"ARROW1", b"\xff\xff\xff\xff")
_UNREADABLE_MARKS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh9": "compressed with bzip2; unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}


@dataclass(frozen=True)
class _File:
    name: str
    read: Callable[[], Iterator[Record]]


@dataclass(frozen=True)
class Location:
    """Where one set of rows lies."""

    folder: Path
    paths: Paths
    selection: Selection
    usual_splits: tuple[str, ...] = TRAINING_SPLITS

    def __str__(self) -> str:
        return ", ".join(str(self._path_of(entry)) for entry in self._entries)

    def rows(self, wanted: Wanted, source: str = "") -> Iterator[Row]:
        for entry in self._entries:
            sliced = _SLICE.fullmatch(entry)
            files = self._files(sliced[1] if sliced else entry, wanted)
            if sliced:
                files = _sliced(files, slice(*(end and int(end) for end in sliced.groups()[1:])))
            for file in files:
                yield from make_rows(file.read(), wanted, file.name, source)

    @property
    def _entries(self) -> tuple[str, ...]:
        return (self.paths,) if isinstance(self.paths, str) else self.paths

    def _path_of(self, entry: str) -> Path:
        return self.folder / os.path.expanduser(entry)

    def _files(self, entry: str, wanted: Wanted) -> list[_File]:
        path = self._path_of(entry)
        subset, split = self.selection.subset, self.selection.split
        if self._is_hub_name(entry):
            from rollmesh.data.arrow_files import read_batches

            split, table = hub_table(entry, path, subset, split, self.usual_splits)
            name = f"{entry} ({split})"
            return [_File(name, lambda: read_batches(table.to_batches(), name, wanted))]
        if os.path.isdir(path):
            paths = saved_files(path, split, self.usual_splits)
        elif "@[" in entry and not os.path.exists(path):
            raise InputError(f"{path}: write a slice as path@[start:end], such as @[0:1000]")
        elif glob.has_magic(entry) and not os.path.exists(path):
            matches = sorted(glob.glob(os.path.expanduser(entry), root_dir=self.folder))
            if not (paths := [self.folder / match for match in matches]):
                raise InputError(f"{path}: no file matches this pattern")
        else:
            paths = [path]
        if subset or (split and not os.path.isdir(path)):
            key = "subset" if subset else "split"
            raise InputError(f"{path} has no {key} to choose; remove the key `{key}`")
        return [_File(str(file), partial(_read_file, file, wanted)) for file in paths]

    def _is_hub_name(self, entry: str) -> bool:
        """`owner/name`, unless it reads as a file or starts in a folder that exists."""
        is_local = _FILE_NAME.fullmatch(entry) or os.path.exists(self._path_of(entry).parent)
        return bool(_HUB_NAME.fullmatch(entry)) and not is_local


def _read_file(path: Path, wanted: Wanted) -> Iterator[Record]:
    """The content decides the format, and the name only where the content leaves a doubt."""
    with open_bytes(path) as file:
        start = file.read(32)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    for mark, what in _UNREADABLE_MARKS.items():
        if start.startswith(mark):
            raise InputError(f"{path}: this is {what}")
    if start.startswith((b"PAR1", *_ARROW_MARKS)) or suffix == ".parquet":
        # Imported here, so that a job with text files does not wait for pyarrow.
        from rollmesh.data.arrow_files import read_arrow, read_parquet

        return (read_arrow if start.startswith(_ARROW_MARKS) else read_parquet)(path, wanted)
    with open_text(path) as stream:
        opens_as_json = stream.read(4096).lstrip().startswith(("{", "["))
    delimiter = _USUAL_DELIMITERS.get(suffix)
    if suffix in (".json", ".jsonl", ".ndjson") or (opens_as_json and delimiter is None):
        return read_json(path, wanted)
    return read_csv(path, wanted, delimiter)


def _sliced(files: list[_File], span: slice) -> list[_File]:
    """The span counts through all the files, so each must be read once, in order."""
    start, stop = span.start or 0, span.stop
    if start < 0 or (stop or 0) < 0:
        start, stop, _ = span.indices(sum(1 for file in files for _ in file.read()))
    numbers = count()

    def within(file: _File) -> Iterator[Record]:
        for record, number in zip(file.read(), numbers, strict=False):
            if stop is not None and number >= stop:
                return
            if number >= start:
                yield record

    return [_File(file.name, partial(within, file)) for file in files]
