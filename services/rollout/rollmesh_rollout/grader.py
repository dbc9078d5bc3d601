"""Hands a finished group to its reward, and writes the scores into it."""

import asyncio
from dataclasses import dataclass

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.rewards.listing import ListedRewards
from rollmesh.rewards.pool import RewardPool
from rollmesh.rewards.sample import RewardSample, SampleContext
from rollmesh.runs.lines import finish_reason_name
from rollmesh.tasks import Watched
from rollmesh.v1 import generation_pb2 as pb
from rollmesh.v1.staleness_pb2 import RunState
from rollmesh_rollout.order import Order


@dataclass(frozen=True)
class Grader:
    pool: RewardPool
    listed: ListedRewards
    tokenizer: Tokenizer
    run: Watched[RunState]

    async def score(self, request: pb.GenerateRequest, order: Order, group: pb.Group) -> None:
        if order.reward is None:
            return
        samples = await asyncio.to_thread(lambda: [_sample(order, s) for s in group.samples])
        contexts = await asyncio.to_thread(self._contexts, request, order, group)
        scores = await self.pool.score(order.reward, samples, contexts)
        for sample, score in zip(group.samples, scores, strict=True):
            if score.reward is not None:
                sample.reward = score.reward
            sample.components.update(score.components)
            sample.reward_notes.update(score.notes)
            sample.reward_error = score.error

    def _contexts(
        self, request: pb.GenerateRequest, order: Order, group: pb.Group
    ) -> list[SampleContext]:
        step = max(span.version for sample in group.samples for span in sample.version_spans)
        rendered_prompt = self.tokenizer.decode(order.prompt.token_ids)
        return [
            SampleContext(
                rendered_prompt=rendered_prompt,
                prompt_ids=order.prompt.token_ids,
                plain_response=self.tokenizer.decode_plain(sample.token_ids),
                raw_response=self.tokenizer.decode(sample.token_ids),
                prompt_column=request.prompt_column or "prompt",
                label_column=request.label_column or ("" if order.label is None else "label"),
                source=request.source,
                index=index,
                slot=group.slot,
                group_size=len(group.samples),
                max_new_tokens=order.sampling.max_new_tokens,
                step=step,
                steps=self.run.value.steps,
                model=self.tokenizer.source,
            )
            for index, sample in enumerate(group.samples)
        ]


def _sample(order: Order, sample: pb.Sample) -> RewardSample:
    return RewardSample(
        prompt=order.prompt.source,
        response=sample.text,
        messages=[*order.prompt.messages, {"role": "assistant", "content": sample.text}],
        label=order.label,
        metadata=order.metadata,
        token_ids=list(sample.token_ids),
        finish_reason=finish_reason_name(sample.finish_reason),
    )
