"""The ids of an episode. What was sampled is kept and appended to, never rebuilt from text."""

from dataclasses import dataclass, field
from typing import Any

from rollmesh.data.chat.messages import Message, is_prefill
from rollmesh.data.example import Messages
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.utils.json import to_json
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.openai_api.chat_template import Template
from rollmesh_rollout.sample_builder import SampleBuilder


@dataclass(eq=False)
class Row:
    """One sequence to train on. Only whole turns are added, so its arrays always line up."""

    prompt_length: int
    draft: SampleBuilder
    ids: list[int] = field(default_factory=list)
    # While a turn is being sampled onto its end.
    is_taken: bool = False


@dataclass(frozen=True, eq=False)
class Turn:
    row: Row
    # The length of the row when this turn ended.
    end: int
    template: Template
    # All that the model has seen and written, with this turn's reply last.
    messages: Messages
    text: str
    # The place among the messages of the first reply that was sampled.
    first_reply: int


@dataclass(frozen=True)
class Context:
    """What the model is to continue."""

    parent: Turn | None
    template: Template
    messages: Messages
    ids: list[int]
    ends_in_open_reasoning: bool

    @classmethod
    def of(cls, parent: Turn | None, template: Template, new: Messages, opening: str) -> "Context":
        """`new` follows the parent's reply, and `opening` begins the next one."""
        if parent is None:
            messages, kept = new, []
            text = template.render(messages)
        else:
            messages, kept = [*parent.messages, *new], parent.row.ids[: parent.end]
            text = template.after_reply(messages, len(parent.messages) - 1, kept[-1])
        is_thinking = text.rstrip().endswith("<think>") or _stops_in_reasoning(messages[-1], text)
        if is_thinking and opening:
            # A call cannot begin inside the reasoning.
            text, is_thinking = f"{text}\n</think>\n\n", False
        encode = template.encode_piece if parent else template.tokenizer.encode
        return cls(parent, template, messages, kept + encode(text + opening), is_thinking)


class Trajectory:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Each row's last turn, with the newest last.
        self._last_turns: dict[Row, Turn] = {}
        # The turns that the agent was given, each with the conversation as the agent holds it.
        self._given: dict[Turn, list[Any]] = {}

    def find(self, messages: Messages, template: Template) -> tuple[Turn | None, Messages]:
        """The latest of the longest turns that these messages continue, and what they add."""
        # A last message of the assistant's is to be continued, even if it was sampled.
        gist = [_gist(message) for message in messages[: -1 if is_prefill(messages[-1]) else None]]
        fitting = [
            (len(held), _is_echo(messages[len(held) - 1], turn.messages[-1]), age, turn)
            for age, (turn, held) in enumerate(self._given.items())
            if held == gist[: len(held)] and turn.template == template
        ]
        length, _, _, found = max(fitting, default=(0, False, 0, None))
        return found, messages[length:]

    def remember(self, turn: Turn, continued: Turn | None, added: Messages) -> None:
        """Each call repeats the whole history, of which only the first copy is kept."""
        earlier = self._given[continued] if continued else []
        self._given[turn] = earlier + [_gist(m) for m in (*added, turn.messages[-1])]

    def row_for(self, context: Context) -> Row:
        """The parent's row if that still ends with the parent. Otherwise the history forks.

        A fork has the earlier turns as its prompt, so no token is trained twice.
        """
        parent = context.parent
        if parent and parent.end == len(parent.row.ids) and not parent.row.is_taken:
            return parent.row
        return Row(len(context.ids), SampleBuilder(self._tokenizer))

    def add(
        self, row: Row, context: Context, chunks: list[Chunk], reply: dict[str, Any], text: str
    ) -> Turn:
        row.draft.insert(context.ids[max(len(row.ids), row.prompt_length) :])
        row.ids += context.ids[len(row.ids) :]
        for chunk in chunks:
            row.draft.extend(chunk)
            row.ids += chunk.token_ids
        self._last_turns.pop(row, None)
        first = context.parent.first_reply if context.parent else len(context.messages)
        turn = Turn(row, len(row.ids), context.template, [*context.messages, reply], text, first)
        self._last_turns[row] = turn
        return turn

    def to_samples(self, temperature: float) -> list[pb.Sample]:
        """Call it once. The row with the episode's last turn comes last."""
        samples = []
        for row, turn in self._last_turns.items():
            sample = row.draft.to_sample(temperature)
            sample.text, sample.messages_json = turn.text, to_json(turn.messages)
            sample.prompt_message_count = turn.first_reply
            sample.prompt_token_ids.extend(row.ids[: row.prompt_length])
            samples.append(sample)
        return samples


def _stops_in_reasoning(last: Message, text: str) -> bool:
    """Whether the message that is continued has opened a block of reasoning, and left it open."""
    has_reasoning = "<think>" in last["content"] or "reasoning_content" in last
    return is_prefill(last) and has_reasoning and text.rfind("<think>") > text.rfind("</think>")


def _is_echo(sent: dict[str, Any], reply: dict[str, Any]) -> bool:
    """Tells replies apart that read the same, by the ids of their calls or by their reasoning."""
    if calls := reply.get("tool_calls"):
        return bool(calls[0]["id"] == sent["tool_calls"][0].get("id"))
    return bool(sent.get("reasoning_content", "") == reply.get("reasoning_content", ""))


def _gist(message: dict[str, Any]) -> Any:
    """Without what clients drop or respell when they send a reply back."""
    if message["role"] != "assistant":
        return message
    return message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]
