"""When a failed reward call is retried: backoff, and the server's Retry-After."""

import math
import random
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from rollmesh.plugins.errors import CallFailed

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
# How long one call waits in all for a busy server, if that names a time and if it names none.
_MAX_REQUESTED_WAIT_S = 300.0
_MAX_BUSY_WAIT_S = 15.0


class ServerBusy(CallFailed):
    """The server has asked to be called later."""


class RetrySchedule:
    """The retries of one call. A wait for a busy server uses none of them up."""

    def __init__(self, retries: int, *, is_remote: bool) -> None:
        self._retries = retries
        self._is_remote = is_remote
        self._failures = 0
        self._waited_s = 0.0

    def pause_after(self, failure: CallFailed) -> float | None:
        """Seconds until the next try, or None if there is to be none."""
        if failure.is_final:
            return None
        # The jitter keeps the calls that failed together from coming back together.
        backoff_s = _FIRST_PAUSE_S * 2.0**self._failures * random.uniform(1, 1.5)
        pause_s = min(backoff_s, _LONGEST_PAUSE_S)
        if failure.wait_s:
            pause_s = failure.wait_s + random.uniform(0.1, _FIRST_PAUSE_S)
            self._waited_s += pause_s
            return pause_s if self._waited_s <= _MAX_REQUESTED_WAIT_S + _FIRST_PAUSE_S else None
        self._failures += 1
        is_busy = isinstance(failure, ServerBusy) and self._waited_s < _MAX_BUSY_WAIT_S
        if self._failures > self._retries and not (is_busy and self._retries):
            return None
        self._waited_s += pause_s
        return pause_s if self._is_remote or failure.kind == "unreachable" else 0


def retry_after_s(headers: Mapping[str, str]) -> float:
    """The wait that a reply's headers ask for, or 0. `headers` must ignore letter case."""
    for name in ("retry-after-ms", "x-ms-retry-after-ms", "retry-after"):
        text = headers.get(name, "")
        try:
            wait_s = float(text) / (1000 if name.endswith("-ms") else 1)
        except ValueError:
            # The server's own clock tells how far off its date is.
            now = _timestamp(headers.get("date", ""), time.time())
            wait_s = _timestamp(text, now) - now
        if 0 < wait_s < math.inf:
            return wait_s
    return 0


def _timestamp(date: str, otherwise: float) -> float:
    try:
        # The oldest form of an HTTP date names no zone.
        return parsedate_to_datetime(f"{date.removesuffix(' GMT')} GMT").timestamp()
    except (ValueError, OverflowError):
        return otherwise
