"""Reads what a reward function returns."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from rollmesh.limits import MAX_ENTRIES, MAX_REWARD

_MAX_NAME_CHARACTERS = 200
_MAX_NOTE_CHARACTERS = 2000
_LEFT_OUT = f"is left out, as a component must be finite and within ±{MAX_REWARD:g}"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UnusableResult(ValueError):
    pass


class CallFailed(Exception):
    """One call gave no scores.

    Attributes:
        kind: "timeout", "unreachable" (a service that it needs), "result" (it returned nonsense),
            "answer" (an error that an odd answer would explain), "import" or "error".
        is_final: Another try would end in the same way.
        wait_s: The least pause that the other side asked for.
    """

    def __init__(
        self,
        cause: str,
        kind: str = "error",
        *,
        traceback: str | None = None,
        is_final: bool = False,
        wait_s: float = 0,
    ) -> None:
        super().__init__(cause)
        self.kind = kind
        self.traceback = traceback
        self.is_final = is_final
        self.wait_s = wait_s

    @property
    def is_outage(self) -> bool:
        """Whether any other answer would have failed too."""
        return self.kind in ("unreachable", "import")


@dataclass(frozen=True)
class Score:
    reward: float | None
    components: dict[str, float] = field(default_factory=dict)
    error: str = ""
    notes: dict[str, str] = field(default_factory=dict)
    # The answer itself left no score, and the policy for errors is "lowest".
    takes_lowest: bool = field(default=False, compare=False)

    @property
    def complaints(self) -> dict[str, str]:
        """For each component that could not be kept, a message."""
        notes = self.notes.items()
        return {name: f"component {name!r}: {text}" for name, text in notes if _LEFT_OUT in text}

    def with_extras(self, extras: Mapping[Any, Any]) -> "Score":
        """Numbers become components and texts notes. So does a word on a number such as NaN."""
        components, notes = dict(self.components), dict(self.notes)
        for name, value in extras.items():
            if isinstance(value, str):
                notes[_text(name, _MAX_NAME_CHARACTERS)] = _text(value, _MAX_NOTE_CHARACTERS)
            elif (number := _number(value)) is not None and is_usable(number):
                components[_text(name, _MAX_NAME_CHARACTERS)] = number
            elif number is not None:
                notes[_text(name, _MAX_NAME_CHARACTERS)] = f"{number:g} {_LEFT_OUT}"
        if max(len(components), len(notes)) > MAX_ENTRIES:
            raise UnusableResult(f"a result may have at most {MAX_ENTRIES} entries")
        return Score(self.reward, components, self.error, notes)


def read_result(result: Any, key: str) -> Score:
    extras = {}
    if isinstance(result, Mapping):
        if key not in result:
            raise UnusableResult(f"the result has no {key!r}; its keys are {list(result)!r:.300}")
        extras = dict(result)
        result = extras.pop(key)
    reward = _number(result)
    if result is not None and (reward is None or not is_usable(reward)):
        raise UnusableResult(
            f"a reward is a finite number, a dict with {key!r}, or None; got {result!r:.80}"
        )
    return Score(reward).with_extras(extras)


def read_group_result(result: Any, key: str, sample_count: int) -> list[Score]:
    if isinstance(result, str | bytes | Mapping) or not hasattr(result, "__len__"):
        raise UnusableResult(f"a group reward returns a list; got {result!r:.80}")
    if len(result) != sample_count:
        raise UnusableResult(f"the group has {sample_count} samples, but got {len(result)} results")
    return [read_result(item, key) for item in result]


def is_usable(number: float) -> bool:
    """False for NaN too."""
    return abs(number) <= MAX_REWARD


def plain_text(text: str) -> str:
    """One line that can steer no terminal: control characters are spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _text(value: Any, most: int) -> str:
    """Protobuf takes no lone surrogate."""
    return str(value)[:most].encode(errors="replace").decode()


def _number(value: Any) -> float | None:
    """Takes numpy's and torch's scalars too."""
    if isinstance(value, str | bytes) or not isinstance(value, SupportsFloat):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):
        # An array of several values, for one.
        return None
