"""Calls rewards over HTTP: a URL of the user's, or a built-in such as the judge."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollmesh.errors import first_line
from rollmesh.generation.settings import RewardCall
from rollmesh.limits import MIB
from rollmesh.plugins.errors import CallFailed, UnusableResult
from rollmesh.rewards.registry import BUILT_INS
from rollmesh.rewards.retries import ServerBusy, retry_after_s
from rollmesh.rewards.types import (
    RewardSample,
    SampleContext,
    Score,
    read_group_result,
    read_result,
)
from rollmesh.rewards.validation import endpoint_of
from rollmesh.utils.redaction import redact_text, secrets_in

if TYPE_CHECKING:
    import aiohttp

_MAX_REPLY_BYTES = 16 * MIB
_RETRYABLE = {408, 409, 425, 429}
_BUSY = {429, 503, 529}
# With these a server turns down what it was sent, and may well take another response.
_RESPONSE_REFUSED = {400, 413, 422}
# A shorter value, as in ?v=2, is no key, and hiding it would garble a message.
_SHORTEST_SECRET = 4


def read_headers(call: RewardCall) -> dict[str, str]:
    """The headers of a call, with their values from the environment."""
    headers = {}
    for header, variable in call.headers_env.items():
        value = os.environ.get(variable, "").strip()
        if not (value and value.isprintable()):
            raise CallFailed(
                f"headers_env names the environment variable {variable}, which is not set "
                "to one line of text",
                is_final=True,
            )
        # A built-in calls an OpenAI-style server, whose key may be given bare.
        is_bare_key = call.function in BUILT_INS and header.lower() == "authorization"
        headers[header] = f"Bearer {value}" if is_bare_key and " " not in value else value
    return headers


class RemoteRunner:
    """The HTTP client for all remote rewards of a pool."""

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
        """Score the samples in one request. Raises `CallFailed`."""
        headers = read_headers(call)
        try:
            if built_in := BUILT_INS.get(call.function):
                request = built_in.load()(call, samples, contexts)
                reply = await self._post(request.url, request.body, headers, timeout_s)
                return list(request.read(reply))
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
            wait_s = retry_after_s(reply.headers)
            asked = f", with a wait of {wait_s:g} s" if wait_s else ""
            raise (ServerBusy if reply.status in _BUSY else CallFailed)(
                f"HTTP {reply.status}{asked}: {excerpt}",
                "response" if reply.status in _RESPONSE_REFUSED else "unreachable",
                is_final=reply.status < 500 and reply.status not in _RETRYABLE,
                wait_s=wait_s,
            )
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise UnusableResult(f"the reply is not JSON: {excerpt}") from None


def _without_secrets(text: str, url: str, headers: dict[str, str]) -> str:
    """The text without the call's keys, since a server may quote one that it refuses."""
    keys = {key for key in secrets_in(url) if len(key) >= _SHORTEST_SECRET}
    keys |= {value.split()[-1] for value in headers.values()}
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "[hidden]")
    return text
