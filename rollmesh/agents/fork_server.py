"""The main program of an agent's warm parent.

It imports the agent once, and then forks a child for each socket that the worker sends it. A child
runs one episode, so every episode starts from the state that the import left.
"""

import asyncio
import gc
import inspect
import json
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from rollmesh.agents.task import AgentTask
from rollmesh.agents.warm_up import warm_up
from rollmesh.errors import InputError
from rollmesh.plugins.failures import failure_reply
from rollmesh.plugins.loader import load_function, place_of
from rollmesh.plugins.pinned_sources import PinnedSources
from rollmesh.rewards.results import UnusableResult, read_result
from rollmesh.utils.process import continue_under_keeper, ending_forks

Function = Callable[..., Any]


def main() -> None:
    control, base_dir = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    continue_under_keeper(control)
    job = _receive(control)
    sources = PinnedSources()
    sources.known |= job["sources"]
    try:
        with ending_forks():
            function = _load(job["function"], base_dir, sources)
    except InputError as error:
        _send(control, {"error": str(error), "kind": "error"})
        return
    if job["warm_up"]:
        warm_up()
    _send(control, {"sources": sources.take_fresh()})

    # The kernel reaps the children, and their collector leaves the shared pages alone.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as pipe:
            if not os.fork():
                control.close()
                _be_episode(function, pipe)


def _load(name: str, base_dir: Path, sources: PinnedSources) -> Function:
    if ":" not in name or "://" in name:
        raise InputError("an agent is 'file.py:name' or 'package.module:name'")
    function = load_function(name, "native", base_dir, sources)
    try:
        inspect.signature(function).bind(None)
    except ValueError:
        raise InputError("it is not a Python function") from None
    except TypeError as error:
        signature = inspect.signature(function)
        raise InputError(
            f"it is called with (task), which does not fit {signature}: {error}"
        ) from None
    return function


def _be_episode(function: Function, pipe: socket.socket) -> NoReturn:
    try:
        continue_under_keeper(pipe)
        if numpy_random := sys.modules.get("numpy.random"):
            # Unlike `random`, it would give every child the same numbers.
            numpy_random.seed()
        _send(pipe, {})
        _send(pipe, _run(function, AgentTask(**_receive(pipe))))
    finally:
        os._exit(1)


def _run(function: Function, task: AgentTask) -> dict[str, Any]:
    try:
        with ending_forks():
            result = function(task)
            if inspect.isawaitable(result):
                # Not `asyncio.run`, which would wait for threads that the agent has left behind.
                result = asyncio.new_event_loop().run_until_complete(_awaited(result))
        return {"score": asdict(read_result(result, "score"))}
    except UnusableResult as error:
        return {"error": f"{error}{place_of(function)}", "kind": "result"}
    except BaseException as error:  # noqa: BLE001 - `agent.on_error` decides what an error means
        return failure_reply(error, is_agent=True)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _send(pipe: socket.socket, message: dict[str, Any]) -> None:
    pipe.sendall(json.dumps(message).encode() + b"\n")


def _receive(pipe: socket.socket) -> Any:
    """The worker sends nothing more until it has a reply, so no buffered byte is lost."""
    with pipe.makefile("rb") as lines:
        return json.loads(lines.readline())


if __name__ == "__main__":
    main()
