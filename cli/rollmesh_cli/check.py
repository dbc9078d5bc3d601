"""Everything that can be found wrong with a job before any weights load."""

import json
import textwrap
from pathlib import Path

from rollmesh.config.resolve import RunConfig
from rollmesh.data.dataset import Dataset, RunData, load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, InvalidArgument
from rollmesh.generation.settings import Reward
from rollmesh.rewards.builtin import BUILT_INS, accepted_answers
from rollmesh.rewards.pool import RewardPool
from rollmesh.rpc.credentials import Credentials
from rollmesh_cli.process_setup import require_trackers
from rollmesh_cli.terminal import print_facts, printable
from rollmesh_trainer.architectures import check_layout


async def check_job(config: RunConfig, *, with_driver: bool) -> RunData | None:
    """Returns the data, which only a job with rollmesh's own driver needs."""
    require_trackers(config)
    Credentials.load(config)
    async with RewardPool(config.base_dir, max_concurrent=1) as pool:
        await pool.check(config.rewards)
    tokenizer = _check_model(config)
    if not with_driver:
        return None
    data = load_run_data(config, tokenizer)
    _check_labels(data.training, config.reward)
    for section in config.eval:
        _check_labels(data.evaluations[section.name], section.reward)
    return data


def _check_model(config: RunConfig) -> Tokenizer:
    tokenizer = Tokenizer(config.model.source)
    folder = Path(config.model.source)
    if folder.is_absolute() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise InputError(f"model.name: {folder} has no weights")
    check_layout(config, tokenizer.model_config)
    samplings = {"": config.sampling} | {f"eval.{e.name}.": e.sampling for e in config.eval}
    for prefix, sampling in samplings.items():
        try:
            sampling.require_in_vocabulary(tokenizer.vocabulary_size)
        except InvalidArgument as error:
            raise InputError(f"{prefix}{error}") from None
    return tokenizer


def _check_labels(dataset: Dataset, reward: Reward) -> None:
    for row in dataset.rows if reward.function in BUILT_INS else ():
        try:
            accepted_answers(row.label)
        except ValueError as error:
            raise InputError(f"{row.place}: for {reward.function}, {error}") from None


def describe_rows(dataset: Dataset) -> str:
    dropped = dataset.overlong_count
    return f"{len(dataset.rows)} rows" + (
        f", {dropped} more dropped as too long" if dropped else ""
    )


def print_as_json(config: RunConfig, data: RunData | None) -> None:
    rows = [
        {"prompt": row.prompt, "label": row.label, "metadata": row.metadata}
        for row in (data.training.rows if data else ())
    ]
    print(json.dumps({"config": config.model_dump(mode="json"), "rows": rows}))


def print_summary(config: RunConfig, data: RunData | None) -> None:
    sampling, staleness = config.sampling, config.staleness
    facts = {
        "model": config.model.source,
        "steps": f"{config.run.steps}, each of {config.run.groups_per_step} groups "
        f"of {sampling.group_size} samples",
        "sampling mask": "on" if sampling.use_rollout_sampling_mask else "off",
        "staleness": f"at most {staleness.max_staleness} steps, lookahead {staleness.lookahead}",
        "rollout": f"{config.rollout.workers} x {config.rollout.engine}",
        "trainer": f"{config.trainer.ranks} x {config.trainer.backend}",
        "reward": f"{config.reward.function} ({config.reward.mode})",
        "data": describe_rows(data.training)
        if data
        else "none read, so this is a job for `rollmesh up`",
    }
    if data:
        facts |= {f"eval {name}": describe_rows(rows) for name, rows in data.evaluations.items()}
    print_facts(list(facts.items()))
    if data:
        row = data.training.rows[0]
        print(printable(f"\nThe first prompt, as the model sees it ({row.place}):\n"))
        print(textwrap.indent(printable(data.prompts.render(row)), "    "))
        print(printable(f"\nIts label: {json.dumps(row.label, ensure_ascii=False)}"))
    print("\nThe job is valid.")
