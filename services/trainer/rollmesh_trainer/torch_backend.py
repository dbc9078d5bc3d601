"""The training backend for one rank: float32 master weights and AdamW."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollmesh.config.schema import OptimizerSection
from rollmesh.policy.policy import Policy
from rollmesh.policy.tensors import copy_all, describe, views
from rollmesh.policy.tree import PrefixTree, split_into_trees
from rollmesh.v1 import weights_pb2
from rollmesh_trainer.backend import Objective
from rollmesh_trainer.rows import Row
from rollmesh_trainer.scoring import Scores, score_tokens

_MODEL_FILE = "model.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"


class TorchBackend:
    def __init__(
        self,
        policy: Policy,
        optimizer: OptimizerSection,
        compute_dtype: torch.dtype,
        micro_batch_tokens: int,
    ) -> None:
        self._policy = policy
        self._parameters = policy.parameters
        self._max_grad_norm = optimizer.max_grad_norm
        self._compute_dtype = compute_dtype
        self._micro_batch_tokens = micro_batch_tokens
        # AdamW passes over a parameter that has no gradient, but a zero gradient still moves it
        # by its momentum. With all of them allocated, skipping a flat group changes nothing.
        self._gradients = []
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
            self._gradients.append(parameter.grad)
        self._gradient_is_zero = True
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), weight_decay=optimizer.weight_decay, fused=True
        )

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> dict[Row, Tensor]:
        logprobs: dict[Row, Tensor] = {}
        for part, scores in self._micro_batches(rows):
            by_row = scores.logprobs.split([len(row.targets) for row in part])
            logprobs.update(zip(part, by_row, strict=True))
        return logprobs

    def accumulate(self, rows: Sequence[Row], objective: Objective) -> None:
        if not self._gradient_is_zero:
            self._optimizer.zero_grad(set_to_none=False)
        self._gradient_is_zero = not rows
        for part, scores in self._micro_batches(rows):
            objective(part, scores).backward()

    def apply(self, learning_rate: float) -> float:
        norm = 0.0
        if not self._gradient_is_zero:
            total = torch.nn.utils.get_total_norm(self._gradients)
            norm = float(total)
            if not math.isfinite(norm):
                return norm
            if norm > self._max_grad_norm:
                parameters = self._parameters.values()
                torch.nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, total)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        return norm

    def manifest(self) -> weights_pb2.Manifest:
        return describe(self._parameters, self._compute_dtype)

    def write_weights(self, into: memoryview) -> None:
        copy_all(self._parameters, into=views(self.manifest(), into))

    def save_checkpoint(self, folder: Path) -> None:
        weights = {name: parameter.detach() for name, parameter in self._parameters.items()}
        save_file(weights, folder / _MODEL_FILE)
        state = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state[parameter].items()
        }
        save_file(state, folder / _OPTIMIZER_FILE)

    def load_checkpoint(self, folder: Path) -> None:
        copy_all(load_file(folder / _MODEL_FILE), into=self._parameters)
        with safe_open(folder / _OPTIMIZER_FILE, "pt") as file:
            for entry in file.keys():  # noqa: SIM118 - it is not a dict
                name, _, key = entry.rpartition("/")
                value = file.get_tensor(entry).to(self._policy.device, copy=True)
                self._optimizer.state[self._parameters[name]][key] = value

    def export(self, folder: Path) -> None:
        # Sampling defaults that contradict each other must not cost a run its model.
        generation = self._policy.model.generation_config
        try:
            generation.validate(strict=True)
        except ValueError:
            generation.do_sample = True
        self._policy.model.save_pretrained(folder)

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[tuple[list[Row], Scores]]:
        """Rows share the nodes of their common prefix, and nothing is padded."""
        policy = self._policy
        max_nodes = self._micro_batch_tokens if policy.packs else 0
        for indices in split_into_trees([row.inputs for row in rows], max_nodes):
            part = [rows[index] for index in indices]
            tree = PrefixTree.of([row.inputs for row in part])
            nodes = [path[row.predictors] for row, path in zip(part, tree.paths, strict=True)]
            predictors = torch.from_numpy(np.concatenate(nodes)).to(policy.device)
            is_mixed = self._compute_dtype != torch.float32
            with torch.autocast(policy.device.type, torch.bfloat16, enabled=is_mixed):
                scores = score_tokens(policy.features(tree), predictors, policy.head, part)
            yield part, scores
