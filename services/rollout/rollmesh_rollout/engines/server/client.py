"""SGLang's HTTP API."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

import aiohttp

from rollmesh.errors import InputError, Internal, InvalidArgument, first_line
from rollmesh.rpc.credentials import ENGINE_KEY_VARIABLE


class ServerFailed(Exception):
    """The server is gone, or is in a state that we do not know."""


class Api:
    def __init__(self, url: str, key: str, timeout_s: float) -> None:
        self.url = url.rstrip("/")
        self._timeout = aiohttp.ClientTimeout(total=timeout_s)
        # aiohttp ignores http_proxy unless told otherwise. A connection that the server has just
        # closed for idleness would look like its death, so we drop ours sooner.
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def get(self, path: str) -> Any:
        async with self._request("GET", path, timeout=self._timeout) as reply:
            return await _checked(path, reply)

    async def post(self, path: str, **body: Any) -> None:
        async with self._request("POST", path, json=body, timeout=self._timeout) as reply:
            await _checked(path, reply)

    async def generate(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        async with self._request("POST", "generate", json=body | {"stream": True}) as reply:
            if reply.status != 200:
                raise _refusal(reply.status, await reply.text())
            # An event with routed experts can have many megabytes, so it is split only once.
            unfinished = bytearray()
            async for data in reply.content.iter_any():
                unfinished += data
                if b"\n" not in data:
                    continue
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield _event(json.loads(line.removeprefix(b"data: ")))

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(
                method, f"{self.url}/{path}", allow_redirects=False, **options
            ) as reply:
                if reply.status in (401, 403):
                    raise InputError(
                        f"SGLang at {self.url} refuses /{path}: start it with --admin-api-key, "
                        f"and give the worker that key in {ENGINE_KEY_VARIABLE}"
                    )
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerFailed(f"/{path} failed: {first_line(error)}") from error


async def _checked(path: str, reply: aiohttp.ClientResponse) -> Any:
    text = await reply.text()
    try:
        content = json.loads(text or "null")
    except ValueError:
        raise ServerFailed(f"/{path} answered {reply.status}, and no JSON: {text[:200]}") from None
    if reply.status != 200 or (isinstance(content, dict) and content.get("success") is False):
        raise ServerFailed(f"/{path} answered {reply.status}: {text[:500]}")
    return content


def _event(event: dict[str, Any]) -> dict[str, Any]:
    """A stream's errors arrive inside its HTTP 200."""
    if error := event.get("error"):
        raise _refusal(error.get("code"), error.get("message"))
    ending = event["meta_info"].get("finish_reason") or {}
    if ending.get("type") == "abort" and ending.get("status_code"):
        raise _refusal(ending["status_code"], ending.get("message"))
    return event


def _refusal(status: object, message: object) -> Exception:
    kind = InvalidArgument if status == 400 else Internal
    return kind(f"SGLang refused the request: {str(message)[:1000]}")
