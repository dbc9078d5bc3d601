"""Keeps a process to one team of torch's helper threads."""

import ctypes
import sys

_SOFT_PAUSE = 1


def release_openmp_threads() -> None:
    """End the OpenMP helpers of a thread that has loaded a model, and will not compute.

    Each thread that computes gets helpers of its own from GNU OpenMP. Once there are more of those
    than CPUs, all sleep between two operations, and waking them slows the many small ones.
    """
    if sys.platform != "linux":
        return
    process = ctypes.CDLL(None)
    # Some builds of torch have no OpenMP.
    if hasattr(process, "omp_pause_resource_all"):
        process.omp_pause_resource_all(_SOFT_PAUSE)
