"""AReaL's convention: `function(prompt, completions, prompt_ids, completion_ids, **row)`."""

from collections.abc import Sequence

from rollmesh.rewards.adapters.base import Adapter, Arguments, LoadedReward, RewardInput


def _arguments(reward: LoadedReward, inputs: Sequence[RewardInput]) -> Arguments:
    (only,) = inputs
    sample, context, _ = only
    positional = context.rendered_prompt, context.raw_response, context.prompt_ids, sample.token_ids
    return Arguments(positional, only.columns(), reward.kwargs)


ADAPTER = Adapter(
    _arguments,
    "prompt, completions, prompt_ids, completion_ids, **row",
    modes=("per_sample",),
    takes_columns=True,
    prompt_keys=("messages",),
    needs_label=False,
)
