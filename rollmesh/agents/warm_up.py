"""Does once, before the forks, what the `openai` package would do on each episode's first call."""

import asyncio
import importlib
import json
import logging
import sys
from typing import Any

log = logging.getLogger(__name__)

_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_MESSAGE = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_COMPLETION = {
    "choices": [{"index": 0, "message": _MESSAGE, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
}


def warm_up() -> None:
    """The package imports modules and builds its types lazily, which takes most of a second."""
    if "openai" in sys.modules:
        try:
            asyncio.run(_call_a_stand_in(importlib.import_module("openai")))
        except Exception as error:  # noqa: BLE001 - the agent still works, only more slowly
            log.warning("the openai package could not be warmed up: %r", error)


async def _call_a_stand_in(openai: Any) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        body = json.dumps(_COMPLETION)
        head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        await reader.read()
        writer.close()
        answered.set()

    answered = asyncio.Event()
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            tools = [{"type": "function", "function": {"name": "f"}}]
            reply = await client.chat.completions.create(
                model="", messages=[{"role": "user", "content": ""}, _MESSAGE], tools=tools
            )
            reply.choices[0].message.model_dump()
        await answered.wait()
