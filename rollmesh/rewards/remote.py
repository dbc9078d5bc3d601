"""Rewards behind HTTP: a URL of the user's, or the judge."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rollmesh.errors import first_line
from rollmesh.generation.settings import RewardCall
from rollmesh.limits import MIB
from rollmesh.rewards.builtin.judge import JudgeQuestion, JudgeSettings
from rollmesh.rewards.registry import JUDGE, is_url
from rollmesh.rewards.results import (
    CallFailed,
    Score,
    UnusableResult,
    read_group_result,
    read_result,
)
from rollmesh.rewards.retries import Busy, asked_wait_s
from rollmesh.rewards.types import RewardSample, SampleContext
from rollmesh.utils.redaction import redact_text, redact_url, secrets_in

if TYPE_CHECKING:
    import aiohttp

_MAX_REPLY_BYTES = 16 * MIB
_WORTH_ANOTHER_TRY = {408, 409, 425, 429}
_BUSY = {429, 503, 529}
# With these a server turns down what it was sent, and may well take another answer.
_ANSWER_REFUSED = {400, 413, 422}
# A shorter value, as in ?v=2, is no key, and hiding it would garble a message.
_SHORTEST_SECRET = 4


def endpoint_of(call: RewardCall) -> str:
    """The URL that is called, as it was written. Raises ValueError if it is unfit."""
    url = JudgeSettings.of(call).url if call.function == JUDGE else call.function
    parts = urlsplit(url)
    if parts.username or parts.password:
        raise ValueError("a URL is stored and logged, so it may hold no password; use headers_env")
    if not (is_url(url) and parts.hostname) or parts.port == 0:
        raise ValueError(f"{redact_url(url)[:200]!r} is not an HTTP URL with a host")
    return url


def read_headers(call: RewardCall) -> dict[str, str]:
    headers = {}
    for header, variable in call.headers_env.items():
        value = os.environ.get(variable, "").strip()
        if not (value and value.isprintable()):
            raise CallFailed(
                f"headers_env names the environment variable {variable}, which is not set "
                "to one line of text",
                is_final=True,
            )
        is_bare_key = call.function == JUDGE and header.lower() == "authorization"
        headers[header] = f"Bearer {value}" if is_bare_key and " " not in value else value
    return headers


class RemoteRunner:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def run(
        self,
        call: RewardCall,
        samples: Sequence[RewardSample],
        contexts: Sequence[SampleContext],
        timeout_s: float | None,
    ) -> list[Score]:
        headers = read_headers(call)
        try:
            if call.function == JUDGE:
                question = JudgeQuestion(call, samples, contexts)
                return question.read(
                    await self._post(question.url, question.body, headers, timeout_s)
                )
            if call.style == "slime":
                (sample,), (context,) = samples, contexts
                body = call.kwargs | {
                    "prompt": context.rendered_prompt,
                    "response": context.raw_response,
                    "label": sample.label,
                }
                return [
                    read_result(await self._post(call.function, body, headers, timeout_s), call.key)
                ]
            body = call.kwargs | {"samples": [*map(vars, samples)]}
            reply = await self._post(call.function, body, headers, timeout_s)
            if not (isinstance(reply, dict) and isinstance(reply.get("rewards"), list)):
                raise UnusableResult(f'the reply must be {{"rewards": […]}}; got {reply!r:.80}')
            return read_group_result(reply["rewards"], call.key, len(samples))
        except UnusableResult as error:
            cause = _without_secrets(str(error), endpoint_of(call), headers)
            raise CallFailed(cause, "result") from None

    async def _post(
        self, url: str, body: dict[str, Any], headers: dict[str, str], timeout_s: float | None
    ) -> Any:
        # Most runs never call out, and need not pay for this import.
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        data = bytearray()
        try:
            async with self._session.post(
                url,
                json=body,
                headers=headers,
                # A redirect would take the headers to a URL that nobody listed.
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s),
            ) as reply:
                async for piece in reply.content.iter_any():
                    data += piece
                    if len(data) > _MAX_REPLY_BYTES:
                        raise UnusableResult(f"the reply is over {_MAX_REPLY_BYTES // MIB} MiB")
        except TimeoutError:
            raise CallFailed(f"timed out after {timeout_s:g} s", "timeout") from None
        except aiohttp.ClientError as error:
            raise CallFailed(
                redact_text(_without_secrets(first_line(error), url, headers)), "unreachable"
            ) from None

        text = data.decode(errors="replace")
        excerpt = " ".join(_without_secrets(text, url, headers)[:200].split())
        if reply.status >= 300:
            wait_s = asked_wait_s(reply.headers)
            asked = f", with a wait of {wait_s:g} s" if wait_s else ""
            raise (Busy if reply.status in _BUSY else CallFailed)(
                f"HTTP {reply.status}{asked}: {excerpt}",
                "answer" if reply.status in _ANSWER_REFUSED else "unreachable",
                is_final=reply.status < 500 and reply.status not in _WORTH_ANOTHER_TRY,
                wait_s=wait_s,
            )
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise UnusableResult(f"the reply is not JSON: {excerpt}") from None


def _without_secrets(text: str, url: str, headers: dict[str, str]) -> str:
    """A server may quote the key that it refuses."""
    keys = {key for key in secrets_in(url) if len(key) >= _SHORTEST_SECRET}
    keys |= {value.split()[-1] for value in headers.values()}
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "[hidden]")
    return text
