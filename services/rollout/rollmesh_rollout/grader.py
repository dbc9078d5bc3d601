"""Hands a finished group to its reward, and writes the scores into it."""

from dataclasses import dataclass

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.rewards.listing import ListedRewards
from rollmesh.rewards.pool import RewardPool
from rollmesh.rewards.sample import RewardSample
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
        samples = [_sample(order, sample) for sample in group.samples]
        scores = await self.pool.score(order.reward, samples)
        for sample, score in zip(group.samples, scores, strict=True):
            if score.reward is not None:
                sample.reward = score.reward
            sample.components.update(score.components)
            sample.reward_error = score.error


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
