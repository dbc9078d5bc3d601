"""Starts an SGLang server. SGLang's own interpreter runs this file, and that has no rollmesh."""

import ctypes
import gc
import os
import runpy
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1

# Outside the guard: each process that SGLang spawns imports this file, and needs the shims too.
if os.environ.get("ROLLMESH_SGLANG_ON_CPU"):
    # Its imports are most of its start on a CPU, and collecting garbage is a third of those.
    gc.set_threshold(100_000)
    runpy.run_path(str(Path(__file__).with_name("cpu_shims.py")))["install"]()

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # On the command line, every user of the machine could read the key.
    key = os.environ.pop("ROLLMESH_ENGINE_KEY")
    sys.argv += ["--api-key", key, "--admin-api-key", key]
    # Without `alter_sys`, this file stays the main module of those processes.
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=False)
