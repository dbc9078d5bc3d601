"""The built-in rewards. They compare words, and ignore letter case and punctuation."""

import json
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

from rollmesh.rewards.sample import RewardSample


def exact_match(sample: RewardSample) -> float:
    """1 when the answer has exactly the label's words, in order."""
    return float(_words(sample.response) in accepted_answers(sample.label))


def token_f1(sample: RewardSample) -> float:
    """The F1 score of the answer's words against the label's."""
    answer = _words(sample.response)
    return max(_f1(answer, accepted) for accepted in accepted_answers(sample.label))


BUILT_INS: dict[str, Callable[[RewardSample], float]] = {
    "exact_match": exact_match,
    "token_f1": token_f1,
}


def _f1(answer: list[str], label: list[str]) -> float:
    shared = (Counter(answer) & Counter(label)).total()
    return 2 * shared / (len(answer) + len(label)) if shared else float(answer == label)


def accepted_answers(label: Any) -> list[list[str]]:
    """A list of labels means that any one of them is right."""
    labels = label if isinstance(label, list) else [label]
    if not labels or not all(isinstance(item, str | int | float) for item in labels):
        raise ValueError(
            f"the label must be a string, a number or a list of them; got {label!r:.60}"
        )
    return [_words(item if isinstance(item, str) else json.dumps(item)) for item in labels]


def _words(text: str) -> list[str]:
    text = text.casefold()
    kept = [
        character
        for index, character in enumerate(text)
        if not _is_punctuation(character) or _is_part_of_number(text, index)
    ]
    # An answer such as "+" is all punctuation, and must not equal "-".
    return "".join(kept).split() or text.split()


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def _is_part_of_number(text: str, index: int) -> bool:
    """-5, 1.5 and 1/5 are neither 5 nor 15."""
    before, after = text[max(index - 1, 0) : index], text[index + 1 : index + 2]
    if text[index] == "-":
        return after.isdigit() and not before.isalnum()
    return text[index] in "./" and before.isdigit() and after.isdigit()
