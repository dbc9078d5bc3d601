"""verl's convention: `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

from collections.abc import Sequence

from rollmesh.rewards.adapters.base import Adapter, Arguments, LoadedReward, RewardInput, object_in
from rollmesh.rewards.types import RewardSample, SampleContext


def _arguments(reward: LoadedReward, inputs: Sequence[RewardInput]) -> Arguments:
    calls = [
        {
            "data_source": sample.metadata.get("data_source", context.source),
            "solution_str": context.plain_response,
            "ground_truth": sample.label,
            "extra_info": object_in(sample.metadata.get("extra_info"))
            | {"num_turns": _num_turns(sample, context), "rollout_reward_scores": {}},
        }
        for sample, context, _ in inputs
    ]
    batch = {f"{name}s": [call[name] for call in calls] for name in calls[0]}
    return Arguments([], batch if reward.is_group else calls[0], reward.kwargs)


def _num_turns(sample: RewardSample, context: SampleContext) -> int:
    """verl counts the prompt as one turn, each reply as another, and so the results between two."""
    later = sample.messages[context.prompt_message_count or -1 :]
    return 2 * max(1, sum(message["role"] == "assistant" for message in later))


ADAPTER = Adapter(
    _arguments,
    "data_source{s}=..., solution_str{s}=..., ground_truth{s}=..., extra_info{s}=...",
    prepare_import=lambda name: f"{name}:compute_score" if name.endswith(".py") else name,
    label_keys=("reward_model.ground_truth",),
)
