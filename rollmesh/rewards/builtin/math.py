"""The built-in `math`: reads answer and label as formulas, and has math-verify compare them."""

import re
import unicodedata
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rollmesh.rewards.builtin.answer_extraction import (
    CODE,
    LATEX_TEXT,
    MAX_FORMULA_CHARACTERS,
    OPTION,
    SCALE,
    WORD,
    find_answer,
    marked_answer,
)
from rollmesh.rewards.builtin.final_text import final_text, label_answer
from rollmesh.rewards.builtin.numerals import (
    SCALES,
    plain_digits,
    without_thousands,
    words_to_digits,
)
from rollmesh.rewards.builtin.text_match import label_texts
from rollmesh.rewards.types import RewardSample, SampleContext

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"-?{_DECIMAL}")
_SCIENTIFIC = re.compile(
    rf"(?<![\w.^/!])({_DECIMAL})(?:[eE]\+?(-?\d{{1,3}})(?!\d)"
    r"|\s*(?:\\times|\\cdot|[x*])\s*10\^(?:\{\+?(-?\d{1,3})\}|\((-?\d{1,3})\)|(-?\d{1,3})(?!\d)))"
)
_TO_LATEX = str.maketrans(
    {"\xd7": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "°": r"^\circ ", "\u222a": r"\cup "}
)
# math-verify drops all from the first \text to the last as a unit, and the c of x + c too.
_NO_UNIT = re.compile(
    r"\\(?:text|mbox|mathrm)\w*\{.*(?<![\^{\d-])\d|(?:\S\s*[-+]\s*\d*\s*[a-z]|\d(?:ab|bc|[cdot]))\Z"
)
# Between the solutions of "x = 2 or x = 3", in any language.
_JOINT = re.compile(
    r" ?(?:或者?|和|、|\\lor\b|\\vee\b) ?"
    r"|(?<=[\d})]) ?(?:(?<= )[^\W\d]+ |または)(?=[a-z](?:_\d)? ?=)"
)
_CLOCK = re.compile(r"0?(\d\d?:[0-5]\d)(?:[\s\\,]*(?:text\{)?\s*([ap])\.?m\.?\}?)?", re.IGNORECASE)
_BOUND = {"least", "most", "than", "under", "over", "below", "above", "not"}
# What follows a letter that is a variable, or one guess of several.
_NO_OPTION = re.compile(
    r"[+*/^_=]|(?:\\text\{|[ ,]|or|and)*[A-J](?! ?[a-z]{2})\b|(?:(?!because|since).)*\([A-J]\)"
)


def math_reward(sample: RewardSample, context: SampleContext | None = None) -> float:
    """1 when the final answer equals the label, which is an answer or a worked solution."""
    # It takes a second, which the first call spends before any timeout runs.
    import math_verify  # noqa: F401

    labels = [_label_formula(text) for text in label_texts(sample.label)]
    question = plain_digits(_question(sample))
    text = plain_digits(final_text(sample, context))
    answer = find_answer(text, question, is_cut=sample.finish_reason == "length")
    if not answer or any(map(CODE.search, answer)):
        return 0.0
    # "1/2 or 0.5" is one answer twice, and "2 or 3" is a set.
    return float(
        any(
            all(_agree(label, part, question) for part in answer)
            or (len(answer) > 1 and _agree(label, ", ".join(answer), question))
            for label in labels
        )
    )


def _question(sample: RewardSample) -> str:
    if isinstance(sample.prompt, str):
        return sample.prompt
    asked = [str(m.get("content")) for m in sample.prompt if m.get("role") == "user"]
    return "".join(asked[-1:])


def _label_formula(label: str) -> str:
    """The label's formula. A bare answer is taken whole, so that `2x + 1` is not read as 1."""
    label = plain_digits(label_answer(label) or label)
    prose = LATEX_TEXT.sub("", label)
    words = [word for word in WORD.findall(prose) if word not in ("or", "and")]
    numbers = re.findall(r"\d+(?:[.,]\d+)*", prose)
    is_sentence = len(words) > 2 and re.search(r"[.。\n=]\s|[.。]\Z|\b(?:is|are)\b", prose)
    # With one number, the words are its unit.
    has_unit = len(numbers) == 1 and not _BOUND.intersection(words)
    is_solution = words and (has_unit or (numbers and is_sentence))
    if marked_answer(label) is None and not (is_solution and _has_no_variables(words, label)):
        return label
    return ", ".join(find_answer(label)) or label


def _has_no_variables(words: list[str], label: str) -> bool:
    """In `2ab` and `xy + 1` the letters are no words."""
    return len(words) > 2 or not re.search(r"[-+^=/\\(].*[A-Za-z]|[A-Za-z].*[+^]|\d[a-z]", label)


def _agree(label: str, answer: str, question: str) -> bool:
    (right_letter, label), (letter, answer) = _option(label), _option(answer)
    if right_letter and letter:
        return right_letter == letter
    if letter and WORD.search(LATEX_TEXT.sub("", answer)):
        # As in "A: She has 9 * 2 = 18 dollars".
        answer = ", ".join(find_answer(answer, question)) or answer
    label, answer = _latex(label or right_letter), _latex(answer or letter)
    if (right_time := _CLOCK.fullmatch(label)) and (time := _CLOCK.fullmatch(answer)):
        # As ratios, 1:15 and 2:30 would be equal.
        halves = {half.lower() for half in (right_time[2], time[2]) if half}
        return right_time[1] == time[1] and len(halves) < 2
    if _PLAIN_NUMBER.fullmatch(label) and _repeats(answer, question):
        return False
    return any(
        _equal(right, given)
        for right in _readings(label, answer, question)
        for given in _readings(answer, label, question)
    )


def _option(formula: str) -> tuple[str, str]:
    """The letter of a multiple choice, if there is exactly one, and what follows it."""
    option = OPTION.match(formula)
    rest = formula[option.end() :] if option else ""
    if not option or _NO_OPTION.match(rest):
        return "", formula
    return option[1] or option[2], rest.rstrip("*.")


def _repeats(answer: str, question: str) -> bool:
    """Whether the answer only repeats the question's sum, as 7 + 5 would for 7 + 5."""
    asked = re.sub(r"\s", "", _operators(question))
    answer = re.sub(r"\s", "", _operators(answer))
    return bool(re.fullmatch(r"[(\d.]+(?:[-+*][()\d.]+)+", answer)) and answer in asked


def _operators(text: str) -> str:
    return re.sub(r"\\?times|\\cdot|[x\xd7·]", "*", text).replace("plus", "+").replace("minus", "-")


def _latex(text: str) -> str:
    text = re.sub(r"\\?[$€£¥₹]|^\\[(\[]|\\[)\]]\Z", "", text.strip()).strip().removesuffix(".")
    text = re.sub(r"⁻?[⁰¹²³⁴-⁹]+", lambda power: f"^{{{_folded(power[0])}}}", text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda fraction: f" {_folded(fraction[0])}", text)
    text = re.sub(r"^(-?\d+) +(\d+)/(\d+)\Z", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"√(?:(\d+|[a-z])|[({]([^(){}]*)[)}])", r"\\sqrt{\1\2}", text)
    text = _JOINT.sub(", ", text).translate(_TO_LATEX).strip()
    text = re.sub(r"^(?:[a-z] ?)?(?:[≈~]|\\approx) ?", "", text)
    text = re.sub(r"(?s)\\begin\{align.*\\\\\s*&\s*=(.*)\\end\{align[^}]*\}", r"\1", text)
    if not re.search(r"[(\[]|\\\{", text):
        # Inside brackets, the comma of 1,800 may part two numbers.
        text = without_thousands(text)
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:[.,]\d+)?", text):
        text = text.replace(" ", "")
    spelt = words_to_digits(re.sub(r"\\text\{(.*)\}", r"\1", text))
    if spelt.isdecimal():
        return spelt
    # The parser would round the factor to binary before it applies the power of ten.
    return _SCIENTIFIC.sub(lambda n: f"{Decimal(f'{n[1]}e{n[n.lastindex or 0]}'):f}", text)


def _folded(text: str) -> str:
    return plain_digits(unicodedata.normalize("NFKC", text))


def _readings(formula: str, other: str, question: str) -> list[str]:
    """The values that it can stand for, when the other side is a plain number."""
    if not _PLAIN_NUMBER.fullmatch(other):
        return [formula]
    unwrapped = LATEX_TEXT.sub(lambda text: text[0].partition("{")[2][:-1], formula)
    unwrapped = re.sub(r"^(-?\d+),(?=\d+ ?\\?%)", r"\1.", unwrapped)
    if number := re.fullmatch(rf"(-?{_DECIMAL})\s*(?:\\?%|percent)", unwrapped):
        return [number[1], f"{Decimal(number[1]) / 100:f}"]
    if number := re.fullmatch(rf"(-?{_DECIMAL})\s*{SCALE}[^\d]*", unwrapped):
        # A question that asks "how many million" has the bare number as its label.
        bare = [number[1]] if number[2] in question else []
        return [f"{Decimal(number[1]) * SCALES[number[2]]:f}", *bare]
    if re.fullmatch(r"-?\d+,\d+", formula):
        return [formula.replace(",", ".")]
    # A unit, in any language.
    unit = r" [^\W\d]{3,}| [AJKLNVW]| ?\^\\circ +[CF]| ?[\u0400-\U0001ffff]+"
    number = re.fullmatch(rf"(-?{_DECIMAL})(?:{unit})", formula)
    return [number[1] if number and number[1] + " pi" != formula else formula]


def _equal(label: str, answer: str) -> bool:
    from math_verify import verify

    if label == answer:
        return bool(label)
    right = _parse(label)
    # Its tolerances are absolute, so that any two small numbers would be equal.
    zeros = _leading_zeros(right)
    is_zero = _PLAIN_NUMBER.fullmatch(label) and not Decimal(label)
    zeros = MAX_FORMULA_CHARACTERS if is_zero else zeros if zeros > 2 else 0
    return bool(verify(right, _parse(answer), 6 + zeros, numeric_precision=15 + zeros))


def _leading_zeros(parsed: list[Any]) -> int:
    """How many zeros follow the decimal point in the smallest constant of an expression."""
    from sympy import Mul, Number, Pow  # type: ignore[import-untyped]

    terms = [t for e in parsed if not isinstance(e, str) for t in e.atoms(Number, Pow, Mul)]
    sizes = [abs(term.evalf(3)) for term in terms if term.is_number]
    zeros = [-Decimal(str(size)).adjusted() - 1 for size in sizes if size.is_Float and size]
    return min(max(zeros, default=0), 10_000)


@lru_cache(maxsize=256)
def _parse(formula: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    if len(formula) > MAX_FORMULA_CHARACTERS:
        return []
    # Its LaTeX parser builds an expression from a grammar. Its other one calls `eval`.
    config = LatexExtractionConfig()
    cleaning = replace(config.normalization_config, units=not _NO_UNIT.search(formula))
    parsed: list[Any] = parse(
        f"\\boxed{{{formula}}}", [replace(config, normalization_config=cleaning)]
    )
    return parsed
