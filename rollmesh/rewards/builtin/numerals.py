"""Brings the many ways of writing a number to one."""

import re
import unicodedata
from collections.abc import Iterable

THOUSANDS = re.compile(r"(?<![\d.,])(?:\d{1,3}(?:,\d{3})+|\d{1,2}(?:,\d\d)+,\d{3})(?!\d|,\d)")
_OTHER_GROUPS = re.compile(
    r"(?<![\d.,])[1-9]\d{0,2}(?:(?:[\u00a0\u2009\u202f'\u2019]|\\,|,\\!\s?)\d{3})+(?!\d)"
)
# As in 1.800,50 and 1.800.000. With one dot alone, 1.800 is a decimal.
_DOTTED_GROUPS = re.compile(r"(?<![\d.,])\d{1,3}(?:\.\d{3})+(?:,\d+|\.\d{3})(?!\d|\.\d)")
_SIGNS = str.maketrans("\u2212\u2013\u066b\u066c\u066a\u2044", "--.,%/")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")

_TO_NINETEEN = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_VALUES = (
    {word: value for value, word in enumerate(_TO_NINETEEN.split())}
    | {word: 10 * value for value, word in enumerate(_TENS.split(), start=2)}
    | {word: value for value, word in enumerate("零一二三四五六七八九")}
    | {"hundred": 100, "两": 2, "十": 10, "百": 100, "千": 1000}
    | SCALES
)
_ENGLISH = rf"(?:{'|'.join(word for word in _VALUES if word.isascii())})\b"
_HAN = f"[{''.join(word for word in _VALUES if not word.isascii())}]"
_SPELT = re.compile(
    rf"\b{_ENGLISH}(?:(?:[ -]|(?<=hundred) and ){_ENGLISH}){{0,12}}|{_HAN}{{1,24}}", re.IGNORECASE
)
_PARTS = {"hal": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "tenth": 10}
_FRACTION = re.compile(rf"(?:(\d+) and )?(\d+|\ba|\b[Oo]ne)[ -]({'|'.join(_PARTS)})(?:f|ves|s)?\b")
# Not the "minus" of a subtraction.
_NEGATIVE = re.compile(r"(?:\bnegative |(?:^|(?<=\bis ))minus |负)(?=\d)")


def plain_digits(text: str) -> str:
    """The text with all scripts' digits in ASCII, and full-width forms and ligatures undone."""
    text = _OTHER_GROUPS.sub(lambda number: re.sub(r"\D", "", number[0]), text.replace("{,}", ","))
    text = unicodedata.normalize("NFC", _NOT_ASCII.sub(_plain_character, text.translate(_SIGNS)))
    return _DOTTED_GROUPS.sub(lambda number: number[0].replace(".", "").replace(",", "."), text)


def without_thousands(text: str) -> str:
    """The text without thousands separators."""
    return THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def words_to_digits(text: str) -> str:
    """The text with English and Chinese number words as digits, but for "one" as an article."""

    def digits(number: re.Match[str]) -> str:
        words = re.findall(rf"{_ENGLISH}|{_HAN}", number[0].lower())
        is_article = words in (["one"], ["一"]) and re.match(r" ?\w", text[number.end() :])
        # In "three point one four" the words are digits, and no sum.
        if len(words) > 1 and all(_VALUES[word] < 10 for word in words):
            return "".join(str(_VALUES[word]) for word in words)
        return number[0] if is_article else str(_value(words))

    def fraction(parts: re.Match[str]) -> str:
        count = parts[2] if parts[2].isdigit() else "1"
        return f"{parts[1] or ''} {count}/{_PARTS[parts[3]]}".lstrip()

    text = _FRACTION.sub(fraction, _SPELT.sub(digits, text))
    text = re.sub(r"(\d+)分之(\d+)", r"\2/\1", re.sub(r"\b100分之(\d+)", r"\1%", text))
    return with_signs(re.sub(r"(?<=\d)(?: point |点)(?=\d)", ".", text))


def with_signs(text: str) -> str:
    """The text with "negative 5" and the like as "-5"."""
    return _NEGATIVE.sub("-", text)


def _plain_character(match: re.Match[str]) -> str:
    character = match[0]
    if character.isdecimal():
        return str(int(character))
    if character == "\uff0c":
        # The Chinese comma parts clauses, and never the digits of one number.
        return ", "
    # Folded, 2² would be 22.
    is_kept = unicodedata.category(character) == "No" or character == "⁻"
    return character if is_kept else unicodedata.normalize("NFKC", character)


def _value(words: Iterable[str]) -> int:
    total = group = units = 0
    for word in words:
        if word in SCALES:
            total, group, units = total + (group + units or 1) * SCALES[word], 0, 0
        elif word in ("hundred", "十", "百", "千"):
            group, units = group + (units or 1) * _VALUES[word], 0
        else:
            units += _VALUES[word]
    return total + group + units
