"""What a reward function is given."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True)
class RewardSample:
    """One answer to score.

    Attributes:
        prompt: The prompt as the data holds it: a string or a message list.
        response: The answer's text, without the model's end token. Of an episode, its last reply.
        messages: The conversation as the model saw it, with the answer as its last message.
        label: The row's label, which is any JSON value.
        metadata: The row's other columns.
        token_ids: The ids of all that follows the prompt.
        finish_reason: "length" when the answer was cut off at `max_new_tokens`, or the
            episode reached a limit.
    """

    prompt: str | list[dict[str, Any]]
    response: str
    messages: list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class SampleContext:
    """What other systems' conventions, and some built-ins, need beyond a `RewardSample`."""

    rendered_prompt: str
    prompt_ids: list[int]
    # The answer without any special token, and with all of them, the end token included.
    plain_response: str
    raw_response: str
    prompt_column: str = "prompt"
    label_column: str = "label"
    source: str = ""
    # The sample's place in its group, and the group's slot.
    index: int = 0
    slot: int = 0
    group_size: int = 1
    max_new_tokens: int | None = None
    step: int = 0
    steps: int = 0
    model: str = ""
    # In an agent's episode, the messages before the first reply that was sampled.
    prompt_message_count: int | None = None
    # The stop strings, with the text of a stop token, and the special tokens in the answer.
    stop: list[str] = field(default_factory=list)
    special_tokens: list[str] = field(default_factory=list)
    # The number of tokens that the model sampled in each turn. Empty where that is not known.
    turn_lengths: list[int] = field(default_factory=list)

    @classmethod
    def without_model(cls, sample: RewardSample, index: int = 0) -> Self:
        """For a text that no model sampled."""
        prompt = sample.prompt
        if not isinstance(prompt, str):
            prompt = "\n".join(str(message.get("content", "")) for message in prompt)
        return cls(prompt, [], sample.response, sample.response, index=index)
