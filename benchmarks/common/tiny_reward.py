"""The tiny job's reward. There is nothing to learn in it, so every step has the same work."""

import os
import signal
import time
from pathlib import Path
from typing import Any


def score(samples: list[Any], orders: str | None = None, pause_s: float = 0) -> list[int]:
    """One call takes an order to hang or to crash, by renaming its file to its process id."""
    if orders and _takes(Path(orders, "crash")):
        os.kill(os.getpid(), signal.SIGKILL)
    if orders and _takes(Path(orders, "hang")):
        signal.pause()
    time.sleep(pause_s)
    is_flat = samples[0].label.endswith("7")
    return [0 if is_flat else sum(sample.token_ids) % 5 for sample in samples]


def _takes(order: Path) -> bool:
    try:
        order.rename(order.with_suffix(f".{os.getpid()}"))
    except FileNotFoundError:
        return False
    return True
