"""Settings and prompts, to and from their messages."""

from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from rollmesh.errors import InvalidArgument
from rollmesh.generation.settings import Frozen, OnError, Reward, Sampling
from rollmesh.jsontext import json_object_field, to_json
from rollmesh.v1 import generation_pb2 as pb

Settings = TypeVar("Settings", bound=Frozen)

_REWARD_MODES: dict[Literal["per_sample", "group"], pb.RewardMode.ValueType] = {
    "per_sample": pb.REWARD_MODE_PER_SAMPLE,
    "group": pb.REWARD_MODE_GROUP,
}
_ERROR_POLICIES: dict[OnError, pb.RewardErrorPolicy.ValueType] = {
    "unscored": pb.REWARD_ERROR_POLICY_UNSCORED,
    "zero": pb.REWARD_ERROR_POLICY_ZERO,
    "fail": pb.REWARD_ERROR_POLICY_FAIL,
}
_REWARD_MODE_NAMES = {number: name for name, number in _REWARD_MODES.items()}
_ERROR_POLICY_NAMES = {number: name for name, number in _ERROR_POLICIES.items()} | {
    pb.REWARD_ERROR_POLICY_UNSPECIFIED: "fail"
}


def sampling_to_proto(sampling: Sampling, seed: int | None) -> pb.SamplingSettings:
    names = Sampling.model_fields.keys() - {"group_size"}
    return pb.SamplingSettings(seed=seed, **sampling.model_dump(include=names))


def sampling_from_proto(message: pb.SamplingSettings, group_size: int | None) -> Sampling:
    values: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    values.pop("seed", None)
    values["stop"] = tuple(message.stop)
    values["stop_token_ids"] = tuple(message.stop_token_ids)
    values["logit_bias"] = dict(message.logit_bias)
    if group_size is not None:
        values["group_size"] = group_size
    return _validated(Sampling, values, "sampling")


def mask_to_proto(records_supports: bool) -> pb.MaskSettings:
    return pb.MaskSettings(mode=pb.MASK_MODE_RECORD if records_supports else pb.MASK_MODE_OFF)


def mask_from_proto(message: pb.MaskSettings) -> bool:
    if message.mode not in (pb.MASK_MODE_OFF, pb.MASK_MODE_RECORD):
        raise InvalidArgument("mask.mode is required: MASK_MODE_OFF or MASK_MODE_RECORD")
    return message.mode == pb.MASK_MODE_RECORD


def reward_to_proto(reward: Reward | None) -> pb.RewardSettings:
    if reward is None:
        return pb.RewardSettings(mode=pb.REWARD_MODE_NONE)
    return pb.RewardSettings(
        function=reward.function,
        mode=_REWARD_MODES[reward.mode],
        kwargs_json=to_json(reward.kwargs),
        key=reward.key,
        timeout_s=reward.timeout_s,
        retries=reward.retries,
        on_error=_ERROR_POLICIES[reward.on_error],
    )


def reward_from_proto(message: pb.RewardSettings) -> Reward | None:
    """The settings, or None when the caller wants no scoring."""
    if message.mode == pb.REWARD_MODE_NONE:
        if message.function not in ("", "none"):
            raise InvalidArgument("reward.function is set, but reward.mode is REWARD_MODE_NONE")
        return None
    if message.mode not in _REWARD_MODE_NAMES:
        raise InvalidArgument(
            "reward.mode is required: REWARD_MODE_NONE, REWARD_MODE_PER_SAMPLE or REWARD_MODE_GROUP"
        )
    if not message.function:
        raise InvalidArgument("reward.function is required unless reward.mode is REWARD_MODE_NONE")
    values = {
        "function": message.function,
        "mode": _REWARD_MODE_NAMES[message.mode],
        "kwargs": json_object_field(message.kwargs_json, "reward.kwargs_json"),
        "key": message.key if message.HasField("key") else "score",
        "timeout_s": message.timeout_s if message.HasField("timeout_s") else None,
        "retries": message.retries,
        "style": "native",
        "headers_env": {},
        "parts": (),
        "on_error": _ERROR_POLICY_NAMES.get(message.on_error),
    }
    return _validated(Reward, values, "reward")


def message_to_proto(message: dict[str, Any]) -> pb.Message:
    extra = dict(message)
    role = extra.pop("role")
    content = extra.pop("content") if isinstance(extra.get("content"), str) else None
    return pb.Message(role=role, content=content, extra_json=to_json(extra) if extra else "")


def message_from_proto(message: pb.Message) -> dict[str, Any]:
    if not message.role:
        raise InvalidArgument("prompt.messages has a message without a role")
    content = {"content": message.content} if message.HasField("content") else {}
    extra = json_object_field(message.extra_json, "prompt.messages.extra_json")
    return {**extra, "role": message.role, **content}


def _validated(kind: type[Settings], values: dict[str, Any], section: str) -> Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        field = name if name == "group_size" else f"{section}.{name}"
        if problem["type"] == "missing":
            raise InvalidArgument(f"{field} is required") from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidArgument(f"{field} is out of range: {reason}") from None
