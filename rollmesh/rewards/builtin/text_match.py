"""The built-in rewards that compare words, and ignore letter case and punctuation."""

import json
import re
import unicodedata
from collections import Counter
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from rollmesh.rewards.builtin.final_text import final_text, label_answer
from rollmesh.rewards.builtin.numerals import plain_digits, without_thousands
from rollmesh.rewards.types import RewardSample, SampleContext

# As in 1.5, 1/5, 3-4, 2 * 3, -5, -.5, .5, C# and A-.
_MEANT = re.compile(
    r"(?<=\d)([^\w\s]+| [-*/] )(?=\d)|-\.?(?=\d)|(?<![\w.])\.(?=\d)|(?<=\w)#|(?<=[a-z])-(?=\.?\Z)"
)
# Currency signs, and characters that have no shape.
_IGNORED = ("Sc", "Cf")
_BOXED = re.compile(r"\\boxed(?:\{\\text)?(?=\{)")
# Not 007, which is a code.
_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?")
# Scripts in which spaces do not part words: Thai and Lao, Tibetan and Myanmar, Khmer, kana, Han,
# and Hangul, whose particles join their nouns.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af]"
)


def exact_match(sample: RewardSample, context: SampleContext | None = None) -> float:
    """1 when the answer has exactly the label's words, in order."""
    return float(is_accepted(final_text(sample, context), sample.label))


def token_f1(sample: RewardSample, context: SampleContext | None = None) -> float:
    """The F1 score of the answer's words against the label's."""
    answer = _words(final_text(sample, context))
    return max(_f1(answer, accepted) for accepted in accepted_answers(sample.label))


def is_accepted(answer: str, label: Any) -> bool:
    """Whether an answer has exactly the words of the label, or of one of a list of labels."""
    return _words(answer) in accepted_answers(label)


def _f1(answer: list[str], label: list[str]) -> float:
    shared = (Counter(answer) & Counter(label)).total()
    return 2 * shared / (len(answer) + len(label)) if shared else float(answer == label)


def accepted_answers(label: Any) -> list[list[str]]:
    """The words of each answer that the label accepts."""
    return [_words(label_answer(text) or text) for text in label_texts(label)]


def label_texts(label: Any) -> list[str]:
    """Each accepted answer as text. Raises ValueError for a label that holds anything else."""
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
    """The words to compare. Symbols such as + and < stay, as does a mark that changes a number."""
    text = plain_digits(_BOXED.sub("", text)).replace("İ", "i").casefold()
    # These part words without a space.
    text = re.sub("[、。—](?!\\d)", " ", text)
    text = without_thousands("".join(c for c in text if unicodedata.category(c) not in _IGNORED))
    meant = {index for mark in _MEANT.finditer(text) for index in range(*mark.span())}
    kept = "".join(c for index, c in enumerate(text) if index in meant or not _is_punctuation(c))
    # An answer such as "*" is all punctuation, and must not equal "-".
    return [*map(_by_value, _UNSPACED.sub(r" \g<0> ", kept).split())] or text.split()


def _by_value(word: str) -> str:
    return str(Decimal(word).normalize(Context(MAX_PREC))) if _NUMBER.fullmatch(word) else word


def _is_punctuation(character: str) -> bool:
    return character == "`" or unicodedata.category(character).startswith("P")
