"""Keeps secrets out of the environment of users' code, which may run what a model wrote."""

import ctypes
import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from rollmesh.generation.settings import Reward

# Those of rollmesh, the hub and the trackers. The place of a secret's file counts as one.
_SECRET = re.compile(
    r"(ROLLMESH|HF|HUGGING_?FACE[A-Z]*|WANDB|MLFLOW|COMET|NEPTUNE|SWANLAB|CLEARML|TRACKIO)_"
    r"(?!HUB_DISABLE_)(\w*_)?(KEY|TOKENS?|SECRET|PASSWORD|CREDENTIALS|HEADERS|TLS)(_\w*)?|WANDB_SERVICE"
)
# The place of env_start among the fields of /proc/PID/stat that follow the command's name.
_ENV_START = 47


def secret_variables(rewards: Iterable[Reward]) -> frozenset[str]:
    """The variables that users' code gets only where `reward.env` or `agent.env` lists them."""
    calls = [call for reward in rewards for call in (reward, *reward.parts)]
    headers = [name for call in calls for name in call.headers_env.values()]
    return frozenset([*filter(_SECRET.fullmatch, os.environ), *headers])


def hide_from_proc(names: Collection[str]) -> None:
    """Blank these variables in /proc/PID/environ, which any process of the same user can read.

    That file shows the memory that a process started with. `os.environ` and children keep them.
    """
    if sys.platform != "linux":
        return
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ENV_START : _ENV_START + 2])
    for entry in re.finditer(rb"([^=\0]+)=([^\0]*)", ctypes.string_at(start, end - start)):
        if (name := os.fsdecode(entry[1])) in names:
            if name in os.environ:
                # The C library then reads a copy of its own.
                os.putenv(name, os.environ[name])
            ctypes.memset(start + entry.start(2), ord("*"), len(entry[2]))
