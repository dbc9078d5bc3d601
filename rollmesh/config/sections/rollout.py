"""The keys of `[rollout]`."""

import shlex
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rollmesh.config.sections.weights import WeightsSection
from rollmesh.config.types import Count, Natural, Ranks, Text, check_url
from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen, Seconds

_OF_OWN_SERVER = ("gpus", "tensor_parallel", "engine_args", "engine_python")
_OF_SGLANG = ("tensor_parallel", "engine_args", "engine_python", "engine_url")
# What the worker decides, and the key that a user sets in its place.
_RESERVED_FLAGS = {
    **dict.fromkeys(["--model", "--model-path"], "model.name"),
    **dict.fromkeys(["--tp", "--tp-size", "--tensor-parallel-size"], "rollout.tensor_parallel"),
    **dict.fromkeys(["--dp", "--dp-size", "--data-parallel-size"], "rollout.workers"),
    **dict.fromkeys(["--host", "--port", "--api-key", "--admin-api-key"], "rollout.engine_url"),
    **dict.fromkeys(["--pp-size", "--pipeline-parallel-size"], "rollout.tensor_parallel"),
    "--dtype": "model.dtype",
    "--base-gpu-id": "rollout.gpus",
    "--preferred-sampling-params": "[sampling]",
}


def _as_flags(value: object) -> object:
    """A command line, as a list of words, as one string, or as a table of flags."""
    if isinstance(value, dict):
        flags = ((f"--{name.replace('_', '-')}", given) for name, given in value.items())
        value = [f if given is True else f"{f}={given}" for f, given in flags if given is not False]
    if isinstance(value, str):
        value = shlex.split(value)
    if isinstance(value, list):
        return tuple(str(word) if type(word) in (int, float) else word for word in value)
    return value


class RolloutSection(Frozen):
    engine: Literal["torch", "sglang"] = "torch"
    workers: int = Field(default=1, ge=1, le=1024)
    gpus: tuple[Natural, ...] | None = None
    max_batch_samples: Count = 256
    drain_s: Seconds = 60.0
    tensor_parallel: Ranks = 1
    engine_args: Annotated[tuple[str, ...], BeforeValidator(_as_flags)] = ()
    engine_python: Text | None = None
    engine_url: Text | None = None
    engine_timeout_s: Seconds = 300.0


def check_rollout(rollout: RolloutSection, weights: WeightsSection) -> None:
    changed = [key for key, value in rollout if value != RolloutSection.model_fields[key].default]
    if rollout.engine != "sglang":
        for key in (key for key in changed if key in _OF_SGLANG):
            raise InputError(f'rollout.{key} needs rollout.engine = "sglang"')
        if weights.transport == "broadcast":
            raise InputError('weights.transport = "broadcast" needs rollout.engine = "sglang"')
    if rollout.engine_url:
        check_url("rollout.engine_url", rollout.engine_url, "ROLLMESH_ENGINE_KEY")
        for key in (key for key in changed if key in (*_OF_OWN_SERVER, "workers")):
            raise InputError(
                f"rollout.{key} does not go with rollout.engine_url: that server is set up "
                "already, and serves one worker"
            )
    for flag in (word.partition("=")[0] for word in rollout.engine_args):
        if flag in _RESERVED_FLAGS:
            raise InputError(
                f"rollout.engine_args may not have {flag}; set {_RESERVED_FLAGS[flag]}"
            )

    gpus, each = len(rollout.gpus or ()), rollout.tensor_parallel
    if gpus > rollout.workers * each:
        raise InputError(
            f"rollout.gpus lists {gpus} GPUs, but {rollout.workers} rollout.workers use {each} each"
        )
    if gpus % each:
        raise InputError(f"rollout.gpus must list a multiple of rollout.tensor_parallel, {each}")


def check_gpu_sharing(
    rollout: RolloutSection,
    weights: WeightsSection,
    trainer_gpus: tuple[int, ...] | None,
    ranks: int,
    *,
    has_gpus: bool,
) -> None:
    """For a mesh on one machine. An SGLang server takes most of its GPU's memory."""
    each = rollout.tensor_parallel
    if rollout.engine != "sglang" or rollout.engine_url:
        return

    def used(listed: tuple[int, ...] | None, count: int) -> set[int]:
        return set(range(count * has_gpus) if listed is None else listed)

    engines, trainer = used(rollout.gpus, each), used(trainer_gpus, ranks)
    if engines & trainer and weights.transport == "broadcast":
        raise InputError("a broadcast needs rollout.gpus and trainer.gpus that do not overlap")
    is_limited = any(word.startswith("--mem-fraction-static") for word in rollout.engine_args)
    if not is_limited and (engines & trainer or 0 < len(engines) < rollout.workers * each):
        raise InputError(
            "an SGLang server would share its GPU: give each its own with rollout.gpus and "
            "trainer.gpus, or limit it with --mem-fraction-static in rollout.engine_args"
        )
