"""The built-in rewards that compare words, and ignore letter case and punctuation."""

import json
import re
import unicodedata
from collections import Counter
from typing import Any

from rollmesh.rewards.sample import RewardSample

THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(,\d{3})+(?!\d|,\d)")
# As in 1.5, 1/5, 3-4, 2 * 3, -5, -.5, .5 and C#.
_MEANT = re.compile(r"(?<=\d)([^\w\s]+| [-*/] )(?=\d)|-\.?(?=\d)|(?<![\w.])\.(?=\d)|(?<=\w)#")


def exact_match(sample: RewardSample) -> float:
    """1 when the answer has exactly the label's words, in order."""
    return float(_words(sample.response) in accepted_answers(sample.label))


def token_f1(sample: RewardSample) -> float:
    """The F1 score of the answer's words against the label's."""
    answer = _words(sample.response)
    return max(_f1(answer, accepted) for accepted in accepted_answers(sample.label))


def _f1(answer: list[str], label: list[str]) -> float:
    shared = (Counter(answer) & Counter(label)).total()
    return 2 * shared / (len(answer) + len(label)) if shared else float(answer == label)


def accepted_answers(label: Any) -> list[list[str]]:
    return [_words(text) for text in label_texts(label)]


def label_texts(label: Any) -> list[str]:
    """A list of labels means that any one of them is right."""
    labels = label if isinstance(label, list) else [label]
    if not labels or not all(isinstance(item, str | int | float) for item in labels):
        raise ValueError(
            f"the label must be a string, a number or a list of them; got {label!r:.60}"
        )
    return [_as_text(item) for item in labels]


def _as_text(label: str | float) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return label if isinstance(label, str) else json.dumps(label)


def _words(text: str) -> list[str]:
    """Symbols such as + and < stay, and so does a mark that changes a number."""
    text = "".join(c for c in text.casefold() if unicodedata.category(c) != "Sc")
    text = THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    meant = {index for mark in _MEANT.finditer(text) for index in range(*mark.span())}
    kept = "".join(c for index, c in enumerate(text) if index in meant or not _is_punctuation(c))
    # An answer such as "*" is all punctuation, and must not equal "-".
    return kept.split() or text.split()


def _is_punctuation(character: str) -> bool:
    return character == "`" or unicodedata.category(character).startswith("P")
