"""Rewards that the tests' jobs name. A copy lies beside each job's config."""

import asyncio
import os
import subprocess
import time
from pathlib import Path


def low_ids(sample, below=100):
    """A task that a tiny model learns in a few steps."""
    share = sum(token < below for token in sample.token_ids) / len(sample.token_ids)
    return {"score": share, "opposite": 1 - share, "note": "text is no component"}


def rank(samples):
    """Only a call that sees the whole group can give these."""
    return [{"score": index, "group_size": len(samples)} for index in range(len(samples))]


async def constant(sample, value=0.5):
    await asyncio.sleep(0)
    return value


def flat_on_even_labels(samples):
    return [index * (int(samples[0].label) % 2) for index in range(len(samples))]


def from_label(sample):
    return sample.label


def broken(sample):
    raise KeyError("no such column")


def spin_or_pass(sample):
    while sample.label == "spin":
        pass
    if sample.label == "crash":
        os._exit(1)
    time.sleep(0.1)
    return 1.0


def gated(samples, folder):
    """Leaves its process id in the folder, and waits until the test opens the gate."""
    Path(folder, f"entered-{samples[0].label}-{os.getpid()}").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.02)
    return list(range(len(samples)))


def slow_on_label(samples, label, seconds):
    time.sleep(seconds if samples[0].label == label else 0)
    return list(range(len(samples)))


def spin_with_child(samples, folder):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(folder, f"entered-{os.getpid()}").touch()
    while True:
        pass


def fails_once(sample, folder):
    if not Path(folder, "failed").exists():
        Path(folder, "failed").touch()
        raise ConnectionError("try again")
    return 1.0


def echo(sample, path):
    Path(path).write_text(repr(vars(sample)))
    return 0
