"""Checks across keys, and the one place where derived values are derived."""

import os
from pathlib import Path

from rollmesh.config.fields import Count, Natural, Paths, Ranks
from rollmesh.config.layout import check_rollout, count_ranks
from rollmesh.config.reward_keys import NO_REWARD
from rollmesh.config.schema import (
    Config,
    ModelSection,
    SamplingSection,
    StalenessSection,
    TrainerSection,
    WeightsSection,
)
from rollmesh.errors import InputError, InvalidArgument
from rollmesh.generation.settings import Reward
from rollmesh.limits import MIB


class ResolvedModel(ModelSection):
    # What `from_pretrained` is given: an absolute folder, or the hub id.
    source: str


class ResolvedSampling(SamplingSection):
    use_rollout_sampling_mask: bool


class ResolvedStaleness(StalenessSection):
    lookahead: Natural
    max_concurrent_groups: Count
    max_fruitless_groups: Count


class ResolvedTrainer(TrainerSection):
    ranks: Ranks


class ResolvedWeights(WeightsSection):
    bucket_bytes: int
    scratch_path: Path | None


class RunConfig(Config):
    """A valid config with its derived values. They have no defaults, so none can be missing."""

    base_dir: Path
    model: ResolvedModel
    sampling: ResolvedSampling
    staleness: ResolvedStaleness
    trainer: ResolvedTrainer
    weights: ResolvedWeights

    @property
    def training_reward(self) -> Reward | None:
        """None when the run's own client scores the groups."""
        return None if self.reward.function == NO_REWARD else self.reward

    @property
    def rewards(self) -> dict[str, Reward]:
        """Every reward that a worker runs, under its place in the config."""
        training = {"reward": self.training_reward} if self.training_reward else {}
        return training | {f"eval.{section.name}.reward": section.reward for section in self.eval}

    def locate(self, paths: Paths) -> list[Path]:
        names = [paths] if isinstance(paths, str) else paths
        return [self.base_dir / os.path.expanduser(name) for name in names]


def resolve(config: Config, base_dir: Path) -> RunConfig:
    _check_evaluations(config)
    if config.algorithm.updates_per_step > config.run.groups_per_step:
        raise InputError(
            "algorithm.updates_per_step may not exceed run.groups_per_step: "
            "each update takes a share of the step's groups"
        )
    check_rollout(config.rollout, config.weights)
    derived = {
        "base_dir": base_dir,
        "model": _resolve_model(config.model, base_dir),
        "sampling": _resolve_sampling(config.sampling),
        "staleness": _resolve_staleness(config),
        "trainer": dict(config.trainer) | {"ranks": count_ranks(config.trainer)},
        "weights": _resolve_weights(config.weights, base_dir),
    }
    return RunConfig.model_validate(dict(config) | derived)


def _resolve_model(model: ModelSection, base_dir: Path) -> ResolvedModel:
    folder = base_dir / os.path.expanduser(model.name)
    if folder.is_dir():
        return ResolvedModel(**dict(model), source=str(folder.resolve()))
    if model.name.startswith((".", "/", "~")) or model.name.count("/") > 1:
        raise InputError(f"model.name: there is no folder {folder}")
    return ResolvedModel(**dict(model), source=model.name)


def _resolve_sampling(sampling: SamplingSection) -> ResolvedSampling:
    use_mask = bool(sampling.truncations)
    try:
        sampling.require_replayable(records_supports=use_mask)
        sampling.require_bounded(records_supports=use_mask)
    except InvalidArgument as error:
        raise InputError(str(error)) from None
    if sampling.group_size < 2:
        raise InputError(
            "sampling.group_size must be at least 2: a sample's advantage is measured "
            "against the rest of its group"
        )
    return ResolvedSampling(**dict(sampling), use_rollout_sampling_mask=use_mask)


def _resolve_staleness(config: Config) -> ResolvedStaleness:
    section = config.staleness
    groups_per_step = config.run.groups_per_step
    lookahead = section.lookahead
    if lookahead is None:
        # Heavy filtering starves a small window.
        lookahead = min(3 if config.algorithm.drop_flat_groups else 1, section.max_staleness)
    if lookahead > section.max_staleness:
        raise InputError(
            f"staleness.lookahead ({lookahead}) may not exceed "
            f"staleness.max_staleness ({section.max_staleness})"
        )
    window = (lookahead + 1) * groups_per_step
    fruitless = max(128, 16 * groups_per_step)
    if max(window, fruitless) >= 2**31:
        raise InputError("run.groups_per_step or staleness.lookahead is absurdly large")
    derived = {
        "lookahead": lookahead,
        "max_concurrent_groups": section.max_concurrent_groups or window,
        "max_fruitless_groups": section.max_fruitless_groups or fruitless,
    }
    return ResolvedStaleness.model_validate(dict(section) | derived)


def _resolve_weights(weights: WeightsSection, base_dir: Path) -> ResolvedWeights:
    scratch = base_dir / os.path.expanduser(weights.scratch_dir) if weights.scratch_dir else None
    bucket_bytes = int(weights.bucket_mb * MIB)
    return ResolvedWeights(**dict(weights), bucket_bytes=bucket_bytes, scratch_path=scratch)


def _check_evaluations(config: Config) -> None:
    names: set[str] = set()
    for section in config.eval:
        if section.name in names:
            raise InputError(f"two [[eval]] tables have the name {section.name!r}")
        names.add(section.name)
        if section.reward.function == NO_REWARD:
            raise InputError(f"eval.{section.name}.reward.function must name a reward")
        try:
            section.sampling.require_bounded(records_supports=False)
        except InvalidArgument as error:
            raise InputError(f"eval.{section.name}.sampling: {error}") from None
