"""Turns messages into ids: a whole conversation, or only what follows a sampled reply."""

import secrets
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rollmesh.data.chat.messages import is_prefill
from rollmesh.data.chat.repairs import SYSTEM_ROLES, no_system_message
from rollmesh.data.example import Messages
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InvalidArgument
from rollmesh_rollout.openai_api.template_probe import probe_tool_support
from rollmesh_rollout.openai_api.tool_parsers import ToolFormat


@dataclass(frozen=True)
class SessionTemplate:
    """The model's chat template, with the tools and variables of one call."""

    tokenizer: Tokenizer
    tool_format: ToolFormat
    tools: list[dict[str, Any]]
    variables: dict[str, Any]

    def render(self, messages: Messages, *, continues: bool = True) -> str:
        """Render messages. Tools that the template cannot show are written as plain text."""
        support, tools = probe_tool_support(self.tokenizer, self.tool_format), self.tools
        if not support.writes_calls:
            messages = self.tool_format.as_plain_turns(messages)
        elif not support.writes_parallel_calls:
            messages = [single for message in messages for single in _one_call_each(message)]
        if tools and not support.lists_tools:
            messages, tools = self.tool_format.describe(tools, messages), []
        variables = self.variables | ({"tools": tools} if tools else {})
        return self.tokenizer.chat_template.render(messages, variables, continues=continues)

    def after_reply(self, messages: Messages, index: int, last_id: int) -> str:
        """What the template puts behind the reply `messages[index]`, whose last id is given.

        The reply itself is never compared, so a template may rewrite it, or drop its reasoning.
        """
        mark, reply = secrets.token_hex(16), messages[index]
        earlier = [
            _emptied(message)
            for message, following in pairwise(messages[: index + 1])
            # A message that was continued is one turn with its continuation.
            if not (is_prefill(message) and following["role"] == "assistant")
        ]

        def after_mark(placeholder: dict[str, Any], later: Messages) -> str:
            whole = self.render([*earlier, placeholder, *later], continues=bool(later))
            _, found, text = whole.rpartition(mark)
            return text if found else ""

        ends = [text for end in self.tokenizer.end_token_ids if (text := self._text_of(end))]
        later, text = messages[index + 1 :], ""
        if calls := reply.get("tool_calls"):
            # A template may need the calls to write their results.
            last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"a": mark}}}
            placeholder = _emptied(reply) | {"tool_calls": [*calls[:-1], last]}
            text = after_mark(placeholder, later)
            text = text[min((text.index(end) for end in ends if end in text), default=len(text)) :]
        if not text:
            placeholder = {"role": "assistant", "content": mark}
            text = after_mark(placeholder, later)
        if not text:
            raise InvalidArgument("the chat template leaves out the assistant's messages")

        if any(m["role"] in SYSTEM_ROLES and m["content"].strip() not in text for m in later):
            # The template moves it to the start, which the model has read already.
            as_users = [*messages[: index + 1], *no_system_message(later)]
            return self.after_reply(as_users, index, last_id)

        sampled = self._text_of(last_id)
        if last_id in self.tokenizer.end_token_ids:
            for end in ends:
                # Another end token stands for the template's, unless that one opens the next role.
                if text.lstrip().startswith(end) and (
                    end == sampled or end in after_mark(placeholder, [])
                ):
                    return text.lstrip().removeprefix(end)
        elif sampled.strip() and self.tokenizer.is_added(last_id):
            return text.removeprefix(sampled)
        return text

    def encode_suffix(self, text: str) -> list[int]:
        """Encode text that continues a sequence, so that it gets no BOS and no leading space."""
        anchor = self._text_of(min(self.tokenizer.end_token_ids, default=-1))
        return self.tokenizer.encode(anchor + text)[len(self.tokenizer.encode(anchor)) :]

    def _text_of(self, token: int) -> str:
        return self.tokenizer.decode([token])


def _emptied(message: dict[str, Any]) -> dict[str, Any]:
    """The message without its text, since a template may refuse what a model wrote."""
    if message["role"] != "assistant":
        return message
    if calls := message.get("tool_calls"):
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": "assistant", "content": "."}


def _one_call_each(message: dict[str, Any]) -> Messages:
    """Split a message into one for each call. The results stay behind the last."""
    if not (calls := message.get("tool_calls")):
        return [message]
    later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later]
