"""Which reward settings go together. A config and a request meet the same rules."""

import re

from rollmesh.generation.settings import Reward, RewardCall
from rollmesh.rewards.registry import BUILT_INS, JUDGE, is_remote, is_url
from rollmesh.rewards.remote import endpoint_of
from rollmesh.utils.redaction import redact_url

_HEADER = re.compile(r"[\w-]+", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def require_coherent(reward: Reward, key: str) -> None:
    """Raises ValueError, with a message that starts with `key`."""
    if not reward.parts:
        _require_coherent_call(reward, key)
        return
    if reward.function:
        raise ValueError(f"{key} has both a function and parts; make that function a part too")
    if reward.kwargs:
        raise ValueError(f"{key}.kwargs would reach no part; give each part its own kwargs")
    names = [part.name for part in reward.parts]
    for part in reward.parts:
        if names.count(part.name) > 1:
            raise ValueError(f"{key}.parts has two parts with the name {part.name!r}")
        _require_coherent_call(part, f"{key}.parts.{part.name}")


def _require_coherent_call(call: RewardCall, key: str) -> None:
    function = redact_url(call.function)
    if not function:
        raise ValueError(f"{key}.function is required")
    if is_remote(function):
        try:
            endpoint_of(call)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    elif call.headers_env:
        raise ValueError(f"{key}.headers_env is for a URL or the judge, and {function} is neither")
    if not all(
        _HEADER.fullmatch(h) and _VARIABLE.fullmatch(v) for h, v in call.headers_env.items()
    ):
        # What stands there may be the secret itself, so it is not shown.
        raise ValueError(
            f"{key}.headers_env maps a header to the name of an environment variable, "
            'as in { Authorization = "REWARD_KEY" }'
        )

    if call.style != "native" and (function in BUILT_INS or function == JUDGE):
        raise ValueError(f'{key}.style: {function} is a built-in, so its style is "native"')
    if is_url(function) and call.style not in ("native", "slime"):
        raise ValueError(f'{key}.style: that of a URL is "native" or "slime"')
    is_single = call.style == "areal" or (call.style == "slime" and is_url(function))
    if call.mode == "group" and (is_single or function in BUILT_INS):
        raise ValueError(
            f"{key}.mode: {function} cannot be called as group; "
            'it scores one sample at a time, so its mode is "per_sample"'
        )
