"""Turns messages into ids: a whole conversation, or only what follows a sampled reply."""

import secrets
from dataclasses import dataclass
from typing import Any

from rollmesh.data.rows import Messages
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InvalidArgument
from rollmesh.jsontext import to_json
from rollmesh_rollout.sessions.abilities import abilities_of
from rollmesh_rollout.sessions.tool_formats import Call, ToolFormat


@dataclass(frozen=True)
class Template:
    """The model's chat template, as one call uses it."""

    tokenizer: Tokenizer
    tool_format: ToolFormat
    tools: list[dict[str, Any]]
    variables: dict[str, Any]

    def render(self, messages: Messages) -> str:
        can, tools = abilities_of(self.tokenizer, self.tool_format), self.tools
        if not can.write_calls:
            messages = self._as_plain_turns(messages)
        elif not can.write_parallel_calls:
            messages = [single for message in messages for single in _one_call_each(message)]
        if tools and not can.list_tools:
            messages, tools = self._with_tools_described(messages), []
        return self.tokenizer.render(messages, self.variables | ({"tools": tools} if tools else {}))

    def after_reply(self, messages: Messages, place: int, last_id: int) -> str:
        """What the template puts behind the reply `messages[place]`, whose last id is given.

        The reply itself is never compared, so a template may rewrite it, or drop its reasoning.
        """
        mark, reply = secrets.token_hex(16), messages[place]
        earlier = [_emptied(message) for message in messages[:place]]

        def behind_mark(stand_in: dict[str, Any], later: Messages) -> str:
            _, found, text = self.render([*earlier, stand_in, *later]).rpartition(mark)
            return text if found else ""

        ends = [text for end in self.tokenizer.end_token_ids if (text := self._text_of(end))]
        later, text = messages[place + 1 :], ""
        if calls := reply.get("tool_calls"):
            # A template may need the calls to write their results.
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"a": mark}}}
            stand_in = _emptied(reply) | {"tool_calls": [*calls[:-1], last]}
            text = behind_mark(stand_in, later)
            text = text[min((text.index(end) for end in ends if end in text), default=len(text)) :]
        if not text:
            stand_in = {"role": "assistant", "content": mark}
            text = behind_mark(stand_in, later)
        if not text:
            raise InvalidArgument("the chat template leaves out the assistant's messages")

        sampled = self._text_of(last_id)
        if last_id in self.tokenizer.end_token_ids:
            for end in ends:
                # Another end token stands for the template's, unless that one opens the next role.
                if text.lstrip().startswith(end) and (
                    end == sampled or end in behind_mark(stand_in, [])
                ):
                    return text.lstrip().removeprefix(end)
        elif sampled.strip() and self.tokenizer.is_added(last_id):
            return text.removeprefix(sampled)
        return text

    def encode_piece(self, text: str) -> list[int]:
        """Behind a special token, so that it gets neither a BOS nor a leading space."""
        anchor = self._text_of(min(self.tokenizer.end_token_ids, default=-1))
        return self.tokenizer.encode(anchor + text)[len(self.tokenizer.encode(anchor)) :]

    def _text_of(self, token: int) -> str:
        return self.tokenizer.decode([token])

    def _as_plain_turns(self, messages: Messages) -> Messages:
        """Calls are text, and results are the user's turn."""
        plain: Messages = []
        tags, follows_result = self.tool_format, False
        for message in messages:
            role, text = message["role"], message["content"]
            if role == "tool":
                text = "\n".join(filter(None, (tags.result_start, text, tags.result_end)))
                if follows_result:
                    text = f"{plain.pop()['content']}\n{text}"
                message = {"role": "user", "content": text}
            elif calls := message.get("tool_calls"):
                written = tags.write([Call(**call["function"]) for call in calls])
                message = {"role": role, "content": f"{text}\n{written}" if text else written}
            plain.append(message)
            follows_result = role == "tool"
        return plain

    def _with_tools_described(self, messages: Messages) -> Messages:
        listing = "\n".join(to_json(tool["function"]) for tool in self.tools)
        example = self.tool_format.write([Call("NAME", {"KEY": "VALUE"})])
        text = f"You have these tools:\n{listing}\nTo call one, write:\n{example}"
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _emptied(message: dict[str, Any]) -> dict[str, Any]:
    """A template may refuse what a model wrote, such as nothing at all."""
    if message["role"] != "assistant":
        return message
    if calls := message.get("tool_calls"):
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": "assistant", "content": "."}


def _one_call_each(message: dict[str, Any]) -> Messages:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
