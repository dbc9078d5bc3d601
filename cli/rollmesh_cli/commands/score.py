"""`rollmesh score`: a reward on a file of answers, with no model."""

import asyncio
import itertools
import json
import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.readers.encoding import read_text
from rollmesh.errors import InputError, RunError
from rollmesh.plugins import subprocess
from rollmesh.rewards.pool import RewardPool
from rollmesh.rewards.results import Score
from rollmesh.rewards.types import RewardSample, SampleContext
from rollmesh.runs.large_values import LargeValues
from rollmesh.utils.aio import cancel
from rollmesh.utils.json import parse_json
from rollmesh_cli.ui.terminal import printable

# What a line of a run's samples says about the answer, and not about its row.
_OWN_KEYS = ("response", "label", "prompt", "metadata", "token_ids", "finish_reason")


@dataclass(frozen=True)
class _Answer:
    line: int
    sample: RewardSample
    # Of an agent's episode: the messages before the model's first reply.
    prompt_message_count: int | None


@contextmanager
def showing_prints() -> Iterator[None]:
    """What users' code prints goes to stderr, since a command has no log for it."""
    handler, level = logging.StreamHandler(), subprocess.log.level
    subprocess.log.addHandler(handler)
    subprocess.log.setLevel(logging.INFO)
    try:
        yield
    finally:
        subprocess.log.removeHandler(handler)
        subprocess.log.setLevel(level)


def reward_from_flags(function: str, flags: dict[str, Any]) -> RewardSection:
    """`flags` has keys of `[reward]`, with None for one that was not given."""
    table = {"function": function} | {k: v for k, v in flags.items() if v is not None}
    try:
        return RewardSection.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag}: {problem['msg']}") from None


def parse_table(text: str | None, flag: str) -> dict[str, Any] | None:
    try:
        table = None if text is None else parse_json(text)
    except ValueError as error:
        raise InputError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(table, dict | None):
        raise InputError(f'{flag} takes a JSON object, such as {{"name": "value"}}')
    return table


async def score_file(reward: RewardSection, path: Path, label_column: str) -> None:
    """Prints a line for each answer, in the file's order."""
    with showing_prints():
        await _score_answers(reward, list(_read_answers(path)), path, label_column)


async def _score_answers(
    reward: RewardSection, answers: list[_Answer], path: Path, label_column: str
) -> None:
    pending: deque[tuple[list[_Answer], asyncio.Task[list[Score]]]] = deque()
    failures, complained = [], set()

    async def print_oldest() -> None:
        group, task = pending.popleft()
        for answer, score in zip(group, await task, strict=True):
            more = {"components": score.components, "notes": score.notes, "error": score.error}
            print(json.dumps({"reward": score.reward} | {k: v for k, v in more.items() if v}))
            for name, text in score.complaints.items():
                if name not in complained:
                    complained.add(name)
                    print(
                        printable(f"warning: {path}, line {answer.line}: {text}"), file=sys.stderr
                    )
            if score.error:
                failures.append(f"{path}, line {answer.line}: {score.error}")

    async with RewardPool(Path.cwd(), reward.max_concurrent) as pool:
        await pool.check({"reward": reward})
        try:
            for slot, group in enumerate(_groups(answers, reward.mode)):
                samples = [answer.sample for answer in group]
                contexts = [
                    replace(
                        SampleContext.without_model(answer.sample, index),
                        label_column=label_column,
                        slot=slot,
                        group_size=len(group),
                        prompt_message_count=answer.prompt_message_count,
                    )
                    for index, answer in enumerate(group)
                ]
                pending.append((group, asyncio.create_task(pool.score(reward, samples, contexts))))
                if len(pending) > 4 * reward.max_concurrent:
                    await print_oldest()
            while pending:
                await print_oldest()
        finally:
            await cancel(*(task for _, task in pending))
    if failures:
        sys.stdout.flush()
        count = f"{len(failures)} of {len(answers)} answers were not scored"
        raise RunError(printable(f"{count}. The first: {failures[0]}"))


def _groups(answers: list[_Answer], mode: str) -> Iterator[list[_Answer]]:
    """A group is a run of lines with one prompt. Lines that have none are one group."""
    if mode != "group":
        return ([answer] for answer in answers)
    return (list(run) for _, run in itertools.groupby(answers, lambda a: a.sample.prompt))


def _read_answers(path: Path) -> Iterator[_Answer]:
    large = LargeValues()
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        if text := text.lstrip("\ufeff").strip():
            try:
                row = parse_json(text)
                yield _read_answer(line, large.whole(row, path) if isinstance(row, dict) else row)
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from None


def _read_answer(line: int, row: Any) -> _Answer:
    if not isinstance(row, dict):
        raise ValueError('each line must be one JSON object, such as {"response": …, "label": …}')
    if "response" not in row:
        raise ValueError(f"no key 'response'; the keys there are {', '.join(map(repr, row))}")
    response, prompt = row["response"], row.get("prompt") or ""
    metadata, ids = row.get("metadata") or {}, row.get("token_ids") or []
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for key, is_fit, kind in (
        ("response", isinstance(response, str), "a string"),
        ("prompt", _is_list_of(messages, dict), "a string or a list of messages"),
        ("metadata", isinstance(metadata, dict), "an object"),
        ("token_ids", _is_list_of(ids, int), "a list of integers"),
    ):
        if not is_fit:
            raise ValueError(f"{key!r} must be {kind}; got {row[key]!r:.60}")
    # Without `metadata`, the other keys are columns, as they are in a data file.
    others = {key: value for key, value in row.items() if key not in _OWN_KEYS}
    turns = [*(messages if prompt else []), {"role": "assistant", "content": response}]
    stored, count = row.get("messages"), row.get("prompt_message_count")
    # A data file's column of that name may hold just the prompt, or end in a reference answer.
    if stored and _is_list_of(stored, dict) and (count or _is_episode(stored, response)):
        turns = stored
    sample = RewardSample(
        prompt=prompt,
        response=response,
        messages=turns,
        label=row.get("label"),
        metadata=metadata if "metadata" in row else others,
        token_ids=ids,
        finish_reason="length" if row.get("finish_reason") == "length" else "stop",
    )
    return _Answer(line, sample, count if isinstance(count, int) and count else None)


def _is_episode(messages: list[dict[str, Any]], response: str) -> bool:
    roles = [message.get("role") for message in messages]
    return "tool" in roles or (roles[-1], messages[-1].get("content")) == ("assistant", response)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
