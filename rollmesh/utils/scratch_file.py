"""A temporary file for data that is too large to hold in memory."""

import os
import tempfile
import weakref

from rollmesh.errors import RunError


class ScratchFile:
    """An append-only temporary file. `contents` names what it holds, such as "rows"."""

    def __init__(self, contents: str) -> None:
        self._contents = contents
        self._file = tempfile.TemporaryFile(prefix=f"rollmesh-{contents}-")  # noqa: SIM115
        # The garbage collector closes it too, so its owner need not be a context manager.
        self.close = weakref.finalize(self, self._file.raw.close)
        self.size = 0

    def append(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot keep the {self._contents} in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None
        self.size += len(data)

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._file.fileno(), stop - start, start)
