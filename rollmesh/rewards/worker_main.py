"""The main program of a reward process: one JSON line in, one JSON line out.

It imports nothing heavy, so a process that is killed is replaced in a moment.
"""

import asyncio
import json
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.plugins.failures import failure_reply
from rollmesh.plugins.loader import load_function, place_of
from rollmesh.plugins.pinned_sources import PinnedSources
from rollmesh.rewards.adapters.styles import Call, score_with
from rollmesh.rewards.leaks import Leftovers
from rollmesh.rewards.results import UnusableResult
from rollmesh.rewards.signature import require_fitting
from rollmesh.rewards.types import RewardSample, SampleContext
from rollmesh.utils.process import continue_under_keeper, ending_forks


def main() -> None:
    connection, base_dir = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    continue_under_keeper(connection)
    functions: dict[tuple[str, str], Callable[..., Any]] = {}
    sources, leftovers = PinnedSources(), Leftovers()
    # One loop for all calls, so that an async reward can keep a connection between them.
    loop = asyncio.new_event_loop()
    for line in connection.makefile("rb"):
        job = json.loads(line)
        name = job["function"], job["style"]
        sources.known |= job.get("sources", {})
        reply: dict[str, Any] = {}
        try:
            if name not in functions:
                with ending_forks():
                    functions[name] = load_function(*name, base_dir, sources)
            call = Call(functions[name], job["style"], job["mode"], job["kwargs"], job["key"])
            if "samples" in job:
                reply = _score(call, job, loop)
            else:
                require_fitting(call)
        except InputError as error:
            reply = {"error": str(error), "kind": "error"}
        if "samples" not in job:
            leftovers.after_import()
        reply |= {
            "call": job["call"],
            "leak": leftovers.after_call() if "samples" in job else "",
            "sources": {} if "error" in reply else sources.take_fresh(),
        }
        connection.sendall(json.dumps(reply).encode() + b"\n")


def _score(call: Call, job: dict[str, Any], loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    samples = [RewardSample(**fields) for fields in job["samples"]]
    contexts = [SampleContext(**fields) for fields in job["contexts"]]
    try:
        with ending_forks():
            scores = score_with(call, samples, contexts, loop)
    except UnusableResult as error:
        return {"error": f"{error}{place_of(call.function)}", "kind": "result"}
    except BaseException as error:  # noqa: BLE001 - the caller's policy decides what it means
        return failure_reply(error)
    return {"scores": [asdict(score) for score in scores]}


if __name__ == "__main__":
    main()
