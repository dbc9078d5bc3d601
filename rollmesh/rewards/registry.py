"""The names of the built-in rewards."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rollmesh.rewards.builtin.format import overlong, regex, tagged_format
from rollmesh.rewards.builtin.math import math_reward
from rollmesh.rewards.builtin.text_match import accepted_answers, exact_match, token_f1

if TYPE_CHECKING:
    from rollmesh.generation.settings import Reward

__all__ = [
    "BUILT_INS",
    "JUDGE",
    "OVERLONG",
    "accepted_answers",
    "is_remote",
    "is_url",
    "label_reader",
]

OVERLONG = "overlong"
# It is called over HTTP from the worker, and the others in a reward process.
JUDGE = "judge"
BUILT_INS: dict[str, Callable[..., float]] = {
    "exact_match": exact_match,
    "token_f1": token_f1,
    "math": math_reward,
    "regex": regex,
    "format": tagged_format,
    OVERLONG: overlong,
}


def is_url(function: str) -> bool:
    return function.lower().startswith(("http://", "https://"))


def is_remote(function: str) -> bool:
    return function == JUDGE or is_url(function)


def label_reader(reward: "Reward") -> str | None:
    """A built-in of this reward that needs a label which `accepted_answers` takes."""
    for call in reward.calls:
        extracts = call.function == "regex" and call.kwargs.get("extract")
        if extracts or call.function in ("exact_match", "token_f1", "math"):
            return call.function
    return None
