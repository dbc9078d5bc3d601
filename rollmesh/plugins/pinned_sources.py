"""Keeps a job's own Python files as they were first read.

A reward process is replaced now and then. If the new one read the disk, a file edited for the next
experiment would score half of a group.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from rollmesh.runs.code_snapshot import is_installed, launched_files


class PinnedSources(MetaPathFinder):
    def __init__(self) -> None:
        self._folders: set[Path] = set()
        self._copies = launched_files()
        # Each file's bytes, as Latin-1 text so that they pass through JSON.
        self.known: dict[str, str] = {}
        self._fresh: dict[str, str] = {}
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def add_folder(self, folder: Path) -> None:
        """A reward may import the files in it."""
        self.pin_folder(folder)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    def pin_folder(self, folder: Path) -> None:
        self._folders.add(folder)

    def take_fresh(self) -> dict[str, str]:
        """What has been read from the disk since the last call."""
        fresh, self._fresh = self._fresh, {}
        return fresh

    def read(self, path: str) -> bytes:
        if path not in self.known:
            source = self._copies.get(Path(path).resolve(), Path(path)).read_bytes()
            self.known[path] = self._fresh[path] = source.decode("latin-1")
        return self.known[path].encode("latin-1")

    def loader(self, name: str, path: str) -> SourceFileLoader:
        source = self.read(path)

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                return compile(source, path, "exec", dont_inherit=True)

        return Loader(name, path)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            origin = Path(spec.origin)
            if not is_installed(origin) and (
                self._folders & set(origin.parents) or origin.resolve() in self._copies
            ):
                spec.loader = self.loader(fullname, spec.origin)
        return spec
