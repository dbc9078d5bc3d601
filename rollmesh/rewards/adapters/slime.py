"""slime's convention: `function(args, sample)`, with slime's own `Sample` class."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any

from rollmesh.rewards.adapters.base import Adapter, Arguments, LoadedReward, RewardInput, object_in

_TYPES_MODULE = "slime.utils.types"


@dataclass
class Sample:
    """A stand-in for `slime.utils.types.Sample`, which reward files written for slime import."""

    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    group_index: int | None = None
    index: int | None = None
    prompt: Any = ""
    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    status: Status = Status.PENDING
    metadata: dict[str, Any] = field(default_factory=dict)


def _types_module() -> ModuleType:
    """slime's own module where it is installed, and otherwise this one under its name."""
    try:
        return importlib.import_module(_TYPES_MODULE)
    except ImportError:
        package = sys.modules.setdefault("slime", ModuleType("slime"))
        utils = sys.modules.setdefault("slime.utils", ModuleType("slime.utils"))
        vars(package)["utils"] = utils
        vars(utils)["types"] = sys.modules[_TYPES_MODULE] = sys.modules[__name__]
        return sys.modules[_TYPES_MODULE]


def _prepare_import(name: str) -> str:
    """slime names a function "package.module.name", and its file may import slime's types."""
    _types_module()
    return name if ":" in name or name.endswith(".py") else ":".join(name.rsplit(".", 1))


def _arguments(reward: LoadedReward, inputs: Sequence[RewardInput]) -> Arguments:
    first = inputs[0].context
    settings = {
        "hf_checkpoint": first.model,
        "n_samples_per_prompt": first.group_size,
        "rollout_max_response_len": first.max_new_tokens,
        "num_rollout": first.steps,
        "group_rm": reward.is_group,
        "reward_key": reward.key,
    }
    samples = [_to_slime(each) for each in inputs]
    args = argparse.Namespace(**settings | reward.kwargs)
    return Arguments([args, samples if reward.is_group else samples[0]], reward.kwargs, {})


def _to_slime(given: RewardInput) -> Any:
    sample, context, _ = given
    kind = _types_module().Sample
    metadata = object_in(sample.metadata.get("metadata", sample.metadata))
    if tools := sample.metadata.get("tools"):
        metadata["tools"] = json.loads(tools) if isinstance(tools, str) else tools
    return kind(
        group_index=context.slot,
        index=context.slot * context.group_size + context.index,
        prompt=context.rendered_prompt,
        tokens=context.prompt_ids + sample.token_ids,
        response=context.raw_response,
        response_length=len(sample.token_ids),
        label=sample.label,
        loss_mask=[1] * len(sample.token_ids),
        status=kind.Status.TRUNCATED if sample.finish_reason == "length" else kind.Status.COMPLETED,
        metadata=metadata,
    )


ADAPTER = Adapter(
    _arguments,
    "args, sample{s}",
    prepare_import=_prepare_import,
    prompt_keys=("input", "messages"),
    needs_label=False,
)
