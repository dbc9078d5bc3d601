"""The built-in `math`: finds the final answer once, and has math-verify compare it."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rollmesh.rewards.sample import RewardSample
from rollmesh.rewards.words import THOUSANDS, label_texts

# A model that repeats itself writes far longer ones, and the parser would take seconds on each.
_MAX_FORMULA_CHARACTERS = 500
_SPAN = rf".{{1,{_MAX_FORMULA_CHARACTERS}}}?"
_CLAUSE_END = re.compile(r"[,.;]\s|\s\(")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?<![\w.])-?\$?(?:{_DIGITS})(?:e[-+]?\d+|/\d+)?(?:\\?%)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:(\{)|([^\s$]+))")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
# Not a Markdown heading, such as "#### Step 1" or "#### 2. Add them".
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(?![A-Za-z*]{2,}[a-z]|\d+\. +[A-Z*])(\S.*)")
_PHRASE = re.compile(
    r"\banswer\b(?:\*\*)?\s*(?:is\b\s*:?|:|=)(?:\*\*(?=\s))?\s*"
    rf"(\$\${_SPAN}\$\$|\\\[{_SPAN}\\\]|[^\n]+)",
    re.IGNORECASE | re.DOTALL,
)
_FORMULA = re.compile(
    rf"\$\$({_SPAN})\$\$|\\\[({_SPAN})\\\]|\\\(({_SPAN})\\\)"
    # A dollar sign before a price opens no formula.
    r"|(?<!\\)\$(?!\s)((?:\\\$|[^$\n])+?)(?<![\s\\])\$(?!\d)",
    re.DOTALL,
)
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")
_FUNCTIONS = "sqrt|sinh?|cosh?|tanh?|cot|sec|csc|log|exp|arcsin|arccos|arctan"
_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{_FUNCTIONS}|pi|ln)\b)[A-Za-z]{{2,}}")
_LATEX_TEXT = re.compile(r"\\(?:text\w*|math[a-z]+|mbox|begin|end|operatorname)\s*\{[^{}]*\}")
_CODE = re.compile(
    rf"__\w+__|(?<![\\\w])(?!(?:{_FUNCTIONS})\()[a-z_]\w{{2,}}\((?!s\)|[a-z]+ [a-z])"
    r"|\bimport [a-z][\w.]*\s*(?:;|$)|\bfrom [\w.]+ import \w",
)
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)


def math_reward(sample: RewardSample) -> float:
    """1 when the final answer equals the label, which is an answer or a worked solution."""
    # It takes a second to import, and only this reward needs it.
    from math_verify import verify

    labels = [_label_answer(text) for text in label_texts(sample.label)]
    answer = final_answer(sample.response)
    if answer is None:
        return 0.0
    return float(any(label == answer or verify(_parse(label), _parse(answer)) for label in labels))


def final_answer(text: str) -> str | None:
    """The answer that a text settles on, as a formula. It does not depend on the label."""
    text = text.rpartition("</think>")[2].replace("\u2212", "-")
    if marked := _marked(text):
        # The last mark counts, so a list of guesses is worth no more than one.
        _, answer, is_formula = max(marked)
        return _formula(answer) if is_formula else _within(answer, 0)
    lines = _FENCED.sub("", text).splitlines()
    prose = "\n".join(line for line in lines if not _CODE.search(line)).strip()
    for phrase in reversed(_PHRASE.findall(prose)):
        # A whole solution may follow "Answer:", and then its first figure is not the answer.
        is_solution = _WORD.match(phrase) and re.search(r"\d", phrase.partition(". ")[2])
        if not is_solution and (stated := _within(phrase, 0)):
            return stated
    last_line = next((line for line in reversed(prose.splitlines()) if re.search(r"\d", line)), "")
    bold = _BOLD.findall(last_line)
    return _within(bold[-1] if bold else last_line or prose, -1)


def _marked(text: str) -> list[tuple[int, str, bool]]:
    """Each explicit mark's position and content, and whether that is a formula by itself."""
    marks = [
        (match.start(), match[1], False)
        for pattern in (_TAGGED, _HASHES)
        for match in pattern.finditer(text)
    ]
    for box in list(_BOX.finditer(text))[-1:]:
        marks.append(
            (box.start(), _braced(text, box.end()) if box[1] else box[2].rstrip("."), True)
        )
    return marks


def _braced(text: str, start: int) -> str:
    """What lies before the closing brace. A box that was cut off is empty."""
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : start + brace.start()]
    return ""


def _within(text: str, place: int) -> str | None:
    """The text if it is a formula, or else its first or last formula or number."""
    if _CODE.search(text):
        return None
    text = text.strip().rstrip(".").strip("*` ").rstrip(".")
    formulas = list(_FORMULA.finditer(text))
    if not formulas and not _WORD.search(_LATEX_TEXT.sub("", text)):
        return _formula(text)
    clauses = [clause for clause in _CLAUSE_END.split(text) if re.search(r"\d", clause)]
    if clauses and not formulas and re.search(r"=.*\d", clauses[place]):
        # As in "9 * 2 = 18 dollars in 1 day".
        text, place = clauses[place].rpartition("=")[2], 0
    found = [(match.start(), next(filter(None, match.groups()))) for match in formulas]
    outside = _FORMULA.sub(lambda match: " " * len(match[0]), text)
    found += [(match.start(), match[0]) for match in _NUMBER.finditer(outside)]
    if found:
        return _formula(sorted(found)[place][1])
    return _formula(text) if text.isalpha() else None


def _formula(text: str) -> str | None:
    if len(text) > _MAX_FORMULA_CHARACTERS or _CODE.search(text):
        return None
    text = re.sub(r"\\?[$€£]", "", text).strip()
    if not re.search(r"[(\[{]", text):
        # Inside brackets, the comma of 1,800 may part two numbers.
        text = THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    if re.fullmatch(r"-?[\d.]+e[-+]?\d{1,2}", text) and text.count(".") < 2:
        return f"{Decimal(text):f}"
    return text or None


def _label_answer(label: str) -> str:
    """A bare answer is taken whole, so that `2x + 1` is not read as 1."""
    words = _WORD.findall(_LATEX_TEXT.sub("", label))
    is_solution = _marked(label) or (len(words) > 1 and re.search(r"\d", label))
    return (final_answer(label) if is_solution else _formula(label)) or label


@lru_cache(maxsize=256)
def _parse(formula: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Its LaTeX parser builds an expression from a grammar. Its other one calls `eval`.
    parsed: list[Any] = parse(f"\\boxed{{{formula}}}", [LatexExtractionConfig()])
    return parsed
