"""The built-in rewards for a response's form and length."""

import re
from collections.abc import Sequence

from rollmesh.rewards.builtin.final_text import reply_text, without_ending
from rollmesh.rewards.builtin.text_match import is_accepted
from rollmesh.rewards.types import RewardSample, SampleContext


def regex(
    sample: RewardSample,
    context: SampleContext | None = None,
    *,
    pattern: str,
    extract: bool = False,
) -> float:
    """1 when the pattern is found. With `extract`, its last match must also be the label."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise ValueError(f"kwargs.pattern is not a regular expression: {error}") from None
    matches = list(compiled.finditer(sample.response))
    if not (matches and extract):
        return float(bool(matches))
    # The pattern sees every tag, but what it finds within reasoning is no answer.
    found = matches[-1][min(compiled.groups, 1)] or ""
    reply = reply_text(sample, context)
    start = sample.response.rfind(reply)
    is_answer = reply.strip() and matches[-1].end() > start
    return float(bool(is_answer) and is_accepted(found, sample.label))


def tagged_format(
    sample: RewardSample,
    context: SampleContext,
    *,
    tags: Sequence[str] = ("think", "answer"),
    text_after: bool = False,
) -> float:
    """1 when the response is one block for each tag, in order."""
    if isinstance(tags, str) or not tags or not all(isinstance(t, str) and t for t in tags):
        raise ValueError(f'kwargs.tags is a list such as ["think", "answer"]; got {tags!r:.60}')
    marks = [mark for tag in tags for mark in (f"<{tag}>", f"</{tag}>")]
    text = without_ending(sample, context)
    if context.rendered_prompt.rstrip().endswith(marks[0]):
        # The chat template has opened the first block.
        text = marks[0] + text
    pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
    outside = pieces[:-1:4] if text_after else pieces[::4]
    return float(pieces[1::2] == marks and not "".join(outside).strip())


def overlong(
    sample: RewardSample, context: SampleContext, *, buffer: int, max_tokens: int | None = None
) -> float:
    """DAPO's penalty: it falls from 0 to -1 over the last `buffer` tokens up to the limit."""
    limit = context.max_new_tokens if max_tokens is None else max_tokens
    if limit is None:
        raise ValueError("kwargs.max_tokens is required where there is no max_new_tokens")
    if not (isinstance(buffer, int) and isinstance(limit, int) and 1 <= buffer <= limit):
        raise ValueError(f"kwargs.buffer is a number of tokens from 1 to the limit, {limit!r}")
    # In an episode, `max_new_tokens` limits each turn, and `max_tokens` all turns together.
    turns = context.turn_lengths or [len(sample.token_ids)]
    length = max(turns) if max_tokens is None else sum(turns)
    return max(-1.0, min(0.0, (limit - buffer - length) / buffer))
