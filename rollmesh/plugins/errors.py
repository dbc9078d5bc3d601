"""The exceptions for a reward or an agent that gave no usable result."""

import re

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UnusableResult(ValueError):
    """A function or a server returned something that is no score."""


class CallFailed(Exception):
    """One call of a reward or an agent gave no scores.

    Attributes:
        kind: "timeout", "unreachable" (a service that it needs), "result" (it returned nonsense),
            "response" (an error that an odd response would explain), "import" or "error".
        is_final: A retry would end in the same way.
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
        """Whether any other response would have failed too."""
        return self.kind in ("unreachable", "import")


def escape_controls(text: str) -> str:
    """The text with its control characters spelt out, so that it cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
