"""Tries each of a job's rewards on the first row that it will score."""

from collections.abc import Sequence
from functools import partial

from rollmesh.config.resolve import RunConfig
from rollmesh.data.dataset import RunData
from rollmesh.data.rows import Row
from rollmesh.generation.settings import Sampling
from rollmesh.generation.wire import message_from_proto
from rollmesh.rewards.pool import RewardPool
from rollmesh.rewards.sample import RewardSample, SampleContext
from rollmesh.rewards.trial import trial_answers, try_reward


async def try_rewards(config: RunConfig, data: RunData) -> list[str]:
    """Returns warnings, and raises `InputError` for a reward that cannot work."""
    uses = {"reward": (data.training, config.sampling)} | {
        f"eval.{section.name}.reward": (data.evaluations[section.name], section.sampling)
        for section in config.eval
    }
    warnings = []
    async with RewardPool(config.base_dir, max_concurrent=1) as pool:
        for key, reward in config.rewards.items():
            dataset, sampling = uses[key]
            # Each source may have columns of its own.
            for row in (dataset.rows[source.rows[0]] for source in dataset.sources):
                make_group = partial(_group, config, data, sampling, row)
                answers = trial_answers(row.label)
                warnings += await try_reward(
                    pool, key, reward, make_group, answers, sampling.group_size, row.place
                )
    return warnings


def _group(
    config: RunConfig, data: RunData, sampling: Sampling, row: Row, texts: Sequence[str]
) -> tuple[list[RewardSample], list[SampleContext]]:
    """What a worker would hand over, had the model written these texts and stopped."""
    tokenizer, rendered = data.prompts.tokenizer, data.prompts.render(row)
    messages = [*map(message_from_proto, data.prompts.to_proto(row).messages)]
    messages = messages or [{"role": "user", "content": rendered}]
    prompt_ids = tokenizer.encode(rendered)
    end = sorted(tokenizer.end_token_ids)[:1]
    samples, contexts = [], []
    for index, text in enumerate(texts):
        ids = tokenizer.encode(text)[len(tokenizer.encode("")) :] + end
        turns = [*messages, {"role": "assistant", "content": text}]
        samples.append(RewardSample(row.prompt, text, turns, row.label, row.metadata, ids, "stop"))
        contexts.append(
            SampleContext(
                rendered_prompt=rendered,
                prompt_ids=prompt_ids,
                plain_response=text,
                raw_response=text + tokenizer.decode(end),
                prompt_column=row.prompt_column,
                label_column=row.label_column,
                source=row.origin.source,
                index=index,
                group_size=sampling.group_size,
                max_new_tokens=sampling.max_new_tokens,
                steps=config.run.steps,
                model=tokenizer.source,
            )
        )
    return samples, contexts
