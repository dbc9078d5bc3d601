"""The main program of a reward process: one JSON line in, one JSON line out.

It imports nothing heavy, so a process that is killed is replaced in a moment.
"""

import asyncio
import inspect
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.processes import adopt_orphans, die_with_parent
from rollmesh.rewards.loading import describe_failure, load_function, require_fitting_call
from rollmesh.rewards.results import read_group_result, read_result
from rollmesh.rewards.sample import RewardSample
from rollmesh.rewards.sources import PinnedSources


def main() -> None:
    descriptor, parent, base_dir = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    _die_with(parent)
    os.set_inheritable(descriptor, False)
    functions: dict[str, Callable[..., Any]] = {}
    sources = PinnedSources()
    # One loop for all calls, so that an async reward can keep a connection between them.
    loop = asyncio.new_event_loop()
    with socket.socket(fileno=descriptor).makefile("rwb") as pipe:
        for line in pipe:
            job = json.loads(line)
            name = job["function"]
            sources.known |= job.get("sources", {})
            try:
                if name not in functions:
                    functions[name] = load_function(name, base_dir, sources)
                if "samples" in job:
                    reply = _score(functions[name], job, loop)
                else:
                    require_fitting_call(functions[name], job["mode"], job["kwargs"])
                    reply = {}
            except InputError as error:
                reply = {"error": str(error)}
            _reap_orphans()
            pipe.write(json.dumps(reply | {"sources": sources.take_fresh()}).encode() + b"\n")
            pipe.flush()


def _score(
    function: Callable[..., Any], job: dict[str, Any], loop: asyncio.AbstractEventLoop
) -> dict[str, Any]:
    samples = [RewardSample(**fields) for fields in job["samples"]]
    is_group = job["mode"] == "group"
    try:
        result = function(samples if is_group else samples[0], **job["kwargs"])
        if inspect.isawaitable(result):
            result = loop.run_until_complete(_awaited(result))
        if is_group:
            scores = read_group_result(result, job["key"], len(job["samples"]))
        else:
            scores = [read_result(result, job["key"])]
    except Exception as error:  # noqa: BLE001 - the caller's policy decides what an error means
        return {"error": describe_failure(error), "traceback": traceback.format_exc()[-10_000:]}
    return {"scores": [asdict(score) for score in scores]}


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _die_with(parent: int) -> None:
    """A reward stuck in a loop never sees its pipe close, so the kernel has to end it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    adopt_orphans()
    if os.getppid() != parent:
        sys.exit("the parent process has gone")


def _reap_orphans() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    main()
