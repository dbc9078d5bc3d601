"""Parses a sampled turn into a message, and puts that in the shapes of OpenAI's responses."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollmesh.data.chat.messages import Message, tool_call
from rollmesh.utils.json import to_json
from rollmesh_rollout.openai_api.request import ChatRequest
from rollmesh_rollout.openai_api.tool_parsers import ToolCall

# Splits a reply's text into its content and its calls.
ParseCalls = Callable[[str], tuple[str, list[ToolCall]]]


@dataclass(frozen=True)
class Choice:
    """One of the `n` results of a chat completion."""

    message: Message
    finish_reason: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # Each sampled token's text and log-probability, if the call asked for them.
    logprobs: Sequence[tuple[str, float]] = ()


def read_reply(
    text: str, request: ChatRequest, parse: ParseCalls, *, is_thinking: bool, is_cut: bool
) -> tuple[Message, list[Message]]:
    """The message, and an error as the result of each of its calls if one cannot be made.

    `is_thinking` says that the template has opened a block of reasoning.
    """
    message: Message = {"role": "assistant", "content": text}
    if is_thinking or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        message |= {"content": text.lstrip(), "reasoning_content": reasoning.strip()}
    if not request.tools or request.tool_choice == "none":
        return message, []

    content, calls = parse(text)
    names = list(dict.fromkeys(tool["function"]["name"] for tool in request.tools))
    problems = [_problem(call, names) for call in calls]
    if not calls or (is_cut and any(problems)):
        return message, []
    # Mistral's templates take only ids of nine letters and digits.
    tool_calls = [tool_call(secrets.token_hex(5)[:9], call.name, call.arguments) for call in calls]
    if not any(problems):
        return message | {"content": content.strip(), "tool_calls": tool_calls}, []
    not_made = "the call was not made, since another in the same turn is wrong"
    errors = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Error: {problem or not_made}"}
        for call, problem in zip(tool_calls, problems, strict=True)
    ]
    return message | {"tool_calls": tool_calls}, errors


def _problem(call: ToolCall, names: list[str]) -> str:
    if call.problem or call.name in names:
        return call.problem
    return f"there is no tool {to_json(call.name[:100])}; there are: {', '.join(names)}"


def as_openai(message: Message) -> Message:
    """A message as OpenAI sends it, with each call's arguments as a JSON string."""
    if "tool_calls" not in message:
        return message
    calls = [
        tool_call(call["id"], call["function"]["name"], to_json(call["function"]["arguments"]))
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def completion(request: ChatRequest, choices: list[Choice]) -> dict[str, Any]:
    """The body of a chat completion."""
    listed = [
        {"index": index, "message": as_openai(choice.message), **_ending(request, choice)}
        for index, choice in enumerate(choices)
    ]
    return _envelope(request, "chat.completion") | {"choices": listed, "usage": _usage(choices)}


def completion_chunks(request: ChatRequest, choices: list[Choice]) -> Iterator[dict[str, Any]]:
    """The events of a streamed chat completion."""
    envelope = _envelope(request, "chat.completion.chunk")
    for index, choice in enumerate(choices):
        message = dict(as_openai(choice.message))
        calls = enumerate(message.pop("tool_calls", ()))
        for delta in (message, *({"tool_calls": [{"index": i, **call}]} for i, call in calls)):
            yield envelope | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield envelope | {"choices": [{"index": index, "delta": {}, **_ending(request, choice)}]}
    if request.streams_usage:
        yield envelope | {"choices": [], "usage": _usage(choices)}


def _envelope(request: ChatRequest, kind: str) -> dict[str, Any]:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": request.model}


def _ending(request: ChatRequest, choice: Choice) -> dict[str, Any]:
    tokens: list[dict[str, Any]] = [
        {"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []}
        for text, logprob in choice.logprobs
    ]
    logprobs = {"content": tokens} if request.wants_logprobs else None
    return {"finish_reason": choice.finish_reason, "logprobs": logprobs}


def _usage(choices: list[Choice]) -> dict[str, int]:
    prompt = max(choice.prompt_tokens for choice in choices)
    sampled = sum(choice.completion_tokens for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
