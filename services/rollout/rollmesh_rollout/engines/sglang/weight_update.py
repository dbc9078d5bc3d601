"""Loads a version into a server, which would accept a part of one and can fail half way."""

from collections.abc import Mapping
from contextlib import suppress

import grpc
from safetensors import safe_open

from rollmesh.errors import InputError
from rollmesh.models.state_dict import stored_parts, weight_files
from rollmesh.utils.aio import all_of
from rollmesh.v1 import generation_pb2, weights_pb2
from rollmesh.weights.broadcast import GROUP_NAME, describe_round, plan_rounds
from rollmesh_rollout.engines.server.client import Api, ServerFailed
from rollmesh_rollout.engines.server.weight_senders import Sender


class Superseded(Exception):
    """The server is in order and paused, but has parts of two versions."""


class Updater:
    """For one life of a server."""

    def __init__(self, api: Api, ranks: int, model_type: str, bucket_bytes: int) -> None:
        self._api = api
        self._ranks = ranks
        self._model_type = model_type
        self._bucket_bytes = bucket_bytes
        self._sender: Sender | None = None

    async def join(self, sender: Sender) -> None:
        """It leaves the weights as they are, so requests may still run."""
        if sender is self._sender and sender.is_connected:
            return
        self._sender = None
        with suppress(ServerFailed):
            await self._api.post("destroy_weights_update_group", group_name=GROUP_NAME)
        invitation = await sender.invite(self._api.url, self._ranks)
        joining = self._api.post(
            "init_weights_update_group",
            master_address=invitation.host,
            master_port=invitation.port,
            rank_offset=1,
            world_size=1 + self._ranks,
            group_name=GROUP_NAME,
            backend=invitation.backend,
        )
        await all_of(joining, sender.connect())
        self._sender = sender

    async def update(
        self, weights: generation_pb2.WeightsId, manifest: weights_pb2.Manifest
    ) -> None:
        """The server samples again only after every tensor is in, and its cache is emptied."""
        assert self._sender is not None
        await self._api.post("pause_generation", mode="abort")
        await self._api.post("begin_weight_update")
        rounds = plan_rounds(manifest, self._bucket_bytes)
        for indices in rounds:
            receiving = self._api.post(
                "update_weights_from_distributed",
                **describe_round(self._model_type, manifest.tensors[indices.start : indices.stop]),
                group_name=GROUP_NAME,
                weight_version=weights.digest,
                flush_cache=indices is rounds[-1],
            )
            _, is_current = await all_of(receiving, self._send(weights, manifest, indices))
            if not is_current:
                await self._api.post("end_weight_update")
                raise Superseded
        await self._api.post("end_weight_update")
        await self._api.post("continue_generation")

    async def _send(
        self, weights: generation_pb2.WeightsId, manifest: weights_pb2.Manifest, indices: range
    ) -> bool:
        assert self._sender is not None
        try:
            await self._sender.send(weights, manifest, indices)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                return False
            raise ServerFailed(f"the trainer's broadcast failed: {error.details()}") from error
        return True


def require_known_names(
    source: str, model_type: str, base_prefix: str, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """SGLang passes over a name that it does not know. Those of the model's files it does know."""
    stored: set[str] = set()
    for path in weight_files(source):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    for name, shape in shapes.items():
        for part in stored_parts(model_type, name, shape):
            if stored.isdisjoint([part.name, part.name.removeprefix(f"{base_prefix}.")]):
                raise InputError(
                    f'rollout.engine = "sglang" cannot update this {model_type} model: '
                    f"its files have no tensor named {part.name}"
                )
