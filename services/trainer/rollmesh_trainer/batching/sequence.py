"""Samples as the arrays that a training backend takes. Nothing is tokenized here."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from rollmesh.generation.routed_experts import Experts, experts_from_proto
from rollmesh.generation.sampling_mask import Ids, Supports
from rollmesh.models.prefix_tree import Ints
from rollmesh.v1 import generation_pb2 as pb


@dataclass(frozen=True, eq=False)
class TrainSequence:
    # The model's input. It ends before the last sampled token, which predicts nothing.
    inputs: Ints
    # All the rest has one entry for each sampled token.
    # The place in `inputs` whose output predicts it.
    logit_positions: Ints
    labels: Ints
    behaviour_logprobs: NDArray[np.float32]
    # Both None when the sampling mask is off.
    support_ids: Ids | None
    support_sizes: Ints | None
    temperature: float
    # A remote teacher's, and otherwise None.
    teacher_logprobs: NDArray[np.float32] | None = None
    # With routing replay, the experts of each token of `inputs`.
    experts: Experts | None = None
    advantage: float = 0.0
    # What each of its tokens counts in the update's loss.
    loss_share: float = 0.0
    # Whether the weights that this step starts from sampled all of it.
    is_fresh: bool = False
    # The trainer's log-probabilities from before this step. None in the step's first update.
    proximal_logprobs: NDArray[np.float32] | None = None

    @classmethod
    def of(cls, group: pb.Group, sample: pb.Sample, *, replay_mask: bool) -> Self:
        prompt = sample.prompt_token_ids or group.prompt_token_ids
        tokens = np.array([*prompt, *sample.token_ids], np.int64)
        sampled = np.flatnonzero(np.array(sample.loss_mask))
        places = len(prompt) + sampled
        supports = Supports.from_proto(sample.supports) if replay_mask else None
        teacher = np.array(sample.teacher_logprobs, np.float32)
        is_routed = group.record_experts
        return cls(
            inputs=tokens[: places[-1]],
            logit_positions=places - 1,
            labels=tokens[places],
            behaviour_logprobs=np.array(sample.logprobs, np.float32)[sampled],
            support_ids=supports.ids if supports else None,
            support_sizes=supports.sizes[sampled] if supports else None,
            temperature=sample.temperature,
            teacher_logprobs=teacher[sampled] if len(teacher) else None,
            experts=experts_from_proto(sample.routed_experts)[: places[-1]] if is_routed else None,
        )

    @cached_property
    def keys(self) -> Ints:
        """For each input, a 64-bit hash of all that it adds: other experts give other features."""
        if self.experts is None:
            return self.inputs
        ids = self.experts.reshape(len(self.inputs), -1)
        multipliers = np.random.default_rng(0).integers(-(2**63), 2**63, ids.shape[1]) | 1
        keys: Ints = self.inputs + ids @ multipliers
        return keys


def encode_batches(batches: Sequence[Sequence[TrainSequence]]) -> bytes:
    """For another rank. A field is None in all of the rows or in none."""
    rows = [row for batch in batches for row in batch]
    arrays = {"batch_sizes": np.array([len(batch) for batch in batches], np.int64)}
    for field in fields(TrainSequence) if rows else ():
        values = [vars(row)[field.name] for row in rows]
        if isinstance(values[0], np.ndarray):
            arrays[field.name] = np.concatenate(values)
            arrays[f"{field.name}/ends"] = np.cumsum([len(value) for value in values])
        elif values[0] is not None:
            arrays[field.name] = np.array(values, np.float64)
    return safetensors.numpy.save(arrays)


def decode_batches(data: bytes) -> list[list[TrainSequence]]:
    arrays = safetensors.numpy.load(data)
    count = int(arrays["batch_sizes"].sum())

    def column(name: str) -> Any:
        if (ends := arrays.get(f"{name}/ends")) is not None:
            return np.split(arrays[name], ends[:-1])
        return arrays[name].tolist() if name in arrays else [None] * count

    rows = map(TrainSequence, *(column(field.name) for field in fields(TrainSequence)))
    return [list(islice(rows, size)) for size in arrays["batch_sizes"].tolist()]
