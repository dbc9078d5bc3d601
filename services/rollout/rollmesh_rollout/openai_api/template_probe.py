"""Probes what a chat template does with tools, by rendering. Its source would mislead."""

from dataclasses import dataclass
from functools import lru_cache

from rollmesh.data.chat.messages import tool_call
from rollmesh.data.example import Messages
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InvalidArgument
from rollmesh_rollout.openai_api.tool_parsers import ToolCall, ToolFormat

_CALL = ToolCall("trial_tool", {"key": "trial_value"})
_QUESTION, _RESULT = "trial_question", "trial_result"
_KEY = {"type": "string", "description": "A key."}
_SCHEMA = {"type": "object", "properties": {"key": _KEY}, "required": ["key"]}
_FUNCTION = {"name": _CALL.name, "description": "A tool.", "parameters": _SCHEMA}


@dataclass(frozen=True)
class ToolSupport:
    """What a template renders itself. Calls in a format other than the session's do not count."""

    lists_tools: bool
    writes_calls: bool
    writes_parallel_calls: bool


@lru_cache(maxsize=16)
def probe_tool_support(tokenizer: Tokenizer, tool_format: ToolFormat) -> ToolSupport:
    """Render a tool, and one and two calls of it, and see what can be read back."""

    def render(later: Messages) -> str:
        tools = [{"type": "function", "function": _FUNCTION}]
        try:
            return tokenizer.chat_template.apply(
                [{"role": "user", "content": _QUESTION}, *later], {"tools": tools}, True
            )
        except InvalidArgument:
            return ""

    def writes(count: int) -> bool:
        ids = [f"{index:09d}" for index in range(count)]
        # A template may write only the first call, so it is the last that is looked for.
        calls = [tool_call(each, _CALL.name, {"key": "other"}) for each in ids[:-1]]
        calls.append(tool_call(ids[-1], _CALL.name, _CALL.arguments))
        results = [{"role": "tool", "tool_call_id": each, "content": _RESULT} for each in ids]
        text = render([{"role": "assistant", "content": "", "tool_calls": calls}, *results])
        reply, has_result, _ = text.partition(_QUESTION)[2].partition(_RESULT)
        # Where the role's header ends and the reply begins is not known.
        tails = (reply[start:] for start in range(len(reply)))
        return bool(has_result) and any(
            _CALL in tool_format.parse(tail, {_CALL.name: _SCHEMA})[1] for tail in tails
        )

    with_tools, writes_calls = render([]), writes(1)
    shows_format = bool(tool_format.call_end) and tool_format.call_end in with_tools
    return ToolSupport(
        lists_tools=_CALL.name in with_tools and (writes_calls or shows_format),
        writes_calls=writes_calls,
        writes_parallel_calls=writes(2),
    )
