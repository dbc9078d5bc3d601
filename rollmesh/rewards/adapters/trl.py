"""TRL's convention: keyword arguments, each a list with an item for every sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollmesh.rewards.adapters.base import Adapter, Arguments, LoadedReward, RewardInput


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that rewards read. That class needs torch."""

    global_step: int
    max_steps: int


def _arguments(reward: LoadedReward, inputs: Sequence[RewardInput]) -> Arguments:
    def log_extra(column: str, values: Sequence[Any]) -> None:
        for each, value in zip(inputs, values, strict=True):
            each.extras[column] = value

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [value] * len(inputs))

    rows = [each.columns() for each in inputs]
    names = dict.fromkeys(
        name for row in rows for name in row if name not in ("prompt", "completion")
    )
    optional = {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [each.sample.prompt for each in inputs],
        "completions": [_completion(each) for each in inputs],
        "completion_ids": [each.sample.token_ids for each in inputs],
        "trainer_state": TrainerState(inputs[0].context.step, inputs[0].context.steps),
        "log_extra": log_extra,
        "log_metric": log_metric,
    }
    return Arguments([], optional, reward.kwargs)


def _completion(given: RewardInput) -> Any:
    text = given.context.plain_response
    is_chat = not isinstance(given.sample.prompt, str)
    if is_chat and (start := given.context.prompt_message_count):
        return given.sample.messages[start:]
    return [{"role": "assistant", "content": text}] if is_chat else text


ADAPTER = Adapter(
    _arguments,
    "prompts=..., completions=..., **columns",
    # TRL calls a function on a batch, and the function may compare the batch's members.
    modes=("group", "per_sample"),
    always_batched=True,
    takes_columns=True,
    needs_label=False,
)
