"""The program inside a `Sandbox`. It runs each request, in Python or in a shell that it keeps.

A request is a line of JSON. All output goes to stdout, and a byte on stderr says that it is over.
"""

import ast
import json
import os
import shlex
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType


# Quoted, since the host's python3 runs this file, and may be older than 3.10.
def interruptibly(work: "Callable[[str], bytes | None]", text: str) -> "bytes | None":
    """The work's result, or None if the call's one SIGINT ends it. Elsewhere that does nothing."""
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        result = work(text)
        ignore_interrupts()
        return result
    ignore_interrupts()
    return None


def ignore_interrupts() -> None:
    # Not SIG_IGN, which the shell and its commands would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)


class Python:
    def __init__(self) -> None:
        # pickle and dataclasses look a class up in its module.
        self._module = sys.modules["__main__"] = ModuleType("__main__")

    def run(self, code: str) -> None:
        try:
            statements = ast.parse(code, "<python>").body
            exec(compile(ast.Module(statements[:-1], []), "<python>", "exec"), vars(self._module))
            if statements:
                # As in a notebook, a last expression shows its value.
                mode = "single" if isinstance(statements[-1], ast.Expr) else "exec"
                last = statements[-1:]
                tree = ast.Interactive(last) if mode == "single" else ast.Module(last, [])
                exec(compile(tree, "<python>", mode), vars(self._module))
        except BaseException as error:  # noqa: BLE001 - the model is shown it
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [frame for frame in report.stack if frame.filename == "<python>"]
            print(*report.format(), sep="", end="")


class Shell:
    def __init__(self) -> None:
        self._statuses, self._status_fd = os.pipe()
        self._bash = subprocess.Popen(
            ["bash"], stdin=subprocess.PIPE, pass_fds=[self._status_fd], start_new_session=True
        )
        os.close(self._status_fd)

    def run(self, command: str) -> bool:
        """Returns whether the shell lives on."""
        status = interruptibly(self._status_of, command)
        if not status:
            with suppress(ProcessLookupError):
                os.killpg(self._bash.pid, signal.SIGKILL)
            os.close(self._statuses)
            print(f"[the shell ended with status {self._bash.wait()}; its files are kept]")
        elif status != b"0":
            print(f"[exit status {status.decode()}]")
        return bool(status)

    def _status_of(self, command: str) -> bytes:
        fd = self._status_fd
        line = f"eval {shlex.quote(command)} </dev/null {fd}>&-; echo $? >&{fd}\n"
        assert self._bash.stdin
        with suppress(BrokenPipeError):
            self._bash.stdin.write(line.encode(errors="replace"))
            self._bash.stdin.flush()
            return os.read(self._statuses, 16).strip()
        return b""


def main() -> None:
    requests, done, own_pid = os.fdopen(os.dup(0)), os.dup(2), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(1, 2)
    stdout = sys.stdout = sys.stderr = os.fdopen(1, "w", 1, errors="replace", closefd=False)
    sys.path[0] = ""
    python, shell = Python(), None
    ignore_interrupts()
    for line in requests:
        kind, text = json.loads(line)
        if kind == "python":
            interruptibly(python.run, text)
        elif not (shell := shell or Shell()).run(text):
            shell = None
        stdout.flush()
        if os.getpid() != own_pid:
            os._exit(0)
        os.write(done, b".")


if __name__ == "__main__":
    main()
