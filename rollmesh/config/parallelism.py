"""Checks of ranks, GPUs and engines that need nothing but the config."""

from urllib.parse import urlsplit

from rollmesh.config.schema import Config, RolloutSection, TrainerSection, WeightsSection
from rollmesh.errors import InputError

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


def check_gpu_sharing(config: Config, ranks: int, *, has_gpus: bool) -> None:
    """For a mesh on one machine. An SGLang server takes most of its GPU's memory."""
    rollout, each = config.rollout, config.rollout.tensor_parallel
    if rollout.engine != "sglang" or rollout.engine_url:
        return

    def used(listed: tuple[int, ...] | None, count: int) -> set[int]:
        return set(range(count * has_gpus) if listed is None else listed)

    engines, trainer = used(rollout.gpus, each), used(config.trainer.gpus, ranks)
    if engines & trainer and config.weights.transport == "broadcast":
        raise InputError("a broadcast needs rollout.gpus and trainer.gpus that do not overlap")
    is_limited = any(word.startswith("--mem-fraction-static") for word in rollout.engine_args)
    if not is_limited and (engines & trainer or 0 < len(engines) < rollout.workers * each):
        raise InputError(
            "an SGLang server would share its GPU: give each its own with rollout.gpus and "
            "trainer.gpus, or limit it with --mem-fraction-static in rollout.engine_args"
        )


def count_ranks(trainer: TrainerSection) -> int:
    gpus = trainer.gpus or ()
    ranks = trainer.ranks or len(gpus) or 1
    if len(set(gpus)) < len(gpus):
        raise InputError("trainer.gpus lists a GPU twice, and each rank needs its own")
    if gpus and ranks % len(gpus):
        raise InputError(
            f"trainer.ranks ({ranks}) must be a multiple of the {len(gpus)} trainer.gpus of a node"
        )
    sizes = {
        "tensor_parallel": trainer.tensor_parallel,
        "pipeline_parallel": trainer.pipeline_parallel,
        "expert_parallel": trainer.expert_parallel,
    }
    used = {f"trainer.{key}": size for key, size in sizes.items() if size > 1}
    if used and trainer.backend != "megatron":
        raise InputError(f'{next(iter(used))} needs trainer.backend = "megatron"')
    # The ranks of a stage are split once for attention, and once more for the experts.
    for key in ("tensor_parallel", "expert_parallel"):
        if ranks % (product := sizes[key] * trainer.pipeline_parallel):
            factors = [name for name in used if name.endswith((key, "pipeline_parallel"))]
            raise InputError(
                f"trainer.ranks ({ranks}) must be a multiple of {' x '.join(factors)} ({product})"
            )
    return ranks


def check_url(key: str, url: str, key_variable: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc:
        raise InputError(f"{key} must be like http://host:30000; its key goes in {key_variable}")
