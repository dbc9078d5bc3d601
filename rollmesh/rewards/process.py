"""The main program of a reward process: one JSON line in, one JSON line out.

It imports nothing heavy, so a process that is killed is replaced in a moment.
"""

import asyncio
import json
import os
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.processes import live_under
from rollmesh.rewards.fitting import require_fitting
from rollmesh.rewards.loading import describe_failure, load_function, place_of
from rollmesh.rewards.results import UnusableResult
from rollmesh.rewards.sample import RewardSample, SampleContext
from rollmesh.rewards.sources import PinnedSources
from rollmesh.rewards.styles import Call, score_with

_MAX_CAUSES = 10


def main() -> None:
    descriptor, parent, base_dir = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    live_under(parent)
    os.set_inheritable(descriptor, False)
    functions: dict[tuple[str, str], Callable[..., Any]] = {}
    sources = PinnedSources()
    # One loop for all calls, so that an async reward can keep a connection between them.
    loop = asyncio.new_event_loop()
    with socket.socket(fileno=descriptor).makefile("rwb") as pipe:
        for line in pipe:
            job = json.loads(line)
            name = job["function"], job["style"]
            sources.known |= job.get("sources", {})
            try:
                if name not in functions:
                    functions[name] = load_function(*name, base_dir, sources)
                call = Call(functions[name], job["style"], job["mode"], job["kwargs"], job["key"])
                if "samples" in job:
                    reply = _score(call, job, loop)
                else:
                    require_fitting(call)
                    reply = {}
            except InputError as error:
                reply = {"error": str(error), "kind": "error"}
            _reap_orphans()
            pipe.write(json.dumps(reply | {"sources": sources.take_fresh()}).encode() + b"\n")
            pipe.flush()


def _score(call: Call, job: dict[str, Any], loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    samples = [RewardSample(**fields) for fields in job["samples"]]
    contexts = [SampleContext(**fields) for fields in job["contexts"]]
    try:
        scores = score_with(call, samples, contexts, loop)
    except UnusableResult as error:
        return {"error": f"{error}{place_of(call.function)}", "kind": "result"}
    except Exception as error:  # noqa: BLE001 - the caller's policy decides what an error means
        return {
            "error": describe_failure(error),
            "kind": _kind(error),
            "traceback": traceback.format_exc()[-10_000:],
        }
    return {"scores": [asdict(score) for score in scores]}


def _kind(error: BaseException) -> str:
    """See `CallFailed`. HTTP clients wrap the socket's error in one of their own."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if isinstance(cause, ConnectionError | TimeoutError | socket.gaierror):
            return "unreachable"
        cause = cause and (cause.__cause__ or cause.__context__)
    # As from `re.search(...).group()` or `split("####")[1]` on an answer without the mark.
    found_nothing = isinstance(error, AttributeError | TypeError) and "NoneType" in str(error)
    return "answer" if found_nothing or isinstance(error, IndexError) else "error"


def _reap_orphans() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    main()
