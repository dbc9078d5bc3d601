"""The keys of a config file. docs/reference/config.md describes each."""

import shlex
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rollmesh.config.sections.agent import AgentSection, EvalAgentSection
from rollmesh.config.sections.algorithm import AlgorithmSection, TeacherSection
from rollmesh.config.sections.data import DataSection, Selection
from rollmesh.config.sections.reward import EvalRewardSection, RewardSection
from rollmesh.config.types import Count, Natural, Paths, Ranks, Text
from rollmesh.generation.settings import Frozen, GroupSize, Sampling, Seconds, Temperature

Tracker = Literal["tensorboard", "wandb"]


def _listed(value: object) -> object:
    """One name stands for a list of one, and "none" for an empty one."""
    if isinstance(value, str):
        return () if value == "none" else (value,)
    return tuple(value) if isinstance(value, list) else value


def _as_flags(value: object) -> object:
    """A command line, as a list of words, as one string, or as a table of flags."""
    if isinstance(value, dict):
        flags = ((f"--{name.replace('_', '-')}", given) for name, given in value.items())
        value = [f if given is True else f"{f}={given}" for f, given in flags if given is not False]
    if isinstance(value, str):
        value = shlex.split(value)
    if isinstance(value, list):
        return tuple(str(word) if type(word) in (int, float) else word for word in value)
    return value


class RunSection(Frozen):
    steps: Count
    groups_per_step: Count = 32
    seed: int = Field(default=0, ge=0, lt=2**63)
    report_to: Annotated[tuple[Tracker, ...], BeforeValidator(_listed)] = ()
    best: Text | None = None


class ModelSection(Frozen):
    name: Text
    revision: Text | None = None
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"


class SamplingSection(Sampling):
    group_size: GroupSize = 8
    temperature: Temperature = 1.0


class StalenessSection(Frozen):
    max_staleness: Natural = 4
    lookahead: Natural | None = None
    on_straggler: Literal["wait", "drop"] = "wait"
    max_concurrent_groups: Count | None = None
    lease_s: Seconds = 20.0
    group_timeout_s: Seconds = 3600.0
    max_attempts: Count = 3
    max_fruitless_groups: Count | None = None


class OptimizerSection(Frozen):
    lr: float = Field(default=1e-6, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)


class RolloutSection(Frozen):
    engine: Literal["torch", "sglang"] = "torch"
    workers: int = Field(default=1, ge=1, le=1024)
    gpus: tuple[Natural, ...] | None = None
    max_batch_samples: Count = 256
    drain_s: Seconds = 60.0
    tensor_parallel: Ranks = 1
    engine_args: Annotated[tuple[str, ...], BeforeValidator(_as_flags)] = ()
    engine_python: Text | None = None
    engine_url: Text | None = None
    engine_timeout_s: Seconds = 300.0


class WeightsSection(Frozen):
    transport: Literal["auto", "grpc", "broadcast"] = "auto"
    delta: bool = True
    relay: bool = True
    bucket_mb: float = Field(default=1024.0, gt=0, le=1e9)
    scratch_dir: Text | None = None


class TrainerSection(Frozen):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    ranks: Ranks | None = None
    gpus: tuple[Natural, ...] | None = None
    tensor_parallel: Ranks = 1
    pipeline_parallel: Ranks = 1
    expert_parallel: Ranks = 1
    recompute: bool = False
    micro_batch_tokens: Count = 1024
    skip_flat_groups: bool = True
    checkpoint_every: Count = 50
    checkpoint_every_s: Seconds = 1800.0
    keep_checkpoints: Count = 2
    journal_max_gb: float = Field(default=8.0, gt=0)
    export_every: Count | None = None
    timeout_s: Seconds = 3600.0


class ChecksSection(Frozen):
    agreement: bool = True
    max_logprob_gap: Annotated[float, Field(gt=0)] | None = None
    collapse: bool = True
    disk_space: bool = True


class SecuritySection(Frozen):
    """Paths only: the resolved config is printed and stored, so it must hold no secret."""

    bearer_token_file: Text | None = None
    tls_ca: Text | None = None
    tls_cert: Text | None = None
    tls_key: Text | None = None
    tls_server_name: Text | None = None
    private_network: bool = False


class EvalSection(Selection):
    # The name becomes a folder, and a part of a `--set` key.
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    path: Paths
    every: Count | None = None
    pass_reward: float = 1.0
    sampling: SamplingSection
    reward: EvalRewardSection
    agent: EvalAgentSection | None = None


class Config(Frozen):
    run: RunSection
    model: ModelSection
    data: DataSection | None = None
    sampling: SamplingSection
    reward: RewardSection
    agent: AgentSection | None = None
    staleness: StalenessSection = StalenessSection()
    algorithm: AlgorithmSection = AlgorithmSection()
    teacher: TeacherSection | None = None
    optimizer: OptimizerSection = OptimizerSection()
    rollout: RolloutSection = RolloutSection()
    trainer: TrainerSection = TrainerSection()
    weights: WeightsSection = WeightsSection()
    checks: ChecksSection = ChecksSection()
    security: SecuritySection = SecuritySection()
    eval: tuple[EvalSection, ...] = ()
