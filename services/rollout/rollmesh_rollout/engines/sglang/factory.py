"""Makes the SGLang engine that a config describes, and its transport from the trainer."""

from __future__ import annotations

from pathlib import Path

import torch

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.models.loading import compute_dtype, empty_model
from rollmesh.models.routing_replay import RoutingReplay, Unroutable
from rollmesh.models.tensors import shapes_of
from rollmesh.weights.manifest import total_bytes
from rollmesh_rollout.engines.server.engine import SglangEngine
from rollmesh_rollout.engines.server.interpreter import require_engine
from rollmesh_rollout.engines.server.process import AttachedServer, OwnServer, Server
from rollmesh_rollout.engines.server.weight_senders import TrainerSender
from rollmesh_rollout.engines.sglang.weight_update import require_known_names
from rollmesh_rollout.weight_sync.transports import Delivery, Offer


def make_engine(config: RunConfig, tokenizer: Tokenizer, index: int) -> SglangEngine:
    require_engine(config)
    rollout, source = config.rollout, config.model.source
    outline = empty_model(source)
    shapes = shapes_of(dict(outline.named_parameters()))
    # The worker of an attached server does not download a model just to read its names.
    if not rollout.engine_url or Path(source).is_dir():
        require_known_names(source, outline.config.model_type, outline.base_model_prefix, shapes)
    server: Server
    if rollout.engine_url:
        server = AttachedServer(rollout.engine_url, rollout.engine_timeout_s)
    else:
        gpus = _own_gpus(rollout.gpus, rollout.tensor_parallel, index)
        dtype = compute_dtype(config.model.dtype, torch.device("cuda" if gpus else "cpu"))
        name = str(dtype).removeprefix("torch.")
        server = OwnServer(config, gpus, name, tokenizer.context_length)
    routing: RoutingShape | Unroutable
    try:
        routing = RoutingReplay(outline).shape
    except Unroutable as error:
        routing = error
    return SglangEngine(server, config, tokenizer, shapes, routing)


def _own_gpus(listed: tuple[int, ...] | None, count: int, index: int) -> tuple[int, ...]:
    """Workers take the listed GPUs in turn. With no list, the first ones if there are any."""
    available = torch.cuda.device_count()
    if listed is None:
        listed = tuple(range(count)) if available else ()
    if listed and max(listed) >= available:
        raise InputError(f"the engine needs the GPUs {list(listed)}, but torch finds {available}")
    return listed[index * count % (len(listed) or 1) :][:count]


class BroadcastTransport:
    """From the trainer straight into the server. The worker never sees the bytes."""

    def __init__(self, engine: SglangEngine, sender: TrainerSender) -> None:
        self._engine = engine
        self._sender = sender

    async def deliver(self, offer: Offer) -> Delivery | None:
        manifest = offer.description.manifest
        await self._engine.receive_weights(offer.weights, manifest, self._sender)
        return Delivery("broadcast", total_bytes(manifest))
