"""All ranks as one model. Rank 0 calls the methods, and the others `follow` and do the same."""

import json
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import RunError
from rollmesh.models.lm_head import LMHead
from rollmesh.models.loading import use_device
from rollmesh.models.tensors import as_tensor, describe
from rollmesh.v1 import weights_pb2
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import parts, tensor_digest
from rollmesh_trainer.algorithms.custom import Functions
from rollmesh_trainer.algorithms.logprobs import compute_logprobs
from rollmesh_trainer.algorithms.objective import LossStats, share_of_loss
from rollmesh_trainer.backends.base import KINDS, TrainBackend
from rollmesh_trainer.backends.frozen_model import HiddenStates, Role
from rollmesh_trainer.batching.micro_batch import MicroBatch, balance_across_dp
from rollmesh_trainer.batching.sequence import TrainSequence, decode_batches, encode_batches
from rollmesh_trainer.checkpoint.hf_export import export_model
from rollmesh_trainer.checkpoint.storage import ShardFiles, write_shards
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.gather import Gatherer

_OPTIMIZER_FILE = "optimizer.json"


class Abandoned(Exception):
    pass


class WorkerGroup:
    """Its methods block."""

    def __init__(
        self, backend: TrainBackend, ranks: Ranks, config: RunConfig, dtype: torch.dtype
    ) -> None:
        self.ranks = ranks
        self._backend = backend
        self._config = config
        self.dtype = dtype
        self.functions = Functions.of(config)
        # The reference is the starting model, so a resume does not move it.
        sources: dict[Role, str | None] = {
            "reference": config.model.source if config.algorithm.kl_loss_coef else None,
            "teacher": config.teacher.source if config.teacher else None,
        }
        self._frozen_models = {
            role: backend.load_frozen_model(at, role) for role, at in sources.items() if at
        }
        self._supports_packing = backend.supports_packing and all(
            frozen_model.supports_packing for frozen_model in self._frozen_models.values()
        )
        self._optimizer_steps = 0
        self._data_ranks: list[int] = ranks.gather_json(backend.data_rank)
        self._lock = threading.Lock()
        # An operation failed half way, so the other ranks may be anywhere in it.
        self._is_out_of_step = False
        # Grows with every operation and every micro-batch.
        self.progress = 0

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self._backend.shapes.values()))

    def claim_memory(self) -> None:
        """For the gradient and the optimizer. The first step would otherwise wait for it."""
        with self._together("claim_memory"):
            self._backend.zero_gradient()
            for kind in KINDS:
                self._backend.shards(kind)

    def compute_logprobs(
        self, rows: Sequence[TrainSequence]
    ) -> dict[TrainSequence, NDArray[np.float32]]:
        """The log-probabilities of each row's sampled tokens, without a gradient."""
        if not rows and not self.ranks.rank:
            return {}
        with self._together("compute_logprobs"):
            dealt, batches = self._hand_out(rows)
            found: list[torch.Tensor] = []

            def note(batch: MicroBatch, hidden_states: torch.Tensor, head: LMHead) -> torch.Tensor:
                self.progress += 1
                scores = compute_logprobs(batch, HiddenStates(hidden_states, head), {})
                if self._backend.reports_scores and not batch.is_filler:
                    found.append(scores.logprobs.cpu())
                return scores.logprobs.sum()

            with torch.no_grad():
                self._backend.run(batches, note, backward=False)
            reports = self.ranks.gather_json(torch.cat(found).tolist() if found else [])
        logprobs: dict[TrainSequence, NDArray[np.float32]] = {}
        for data_rank, report in zip(self._data_ranks, reports, strict=True):
            if report:
                theirs = [row for batch in dealt[data_rank] for row in batch]
                ends = np.cumsum([len(row.labels) for row in theirs])
                by_row = np.split(np.array(report, np.float32), ends[:-1])
                logprobs.update(zip(theirs, by_row, strict=True))
        return logprobs

    def accumulate(
        self, rows: Sequence[TrainSequence], abandon: threading.Event | None = None
    ) -> LossStats:
        """Set the gradient to that of the rows' loss. No rows give 0."""
        tally, config = LossStats(), self._config
        views: dict[str, Iterator[HiddenStates]] = {}

        def objective(batch: MicroBatch, hidden_states: torch.Tensor, head: LMHead) -> torch.Tensor:
            nonlocal tally
            self.progress += 1
            # Several ranks could not agree on the moment, so they go on to the end.
            if abandon and abandon.is_set() and self.ranks.size == 1:
                raise Abandoned
            scores = compute_logprobs(
                batch,
                HiddenStates(hidden_states, head),
                {name: next(theirs) for name, theirs in views.items()},
                trains_entropy=bool(config.algorithm.entropy_coef),
            )
            with torch.autocast(self.ranks.device.type, enabled=False):
                loss, its_tally = share_of_loss(batch.rows, scores, self.functions.loss, config)
            if self._backend.reports_scores and not batch.is_filler:
                tally += its_tally
            return loss

        with self._together("accumulate"):
            _, batches = self._hand_out(rows)
            self._backend.zero_gradient()
            if batches:
                trees = [batch.tree for batch in batches]
                views |= {
                    name: frozen_model.views(trees)
                    for name, frozen_model in self._frozen_models.items()
                }
                self._backend.run(batches, objective, backward=True)
            return sum(
                (LossStats(*each) for each in self.ranks.gather_json(astuple(tally))), LossStats()
            )

    def apply(self, learning_rate: float) -> float:
        """Take an optimizer step, and return the gradient's norm before clipping.

        If that is not finite, neither the weights nor the optimizer's state change.
        """
        with self._together("apply", learning_rate):
            norm = self._backend.step(learning_rate)
            self._optimizer_steps += math.isfinite(norm)
            return norm

    def manifest(self) -> weights_pb2.Manifest:
        """The layout of the weights that workers get, without digests."""
        return describe(self._backend.shapes, self.dtype)

    def write_weights(self, buffer: WeightBuffer | None) -> weights_pb2.Manifest:
        """Fill a block with the weights, and return their manifest."""
        manifest = self.manifest()
        with self._together("write_weights"):
            gatherer = Gatherer(self.ranks, self._backend.shards("weights"))
            if buffer is None:
                for info in manifest.tensors:
                    gatherer.gather(info.name, self.dtype, None)
            else:
                for info, data in parts(manifest, buffer):
                    gatherer.gather(info.name, self.dtype, as_tensor(info, data))
                    info.digest = tensor_digest(data)
        return manifest

    def save_checkpoint(self, folder: Path) -> None:
        """Each rank writes its own share."""
        rank, bucket = self.ranks.rank, self._config.weights.bucket_bytes
        with (
            self._together("save_checkpoint", str(folder)),
            self.ranks.sharing_file_errors(f"write a checkpoint in {folder.parent}"),
        ):
            for kind in KINDS:
                write_shards(folder, kind, rank, self._backend.shards(kind), bucket)
            if not rank:
                (folder / _OPTIMIZER_FILE).write_text(json.dumps({"steps": self._optimizer_steps}))

    def load_checkpoint(self, folder: Path) -> None:
        """It may come from any layout, and from either back end."""
        with self._together("load_checkpoint", str(folder)):
            with self.ranks.sharing_file_errors(f"load the checkpoint {folder}"):
                self._optimizer_steps = json.loads((folder / _OPTIMIZER_FILE).read_bytes())["steps"]
                for kind in KINDS:
                    ShardFiles.of_checkpoint(folder, kind).fill(self._backend.shards(kind))
            self._backend.resume(self._optimizer_steps)

    def export(self, folder: Path) -> None:
        with self._together("export", str(folder)):
            export_model(self._backend, self.ranks, self._config, folder)

    def shutdown(self, *, is_finished: bool) -> None:
        """Let the other ranks go."""
        with self._lock if self.ranks.size > 1 else nullcontext():
            if not self._is_out_of_step:
                self.ranks.broadcast_json(["dismiss", is_finished])
                self.ranks.shutdown()

    def follow(self) -> bool:
        """The life of every rank but 0. Returns whether the run is finished."""
        operations: dict[str, Callable[[Any], object]] = {
            "claim_memory": lambda _: self.claim_memory(),
            "compute_logprobs": lambda _: self.compute_logprobs(()),
            "accumulate": lambda _: self.accumulate(()),
            "apply": self.apply,
            "write_weights": self.write_weights,
            "save_checkpoint": lambda folder: self.save_checkpoint(Path(folder)),
            "load_checkpoint": lambda folder: self.load_checkpoint(Path(folder)),
            "export": lambda folder: self.export(Path(folder)),
        }
        while True:
            name, argument = self.ranks.broadcast_json(None)
            if name == "dismiss":
                self.ranks.shutdown()
                return bool(argument)
            try:
                operations[name](argument)
            except RunError:
                # Rank 0 has the same error, reports it, and dismisses us.
                continue

    @contextmanager
    def _together(self, operation: str, argument: object = None) -> Iterator[None]:
        use_device(self.ranks.device)
        with self._lock:
            self.progress += 1
            if not self.ranks.rank:
                self.ranks.broadcast_json([operation, argument])
            try:
                yield
            except Exception as error:
                self._is_out_of_step |= not isinstance(error, RunError)
                raise

    def _hand_out(
        self, rows: Sequence[TrainSequence]
    ) -> tuple[list[list[list[TrainSequence]]], list[MicroBatch]]:
        """On rank 0, what each data rank got. And on every rank, its own micro-batches."""
        if self.ranks.rank:
            return [], [MicroBatch(batch) for batch in decode_batches(self.ranks.receive(0))]
        max_nodes = self._config.trainer.micro_batch_tokens if self._supports_packing else 0
        dealt = balance_across_dp(rows, max_nodes, max(self._data_ranks) + 1)
        for data_rank, batches in enumerate(dealt):
            takers = [r for r, its in enumerate(self._data_ranks) if r and its == data_rank]
            data = encode_batches(batches) if takers else b""
            for rank in takers:
                self.ranks.send(data, rank)
        return dealt, [MicroBatch(batch) for batch in dealt[self._backend.data_rank]]
