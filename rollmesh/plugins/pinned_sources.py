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

from rollmesh.runs.code_snapshot import active_snapshot_files, is_installed


class PinnedSources(MetaPathFinder):
    """An import hook that serves a job's own modules from the first copy that was read."""

    def __init__(self) -> None:
        self._folders: set[Path] = set()
        self._copies = active_snapshot_files()
        # Each file's bytes, as Latin-1 text so that they pass through JSON.
        self.known: dict[str, str] = {}
        self._fresh: dict[str, str] = {}
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def add_folder(self, folder: Path) -> None:
        """Pin the modules in a folder, and put it on the import path."""
        self.pin_folder(folder)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))

    def pin_folder(self, folder: Path) -> None:
        """Pin the modules below a folder when they are imported."""
        self._folders.add(folder)

    def take_fresh(self) -> dict[str, str]:
        """The files that were read from disk since the last call, for the parent to keep."""
        fresh, self._fresh = self._fresh, {}
        return fresh

    def read(self, path: str) -> bytes:
        """A file's pinned source."""
        if path not in self.known:
            source = self._copies.get(Path(path).resolve(), Path(path)).read_bytes()
            self.known[path] = self._fresh[path] = source.decode("latin-1")
        return self.known[path].encode("latin-1")

    def loader(self, name: str, path: str) -> SourceFileLoader:
        """A loader that compiles the pinned source, and uses no bytecode cache."""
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
