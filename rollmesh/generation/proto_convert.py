"""Converts settings and chat messages to and from protobuf. What comes in is checked."""

from typing import Any, TypeVar

from pydantic import ValidationError

from rollmesh.errors import InvalidArgument
from rollmesh.generation.settings import (
    MAX_REWARD_PARTS,
    Frozen,
    OnError,
    Reward,
    RewardCall,
    RewardMode,
    RewardPart,
    RewardStyle,
    Sampling,
)
from rollmesh.rewards.validation import validate_reward
from rollmesh.utils.json import json_object_field, to_json
from rollmesh.v1 import generation_pb2 as pb

Settings = TypeVar("Settings", bound=Frozen)

_REWARD_MODES: dict[RewardMode, pb.RewardMode.ValueType] = {
    "per_sample": pb.REWARD_MODE_PER_SAMPLE,
    "group": pb.REWARD_MODE_GROUP,
}
ERROR_POLICIES: dict[OnError, pb.RewardErrorPolicy.ValueType] = {
    "lowest": pb.REWARD_ERROR_POLICY_LOWEST,
    "unscored": pb.REWARD_ERROR_POLICY_UNSCORED,
    "zero": pb.REWARD_ERROR_POLICY_ZERO,
    "fail": pb.REWARD_ERROR_POLICY_FAIL,
}
_STYLES: dict[RewardStyle, pb.RewardStyle.ValueType] = {
    "native": pb.REWARD_STYLE_NATIVE,
    "trl": pb.REWARD_STYLE_TRL,
    "verl": pb.REWARD_STYLE_VERL,
    "slime": pb.REWARD_STYLE_SLIME,
    "areal": pb.REWARD_STYLE_AREAL,
}
_STYLE_NAMES = {number: name for name, number in _STYLES.items()} | {
    pb.REWARD_STYLE_UNSPECIFIED: "native"
}
_REWARD_MODE_NAMES = {number: name for name, number in _REWARD_MODES.items()}
ERROR_POLICY_NAMES = {number: name for name, number in ERROR_POLICIES.items()} | {
    pb.REWARD_ERROR_POLICY_UNSPECIFIED: "fail"
}


def sampling_to_proto(sampling: Sampling, seed: int | None) -> pb.SamplingSettings:
    names = Sampling.model_fields.keys() - {"group_size"}
    return pb.SamplingSettings(seed=seed, **sampling.model_dump(include=names))


def sampling_from_proto(message: pb.SamplingSettings, group_size: int | None) -> Sampling:
    """The checked settings. A field with no neutral value is required."""
    values: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    values.pop("seed", None)
    values["stop"] = tuple(message.stop)
    values["stop_token_ids"] = tuple(message.stop_token_ids)
    values["logit_bias"] = dict(message.logit_bias)
    if group_size is not None:
        values["group_size"] = group_size
    return validated(Sampling, values, "sampling")


def mask_to_proto(record_supports: bool) -> pb.MaskSettings:
    return pb.MaskSettings(mode=pb.MASK_MODE_RECORD if record_supports else pb.MASK_MODE_OFF)


def mask_from_proto(message: pb.MaskSettings) -> bool:
    """Whether supports are to be recorded."""
    if message.mode not in (pb.MASK_MODE_OFF, pb.MASK_MODE_RECORD):
        raise InvalidArgument("mask.mode is required: MASK_MODE_OFF or MASK_MODE_RECORD")
    return message.mode == pb.MASK_MODE_RECORD


def reward_to_proto(reward: Reward | None) -> pb.RewardSettings:
    if reward is None:
        return pb.RewardSettings(mode=pb.REWARD_MODE_NONE)
    return pb.RewardSettings(
        **_call_fields(reward),
        parts=[
            pb.RewardPart(name=p.name, weight=p.weight, **_call_fields(p)) for p in reward.parts
        ],
        timeout_s=reward.timeout_s,
        retries=reward.retries,
        on_error=ERROR_POLICIES[reward.on_error],
    )


def reward_from_proto(message: pb.RewardSettings) -> Reward | None:
    """The settings, or None when the caller wants no scoring."""
    if message.mode == pb.REWARD_MODE_NONE:
        if message.function not in ("", "none") or message.parts:
            raise InvalidArgument("reward.function is set, but reward.mode is REWARD_MODE_NONE")
        return None
    if message.mode not in _REWARD_MODE_NAMES:
        raise InvalidArgument(
            "reward.mode is required: REWARD_MODE_NONE, REWARD_MODE_PER_SAMPLE or REWARD_MODE_GROUP"
        )
    if not (message.function or message.parts):
        raise InvalidArgument("reward.function is required unless reward.mode is REWARD_MODE_NONE")
    values = _call_values(message, "reward") | {
        "parts": tuple(map(_part_from_proto, message.parts[: MAX_REWARD_PARTS + 1])),
        "timeout_s": message.timeout_s if message.HasField("timeout_s") else None,
        "retries": message.retries,
        "on_error": ERROR_POLICY_NAMES.get(message.on_error),
    }
    reward = validated(Reward, values, "reward")
    try:
        validate_reward(reward, "reward")
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    return reward


def reward_identity(message: pb.RewardSettings) -> str:
    """What makes a reward the run's, in words. A client may vary the rest, such as kwargs."""
    if message.mode == pb.REWARD_MODE_NONE:
        return "none (REWARD_MODE_NONE)"
    parts = (f"{part.name!r}: {part.weight!r} * {_call_identity(part)}" for part in message.parts)
    return " + ".join(sorted(parts)) or _call_identity(message)


def _call_identity(message: pb.RewardSettings | pb.RewardPart) -> str:
    mode = pb.RewardMode.Name(message.mode) if message.mode in pb.RewardMode.values() else "no mode"
    style = _STYLE_NAMES.get(message.style, "unknown")
    return f"{message.function} ({mode}" + (")" if style == "native" else f", {style} style)")


def _call_fields(call: RewardCall) -> dict[str, Any]:
    return {
        "function": call.function,
        "mode": _REWARD_MODES[call.mode],
        "style": _STYLES[call.style],
        "kwargs_json": to_json(call.kwargs),
        "key": call.key,
        "headers_env": call.headers_env,
    }


def _call_values(message: pb.RewardSettings | pb.RewardPart, section: str) -> dict[str, Any]:
    return {
        "function": message.function,
        "mode": _REWARD_MODE_NAMES[message.mode],
        "style": _STYLE_NAMES.get(message.style),
        "kwargs": json_object_field(message.kwargs_json, f"{section}.kwargs_json"),
        "key": message.key if message.HasField("key") else "score",
        "headers_env": dict(message.headers_env),
    }


def _part_from_proto(message: pb.RewardPart) -> RewardPart:
    if message.mode not in _REWARD_MODE_NAMES:
        raise InvalidArgument(
            "reward.parts.mode is required: REWARD_MODE_PER_SAMPLE or REWARD_MODE_GROUP"
        )
    values = _call_values(message, "reward.parts") | {"name": message.name}
    if message.HasField("weight"):
        values["weight"] = message.weight
    return validated(RewardPart, values, "reward.parts")


def message_to_proto(message: dict[str, Any]) -> pb.Message:
    """Convert a chat message. What is neither its role nor its text goes into `extra_json`."""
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


def validated(kind: type[Settings], values: dict[str, Any], section: str) -> Settings:
    """Validate settings from a request. Raises `InvalidArgument`, naming the field."""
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
