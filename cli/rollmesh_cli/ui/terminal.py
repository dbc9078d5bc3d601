"""Text for a terminal."""

import re
from collections.abc import Sequence

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, so that a model or a data file cannot steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_facts(facts: Sequence[tuple[str, str]], indent: int = 0) -> None:
    """Print names and values in two columns. No line of a value can pose as a name."""
    width = max(len(name) for name, _ in facts) + 2
    for name, fact in facts:
        lines = printable(fact).replace("\n", "\n" + " " * (indent + width))
        print(f"{' ' * indent}{printable(name):<{width}}{lines}")


def duration(seconds: float) -> str:
    """Seconds in words, as in "3 min 05 s"."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"
