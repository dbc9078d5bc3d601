"""Finds the Python that has SGLang. It imports no torch."""

import os
import shutil
import subprocess
import sys

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.rpc.credentials import ENGINE_KEY_VARIABLE

_PYTHON_VARIABLE = "ROLLMESH_ENGINE_PYTHON"
_HAS_SGLANG = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('sglang'))"


def engine_python(config: RunConfig) -> str:
    """The variable wins, so that an image can run a config that was written elsewhere."""
    name = config.rollout.engine_python
    if name and os.sep in name:
        name = str(config.locate(name)[0])
    return os.environ.get(_PYTHON_VARIABLE) or name or sys.executable


def require_engine(config: RunConfig) -> None:
    if config.rollout.engine != "sglang":
        return
    if config.rollout.engine_url:
        if not os.environ.get(ENGINE_KEY_VARIABLE):
            raise InputError(
                f"rollout.engine_url needs {ENGINE_KEY_VARIABLE}: SGLang takes new weights only "
                "with its --admin-api-key"
            )
        return
    python = engine_python(config)
    if not shutil.which(python):
        raise InputError(f"rollout.engine_python: there is no program {python}")
    if subprocess.run([python, "-P", "-c", _HAS_SGLANG], capture_output=True).returncode:
        raise InputError(
            f"{python} has no SGLang; name an interpreter that has it in rollout.engine_python"
        )
