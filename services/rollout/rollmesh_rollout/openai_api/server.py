"""The HTTP server of a worker's sessions. It listens on loopback only."""

import json
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from rollmesh.limits import MAX_REQUEST_BYTES
from rollmesh_rollout.openai_api.request import ApiError
from rollmesh_rollout.openai_api.response import completion, completion_chunks
from rollmesh_rollout.openai_api.session import Session

log = logging.getLogger(__name__)

_BACKLOG = 4096


class SessionServer:
    """Serves each open session under a URL and a key of its own."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._address = ""
        self._sessions: dict[str, tuple[str, Session]] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Listen on a free port while the block runs."""
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_errors_as_json])
        app.router.add_post("/{episode}/v1/chat/completions", self._chat)
        app.router.add_get("/{episode}/v1/models", self._models)
        app.router.add_get("/{episode}/v1/models/{name:.+}", self._models)
        # A call whose client has gone is cancelled, and frees the engine.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self._address = f"http://127.0.0.1:{listener.getsockname()[1]}"
                await web.SockSite(runner, listener.dup(), backlog=_BACKLOG).start()
            yield
        finally:
            await runner.cleanup()

    @contextmanager
    def open(self, session: Session) -> Iterator[tuple[str, str]]:
        """Yield the session's base URL and key, which work until the block ends."""
        episode, key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
        self._sessions[episode] = key, session
        try:
            yield f"{self._address}/{episode}/v1", key
        finally:
            del self._sessions[episode]
            session.close()

    def _session(self, request: web.Request) -> Session:
        key, session = self._sessions.get(request.match_info["episode"], ("", None))
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if session is None or not secrets.compare_digest(given, f"Bearer {key}".encode()):
            cause = "the key is not that of this episode, or the episode is over"
            raise ApiError(cause, status=401, code="invalid_api_key")
        return session

    async def _chat(self, request: web.Request) -> web.Response:
        chat, choices = await self._session(request).complete(await request.read())
        if not chat.stream:
            return web.json_response(completion(chat, choices))
        events = (*map(json.dumps, completion_chunks(chat, choices)), "[DONE]")
        text = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")

    async def _models(self, request: web.Request) -> web.Response:
        self._session(request)
        name = request.match_info.get("name")
        model = {"id": name or self._model, "object": "model", "created": 0, "owned_by": "rollmesh"}
        return web.json_response(model if name else {"object": "list", "data": [model]})


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as refusal:
        error = refusal
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(f"the body has more than {MAX_REQUEST_BYTES} bytes", status=413)
    except web.HTTPException as refusal:
        offer = "a session serves POST /chat/completions and GET /models"
        error = ApiError(f"{refusal.reason}: {offer}", status=refusal.status)
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    body = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    # No error here passes by itself.
    headers = {"x-should-retry": "false"}
    return web.json_response({"error": body}, status=error.status, headers=headers)
