"""With this folder on PYTHONPATH, every `rollmesh` command runs as on a host with one GPU."""

import glob
import os
import sys

_words, _glob = sys.orig_argv, glob.glob
# The launcher imports no torch, and looks for the driver's files instead.
glob.glob = lambda pattern, **options: (
    ["/dev/nvidia0"] if pattern == "/dev/nvidia[0-9]*" else _glob(pattern, **options)
)

if "serve" in _words and (_service := _words[_words.index("serve") + 1]) in ("trainer", "rollout"):
    from tests.support.cuda import device, megatron

    device.install()
    if _service == "trainer" and os.environ.get("ROLLMESH_TEST_MEGATRON"):
        megatron.install()
