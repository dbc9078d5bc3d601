"""Finds the Python that has the server installed. The launcher imports this, and has no torch."""

import os
import shutil
import subprocess
import sys

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.rpc.credentials import ENGINE_KEY_VARIABLE

_PYTHON_VARIABLE = "ROLLMESH_ENGINE_PYTHON"
_HAS_PACKAGE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


def engine_python(config: RunConfig) -> str:
    """The server's interpreter. The variable wins, so that an image can run any config."""
    name = config.rollout.engine_python
    if name and os.sep in name:
        name = str(config.locate(name)[0])
    return os.environ.get(_PYTHON_VARIABLE) or name or sys.executable


def require_engine(config: RunConfig) -> None:
    """Raise `InputError` if the engine is a server that can be neither started nor attached to."""
    if (server := config.rollout.engine_spec.server) is None:
        return
    if config.rollout.engine_url:
        if not os.environ.get(ENGINE_KEY_VARIABLE):
            raise InputError(
                f"rollout.engine_url needs {ENGINE_KEY_VARIABLE}: {server.title} takes new weights "
                f"only with its {server.key_flag}"
            )
        return
    python = engine_python(config)
    if not shutil.which(python):
        raise InputError(f"rollout.engine_python: there is no program {python}")
    probe = [python, "-P", "-c", _HAS_PACKAGE, server.package]
    if subprocess.run(probe, capture_output=True).returncode:
        raise InputError(
            f"{python} has no {server.title}; "
            "name an interpreter that has it in rollout.engine_python"
        )
