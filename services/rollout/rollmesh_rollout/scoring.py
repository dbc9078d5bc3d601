"""Hands a finished group to its reward, and writes the scores into it."""

import asyncio
import json
from dataclasses import dataclass
from itertools import groupby

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.groups import episode_rows
from rollmesh.rewards.allowlist import ListedRewards
from rollmesh.rewards.pool import RewardPool
from rollmesh.rewards.results import Score
from rollmesh.rewards.types import RewardSample, SampleContext
from rollmesh.runs.jsonl import finish_reason_name
from rollmesh.utils.aio import Observable
from rollmesh.v1 import generation_pb2 as pb
from rollmesh.v1.staleness_pb2 import RunState
from rollmesh_rollout.request import ParsedRequest


@dataclass(frozen=True)
class GroupScorer:
    pool: RewardPool
    listed: ListedRewards
    tokenizer: Tokenizer
    run: Observable[RunState]

    async def score(
        self, request: pb.GenerateRequest, order: ParsedRequest, group: pb.Group
    ) -> None:
        if order.reward is None:
            return
        episodes = [[group.samples[row] for row in rows] for rows in episode_rows(group)]
        # What an agent has scored, or has failed in, is not the reward's to score.
        episodes = [e for e in episodes if not (e[-1].HasField("reward") or e[-1].reward_error)]
        if not episodes:
            return
        last_rows = [rows[-1] for rows in episodes]
        samples = await asyncio.to_thread(lambda: [_sample(order, row) for row in last_rows])
        contexts = await asyncio.to_thread(self._contexts, request, order, group, episodes)
        scores = await self.pool.score(order.reward, samples, contexts)
        for rows, score in zip(episodes, scores, strict=True):
            for row in rows:
                write_score(row, score)

    def _contexts(
        self,
        request: pb.GenerateRequest,
        order: ParsedRequest,
        group: pb.Group,
        episodes: list[list[pb.Sample]],
    ) -> list[SampleContext]:
        samples = [rows[-1] for rows in episodes]
        step = max(span.version for sample in samples for span in sample.version_spans)
        size = len(episode_rows(group))
        prompts = [tuple(sample.prompt_token_ids or order.prompt.token_ids) for sample in samples]
        rendered = {prompt: self.tokenizer.decode(prompt) for prompt in set(prompts)}
        return [
            SampleContext(
                rendered_prompt=rendered[prompt],
                prompt_ids=list(prompt),
                plain_response=self.tokenizer.decode_plain(sample.token_ids),
                raw_response=self.tokenizer.decode(sample.token_ids),
                prompt_column=request.prompt_column or "prompt",
                label_column=request.label_column or ("" if order.label is None else "label"),
                source=request.source,
                index=index,
                slot=group.slot,
                group_size=size,
                max_new_tokens=order.sampling.max_new_tokens,
                step=step,
                steps=self.run.value.steps,
                model=self.tokenizer.source,
                prompt_message_count=sample.prompt_message_count or None,
                stop=self._stops(order, sample),
                special_tokens=self._special_tokens(sample),
                turn_lengths=[length for row in episodes[index] for length in _turn_lengths(row)],
            )
            for index, (sample, prompt) in enumerate(zip(samples, prompts, strict=True))
        ]

    def _stops(self, order: ParsedRequest, sample: pb.Sample) -> list[str]:
        tokens = set(sample.token_ids[-1:]) & set(order.sampling.stop_token_ids)
        texts = [*order.sampling.stop, *(self.tokenizer.decode([token]) for token in tokens)]
        return [text for text in texts if text]

    def _special_tokens(self, sample: pb.Sample) -> list[str]:
        tokenizer = self.tokenizer
        added = sorted(filter(tokenizer.is_added, set(sample.token_ids)))
        return [tokenizer.decode([token]) for token in added if not tokenizer.decode_plain([token])]


def _turn_lengths(row: pb.Sample) -> list[int]:
    return [sum(turn) for is_sampled, turn in groupby(row.loss_mask) if is_sampled]


def write_score(sample: pb.Sample, score: Score) -> None:
    if score.reward is not None:
        sample.reward = score.reward
    sample.components.update(score.components)
    sample.reward_notes.update(score.notes)
    sample.reward_error = score.error
    sample.takes_lowest = score.takes_lowest


def _sample(order: ParsedRequest, sample: pb.Sample) -> RewardSample:
    one_turn = [*order.prompt.messages, {"role": "assistant", "content": sample.text}]
    return RewardSample(
        prompt=order.prompt.source,
        response=sample.text,
        messages=json.loads(sample.messages_json) if sample.messages_json else one_turn,
        label=order.label,
        metadata=order.metadata,
        token_ids=list(sample.token_ids),
        finish_reason=finish_reason_name(sample.finish_reason),
    )
