"""Finds the final answer in a worked solution. The label plays no part in it."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rollmesh.rewards.builtin.numerals import SCALES, with_signs, without_thousands, words_to_digits

# A model that repeats itself writes far longer ones, and the parser would take seconds on each.
MAX_FORMULA_CHARACTERS = 500
_MAX_SENTENCE_CHARACTERS = 2000
_MAX_PHRASES = 8
_MAX_JOINT_CHARACTERS = 30
_SPAN = rf".{{1,{MAX_FORMULA_CHARACTERS}}}?"
_FUNCTIONS = "sqrt|sinh?|cosh?|tanh?|cot|sec|csc|log|exp|arcsin|arccos|arctan"
_OR = "or|and|ou|et|oder|und|или|и|或者?|和"

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:(\{)|([^\s$]+))")
# Not a Markdown heading, such as "#### Step 1" or "#### 2. Add them".
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(?![^\W\d]{2}|\*\*[^\W\d]{2}|\d+\. +[A-Z*])(\S.*)")
_PHRASE = re.compile(
    r"(?:\b(?:answer|(?:correct|right) (?:option|choice)|réponse|respuesta|resposta|risposta"
    r"|antwort|ответ)\b|答案|答え|答(?!.{0,40}\d)|정답|故?选)(?: finale?)?(?:\*\*)?\s*"
    r"(?P<link>(?:(?:is|est|es|é|è|ist|lautet)\b|[是为為は은])\s*:?|[:=]|(?<=选)(?=[A-J]))"
    r"(?:\*\*(?=\s))?\s*"
    rf"(?=(?P<stated>\$\${_SPAN}\$\$|\\\[{_SPAN}\\\]|[^\n]{{1,{_MAX_SENTENCE_CHARACTERS}}}))",
    re.IGNORECASE | re.DOTALL,
)
_JSON_ANSWER = re.compile(
    r'"(?:final[_ ]?)?answer"\s*:\s*(?:"([^"\n]*)"|([-+.\de]+))', re.IGNORECASE
)
_CHOSEN = re.compile(r"\b(?:[Oo]ption|[Cc]hoice) \(?([A-J])\)?\** is (?:the )?(?:correct|right)\b")
_DELIMITED = (
    rf"\$\$({_SPAN})\$\$|\\\[({_SPAN})\\\]|\\\(({_SPAN})\\\)"
    # A dollar sign before a price opens no formula.
    rf"|(?<![\\\d])\$(?!\s)((?:\\\$|[^$\n]){{1,{MAX_FORMULA_CHARACTERS}}}?)(?<![\s\\])\$(?!\d)"
)
_BRACED = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_SYMBOL = rf"\\[dt]?frac{_BRACED}{_BRACED}|(?:\\sqrt|√)(?:{_BRACED}|\d+)|\\pi\b|π|[¼-¾⅐-⅞]"
_POWER = r"\^(?:\{-?\d+\}|\(-?\d+\)|-?\d+)|⁻?[⁰¹²³⁴-⁹]+"
SCALE = rf" ?({'|'.join(SCALES)})(?![a-z])"
_NUMBER = r"(?:[1-9]\d{0,2}(?: \d{3})+(?![\d/])|\d+(?:,\d+)*)(?:\.\d+)?|(?<![\w.])\.\d+"
_QUANTITY = re.compile(
    rf"{_DELIMITED}|(?<![A-Za-z\d_^])(?<!\d\.)(?:(?<!\))-)?[$€£¥]?(?:"
    rf"(?:{_NUMBER})?(?:{_SYMBOL})+(?:/\d+)?|(?:{_NUMBER})"
    rf"(?:e[-+]?\d+|\s?(?:[x\xd7*·]|\\times)\s?10(?:{_POWER})|{_POWER}|(?: \d+)?/\d+|:\d+)?"
    rf")(?: ?\\?%| percent\b|{SCALE})?|(?<!\w)\([A-J]\)"
    # A point or an interval.
    r"|(?<!\w)[(\[]-?[\d./]+(?:, -?[\d./]+)+[)\]]",
    re.DOTALL,
)
_SENTENCE = re.compile(rf"(?:{_DELIMITED}|[^\n])+?(?:[.!?](?=\s)|[。।]|\n|\Z)", re.DOTALL)
_NUMBERING = re.compile(r"^[ #*]*(?:\d+[.)] +(?=[^\W\d]{2}|\*)|Step \d+)", re.MULTILINE)
_JOINT = re.compile(
    rf"[\s$]*(?:\\[)\]])?(,?)\s*(?:\\text\{{)?\s*({_OR})?\s*\}}?[\s$]*"
    r"(?:\\[(\[])?\s*(?:[a-z] ?= ?)?"
)
_OPERATOR = r"[-+\xd7÷/]|(?<!\*)\*(?!\*)| x |\\times|\\cdot| (?:plus|minus|times|\w+ed by) "
_BEFORE_OPERATOR = re.compile(rf"\)? *(?:{_OPERATOR}) *\(?\$?\d|[xyz]\b| (?:squared|cubed)\b")
_AFTER_OPERATOR = re.compile(
    rf"\d\)? *(?:{_OPERATOR}) *\(?\Z|(?:\bnot|root of|\d out of|(?<![\w'])[a-z] [-+<>≤≥]) \Z"
)
_AFTER_EQUALS = re.compile(r"(?:[=≈]|\\approx|\bequals|\bequal to)[ *]*\Z")
_AFTER_VERB = re.compile(r"\b(?:is|are|gets?|gives(?: us)?)[ *]*\Z")
_AFTER_PREPOSITION = re.compile(
    r"\b(?<!results )(?<!resulting )(?:in|for|after|from|with|per|over|than|on|at|each|the|these"
    r"|those|(?:each|out) of|after \w+ing(?: \w+)?) \Z",
    re.IGNORECASE,
)
OPTION = re.compile(
    r"[*\s]*(?:\\(?:text|math)[a-z]*\s*\{\s*)?"
    r"(?:\(([A-J])\)|([A-J])(?:\)|[.:](?= )|(?=[}*]|\.?\Z)))"
    r"[\s}*.:]*(?:\\[ ,;:]|\\q?quad|~)*\s*"
)
_ORNAMENT = re.compile(r"^(?:[\s*`\"#•∴→⇒]|[-=]*>(?!\S)|[-=]+>|- |[A-Za-z]: )+|[\s*`\".。!]+\Z")
WORD = re.compile(
    rf"(?<![\\A-Za-z])(?!(?:{_FUNCTIONS}|pi|ln)\b)[A-Za-z]{{2,}}|[\u00c0-\u00d6\u00d8-\u00f6"
    r"\u00f8-\u02af\u0400-\u1fff\u2600-\u27bf\u3000-\U0001ffff]+|[\u0370-\u03ff]{3,}"
)
LATEX_TEXT = re.compile(r"\\(?:text\w*|math[a-z]+|mbox|begin|end|operatorname)\s*\{[^{}]*\}")
CODE = re.compile(
    rf"__\w+__|(?<![\\\w])(?!(?:{_FUNCTIONS}|gcd|lcm|max|min)\()"
    r"[a-z_][A-Za-z\d_]{2,}\((?!s\)|[a-z]+ [a-z])"
    r"|\bimport [a-z][\w.]*\s*(?:;|$)|\bfrom [\w.]+ import \w",
)
_FENCED = re.compile(r"```(\w*)(.*?)(?:```|\Z)", re.DOTALL)


class _Found(NamedTuple):
    start: int
    end: int
    formula: str


def find_answer(text: str, question: str = "", *, is_cut: bool = False) -> list[str]:
    """The final answer's formulas, as written: several for "2 or 3", and none if there is none."""
    if (marked := marked_answer(text)) is not None:
        return marked
    for quoted, bare in _JSON_ANSWER.findall(text)[-1:]:
        if answer := _stated((quoted or bare)[:_MAX_SENTENCE_CHARACTERS].replace("\\\\", "\\")):
            return answer
    lines = _FENCED.sub(_unless_code, _CHOSEN.sub(r"answer: (\1).", text)).splitlines()
    prose = "\n".join(line for line in lines if not CODE.search(line)).strip()
    for phrase in reversed(list(_PHRASE.finditer(prose))[-_MAX_PHRASES:]):
        stated = re.sub(r"^(\**)(?:[Oo]ption|[Cc]hoice) ", r"\1", phrase["stated"])
        sentence = _sentences(stated)[0]
        # A whole solution may follow "Answer:", and then its first number is not the answer.
        starts_solution = phrase["link"] == ":" and WORD.match(stated)
        if starts_solution and re.search(r"\d", prose[phrase.end() + len(sentence) :]):
            continue
        # "The answer is the sum of 7 and 5" describes it, and the result is yet to come.
        if not re.match(r"(?:[^\W\d]{2,} ){3}", stated) and (answer := _stated(sentence)):
            return answer
    return _concluded(_NUMBERING.sub("", prose), question, is_cut)


def marked_answer(text: str) -> list[str] | None:
    """The answer in the last `\\boxed{}` or `####`, so that more guesses are worth no more."""
    boxes = list(_boxes(text))
    for hashes in list(_HASHES.finditer(text))[-1:]:
        if not boxes or boxes[-1].end <= hashes.start():
            return _stated(hashes[1][:_MAX_SENTENCE_CHARACTERS])
    return _with_joined(text, boxes, len(boxes) - 1) if boxes else None


def _unless_code(block: re.Match[str]) -> str:
    is_data = block[1] in ("json", "latex", "math", "text")
    return block[2] if is_data or not (block[1] or WORD.search(block[2])) else ""


def _boxes(text: str) -> Iterator[_Found]:
    """Each `\\boxed{}` in the text. One that was cut off is empty."""
    for box in _BOX.finditer(text):
        end, formula = box.end(), (box[2] or "").rstrip(".")
        depth, inside = 1, text[end : end + MAX_FORMULA_CHARACTERS] if box[1] else ""
        for brace in re.finditer(r"(?<!\\)[{}]", inside):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                end, formula = end + brace.end(), inside[: brace.start()]
                break
        # An empty box, as in "I must use \boxed{}", only names the mark.
        if formula or depth:
            yield _Found(box.start(), end, formula)


def _stated(text: str) -> list[str]:
    """The answer in a text that was announced as one. It comes before its explanation."""
    if CODE.search(text):
        return []
    text = with_signs(text)
    if whole := _whole(text):
        return [whole]
    if letter := re.match(r"\**([B-H])\b(?! ?[-+=*/^])|\**([A-J])\**(?:,| because| since)", text):
        return [f"({letter[1] or letter[2]}){text[letter.end() :]}"]
    if re.match(r"\**-?\d", spelt := _with_digits(text)):
        text = spelt
    found = _quantities(text)
    ranks = {}
    for index in _candidates(text, found):
        is_aside, clause, is_result = _role(text, found[index])
        ranks[index] = (not is_aside, -clause, is_result, index if is_result else -index)
    if ranks:
        return _with_joined(text, found, max(ranks, key=ranks.__getitem__))
    word = _ORNAMENT.sub("", text)
    return [word] if word.isalpha() else []


def _concluded(prose: str, question: str, is_cut: bool) -> list[str]:
    """The result in the last sentence that has a number."""
    sentences = _sentences(prose)
    given = {_bare_number(number.formula) for number in _quantities(question)}
    has_digits = re.search(r"\d", prose)
    for sentence in reversed(sentences):
        is_unfinished = is_cut and sentence is sentences[-1] and sentence[-1:] not in ".!。"
        text = _with_digits(sentence)
        # Among digits, "the two methods" is no result.
        if has_digits and not re.search(r"(?:\bis|equals|[是于])[ *]*\d+\W*\Z", text):
            text = with_signs(sentence)
        if len(sentences) > 1 and not (re.search(r"\d", text) or _quantities(text)):
            continue
        if whole := _whole(text):
            return [] if is_unfinished and len(sentences) > 1 and "=" not in whole else [whole]
        found, ranks = _quantities(text), {}
        for index in _candidates(text, found):
            start, end, formula = found[index]
            is_aside, clause, is_result = _role(text, found[index])
            is_new = is_result or _bare_number(formula) not in given
            is_stated = is_result or _AFTER_VERB.search(text[:start])
            if (is_cut and not is_new) or (is_unfinished and not is_stated):
                continue
            is_bold = text[:start].count("**") % 2 and "**" in text[end:]
            ranks[index] = (is_bold, not is_aside, is_new, clause, is_result, index)
        if ranks:
            return _with_joined(text, found, max(ranks, key=ranks.__getitem__))
        if found:
            # It is still at work, or only repeats the question.
            return []
    word = _ORNAMENT.sub("", prose[:_MAX_SENTENCE_CHARACTERS])
    return [word] if word.isalpha() else []


def _whole(text: str) -> str | None:
    """The text itself, if it is one formula or one option of a multiple choice."""
    text = text.strip() if OPTION.match(text) else _ORNAMENT.sub("", text)
    is_prose = WORD.search(LATEX_TEXT.sub("", text)) or re.search(_DELIMITED, text, re.DOTALL)
    # As in "3 + 4 -> 7" and "7 (3 + 4)".
    is_prose = is_prose or re.search(r"[-=]>|[→⇒]|^\$?[\d.,]+ \(.*\d ?[-+*x/\xd7] ?\d", text)
    return text if OPTION.match(text) or not is_prose else None


def _sentences(text: str) -> list[str]:
    found = (match[0].strip() for match in _SENTENCE.finditer(text))
    sentences = [sentence[-_MAX_SENTENCE_CHARACTERS:] for sentence in found if sentence]
    return sentences or [text]


def _with_digits(text: str) -> str:
    return with_signs(text) if re.search(r"\d", text) else words_to_digits(text)


def _quantities(text: str) -> list[_Found]:
    return [
        _Found(*match.span(), next(filter(None, match.groups()[:4]), match[0]))
        for match in _QUANTITY.finditer(text)
    ]


def _candidates(text: str, found: Sequence[_Found]) -> Iterator[int]:
    """The indices of the quantities that could be the answer, which an operand cannot."""
    for index, (start, end, _) in enumerate(found):
        before = text[max(0, start - 30) : start]
        if not (_AFTER_OPERATOR.search(before) or _BEFORE_OPERATOR.match(text, end)):
            yield index


def _role(text: str, quantity: _Found) -> tuple[bool, int, bool]:
    """Whether it is an aside, the number of its clause, and whether a sum ends in it."""
    before, formula = text[: quantity.start], quantity.formula
    # As in "in 3 days", "(for 2 of them)" and "the value of $n$".
    is_aside = (
        (_AFTER_PREPOSITION.search(before[-40:]) and re.match(r" \w", text[quantity.end :]))
        or before.count("(") > before.count(")")
        or re.fullmatch(r"[A-Za-z_]+", formula)
    )
    is_result = _AFTER_EQUALS.search(before[-30:].rstrip("$")) or "=" in formula
    return bool(is_aside), len(re.findall(r"[,;] ", before)), bool(is_result)


def _with_joined(text: str, found: Sequence[_Found], index: int) -> list[str]:
    """With its neighbours in a list such as "2, 3 or 5", or after its letter, as in "(C) 14"."""
    if index and OPTION.fullmatch(letter := text[found[index - 1].start : found[index].start]):
        return [letter + found[index].formula]
    gaps = (text[left.end : right.start] for left, right in pairwise(found))
    joints = [_JOINT.fullmatch(gap) if len(gap) < _MAX_JOINT_CHARACTERS else None for gap in gaps]
    kinds = [joint and (joint[2] or joint[1]) for joint in joints]
    first = last = index
    while first and kinds[first - 1]:
        first -= 1
    while last < len(kinds) and kinds[last]:
        last += 1
    # One comma, as in "after day 2, 18 remain", makes no list.
    if kinds[first:last] == [","] and not text.startswith("\\boxed", found[index].start):
        first = last = index
    return [quantity.formula for quantity in found[first : last + 1]]


def _bare_number(formula: str) -> str:
    return without_thousands(formula).lstrip("$€£¥")
