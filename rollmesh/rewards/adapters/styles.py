"""Calls a function as the system that it was written for would. It runs in a reward process."""

import argparse
import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollmesh.rewards.adapters.slime_types import provide_slime_types
from rollmesh.rewards.registry import BUILT_INS
from rollmesh.rewards.results import Score, read_group_result, read_result
from rollmesh.rewards.types import RewardSample, SampleContext


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    style: str
    mode: str
    kwargs: dict[str, Any]
    key: str

    @property
    def is_group(self) -> bool:
        return self.mode == "group"


class Arguments(NamedTuple):
    positional: Sequence[Any]
    # What the convention passes by name. A function gets those that it takes.
    offered: dict[str, Any]
    # What it must take.
    required: dict[str, Any]


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that rewards read. The class itself needs torch."""

    global_step: int
    max_steps: int


class Answer(NamedTuple):
    sample: RewardSample
    context: SampleContext
    # What the function logs about this sample, beside its result.
    extras: dict[str, Any]


def score_with(
    call: Call,
    samples: Sequence[RewardSample],
    contexts: Sequence[SampleContext],
    loop: asyncio.AbstractEventLoop,
) -> list[Score]:
    answers = [Answer(*pair, {}) for pair in zip(samples, contexts, strict=True)]
    positional, named = arguments_for(call, answers)
    result = call.function(*positional, **named)
    if inspect.isawaitable(result):
        result = loop.run_until_complete(_awaited(result))
    if call.is_group or call.style == "trl":
        scores = read_group_result(result, call.key, len(answers))
    else:
        scores = [read_result(result, call.key)]
    return [score.with_extras(answer.extras) for score, answer in zip(scores, answers, strict=True)]


def arguments_for(call: Call, answers: Sequence[Answer]) -> tuple[Sequence[Any], dict[str, Any]]:
    positional, offered, required = _STYLES[call.style](call, answers)
    if offered:
        parameters = inspect.signature(call.function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        filled = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        offered = {
            name: value
            for name, value in offered.items()
            if (takes_any or name in parameters) and name not in filled[: len(positional)]
        }
    return positional, offered | required


def _native(call: Call, answers: Sequence[Answer]) -> Arguments:
    first = answers[0]
    if call.function in BUILT_INS.values():
        return Arguments([first.sample, first.context], {}, call.kwargs)
    samples = [answer.sample for answer in answers]
    return Arguments([samples if call.is_group else first.sample], {}, call.kwargs)


def _trl(call: Call, answers: Sequence[Answer]) -> Arguments:
    def log_extra(column: str, values: Sequence[Any]) -> None:
        for answer, value in zip(answers, values, strict=True):
            answer.extras[column] = value

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [value] * len(answers))

    def completion(answer: Answer) -> Any:
        text = answer.context.plain_response
        is_chat = not isinstance(answer.sample.prompt, str)
        if is_chat and (start := answer.context.prompt_message_count):
            return answer.sample.messages[start:]
        return [{"role": "assistant", "content": text}] if is_chat else text

    rows = [_columns(answer) for answer in answers]
    names = dict.fromkeys(
        name for row in rows for name in row if name not in ("prompt", "completion")
    )
    offered = {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [answer.sample.prompt for answer in answers],
        "completions": [completion(answer) for answer in answers],
        "completion_ids": [answer.sample.token_ids for answer in answers],
        "trainer_state": TrainerState(answers[0].context.step, answers[0].context.steps),
        "log_extra": log_extra,
        "log_metric": log_metric,
    }
    return Arguments([], offered, call.kwargs)


def _verl(call: Call, answers: Sequence[Answer]) -> Arguments:
    rows = [
        {
            "data_source": sample.metadata.get("data_source", context.source),
            "solution_str": context.plain_response,
            "ground_truth": sample.label,
            "extra_info": _table(sample.metadata.get("extra_info"))
            | {"num_turns": _turns(sample, context), "rollout_reward_scores": {}},
        }
        for sample, context, _ in answers
    ]
    batch = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
    return Arguments([], batch if call.is_group else rows[0], call.kwargs)


def _turns(sample: RewardSample, context: SampleContext) -> int:
    """verl counts the prompt as one turn, each reply as another, and so the results between two."""
    later = sample.messages[context.prompt_message_count or -1 :]
    return 2 * max(1, sum(message["role"] == "assistant" for message in later))


def _slime(call: Call, answers: Sequence[Answer]) -> Arguments:
    first = answers[0].context
    settings = {
        "hf_checkpoint": first.model,
        "n_samples_per_prompt": first.group_size,
        "rollout_max_response_len": first.max_new_tokens,
        "num_rollout": first.steps,
        "group_rm": call.is_group,
        "reward_key": call.key,
    }
    samples = [_slime_sample(answer) for answer in answers]
    args = argparse.Namespace(**settings | call.kwargs)
    return Arguments([args, samples if call.is_group else samples[0]], call.kwargs, {})


def _slime_sample(answer: Answer) -> Any:
    sample, context, _ = answer
    kind = provide_slime_types().Sample
    metadata = _table(sample.metadata.get("metadata", sample.metadata))
    if tools := sample.metadata.get("tools"):
        metadata["tools"] = json.loads(tools) if isinstance(tools, str) else tools
    return kind(
        group_index=context.slot,
        index=context.slot * context.group_size + context.index,
        prompt=context.rendered_prompt,
        tokens=context.prompt_ids + sample.token_ids,
        response=context.raw_response,
        response_length=len(sample.token_ids),
        label=sample.label,
        loss_mask=[1] * len(sample.token_ids),
        status=kind.Status.TRUNCATED if sample.finish_reason == "length" else kind.Status.COMPLETED,
        metadata=metadata,
    )


def _areal(call: Call, answers: Sequence[Answer]) -> Arguments:
    (answer,) = answers
    sample, context, _ = answer
    positional = context.rendered_prompt, context.raw_response, context.prompt_ids, sample.token_ids
    return Arguments(positional, _columns(answer), call.kwargs)


_STYLES = {"native": _native, "trl": _trl, "verl": _verl, "slime": _slime, "areal": _areal}


def _columns(answer: Answer) -> dict[str, Any]:
    """The row as its file holds it. A column that holds a nested key is in the metadata."""
    sample, context, _ = answer
    taken_out = {context.prompt_column: sample.prompt, context.label_column: sample.label}
    return {
        name: value
        for name, value in taken_out.items()
        if name and name.partition(".")[0] not in sample.metadata
    } | sample.metadata


def _table(cell: Any) -> dict[str, Any]:
    """A column of objects, which may be null, or JSON text in a CSV file."""
    return dict(json.loads(cell) if cell and isinstance(cell, str) else cell or {})


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
