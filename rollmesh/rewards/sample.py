"""What a reward function is given."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class RewardSample:
    """One answer to score.

    Attributes:
        prompt: The prompt as the data holds it: a string or a message list.
        response: The answer's text, without the model's end token.
        messages: The conversation as the model saw it, with the answer as its last message.
        label: The row's label, which is any JSON value.
        metadata: The row's other columns.
        token_ids: The ids of all that follows the prompt.
        finish_reason: "length" when the answer was cut off at `max_new_tokens`.
    """

    prompt: str | list[dict[str, Any]]
    response: str
    messages: list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
