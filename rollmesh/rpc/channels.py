"""Client channels, and typed stubs for them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self, cast

import grpc
from grpc_health.v1 import health_pb2_grpc

from rollmesh.limits import CHUNK_BYTES, KEEPALIVE_MS, MAX_GROUP_BYTES, MAX_REQUEST_BYTES
from rollmesh.rpc.credentials import Credentials, authorization_header, channel_tls
from rollmesh.v1 import (
    rollout_pb2_grpc,
    router_pb2_grpc,
    staleness_pb2_grpc,
    trainer_pb2_grpc,
    weights_pb2_grpc,
)

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # A reply may hold a whole group.
    ("grpc.max_receive_message_length", MAX_GROUP_BYTES + MAX_REQUEST_BYTES),
    # Pings end the calls to a peer that vanished or froze, on quiet streams too.
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # A restarted peer is found within a second.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
# To size its window, a receiver pings its peer when data arrives. On a link that carries a small
# message now and then, that doubles the packets, and costs a third of a call.
FIXED_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", CHUNK_BYTES)]


class Channel:
    """A connection to one peer. Create it inside the event loop that will use it.

    It wraps gRPC's channel to add the bearer token: gRPC's own call credentials need TLS, and its
    interceptors cost a task for each call. Without `large_messages`, it uses `FIXED_WINDOW`.
    """

    def __init__(
        self, address: str, credentials: Credentials, *, large_messages: bool = True
    ) -> None:
        options: list[tuple[str, object]] = [*_OPTIONS, *([] if large_messages else FIXED_WINDOW)]
        if credentials.tls_ca:
            if name := credentials.tls_server_name:
                options.append(("grpc.ssl_target_name_override", name))
            self._channel = grpc.aio.secure_channel(address, channel_tls(credentials), options)
        else:
            self._channel = grpc.aio.insecure_channel(address, options)
        header = authorization_header(credentials)
        metadata = (("authorization", header),) if header else ()

        def with_metadata(make_method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: partial(make_method(*args, **kwargs), metadata=metadata)

        self.unary_unary = with_metadata(self._channel.unary_unary)
        self.unary_stream = with_metadata(self._channel.unary_stream)
        self.stream_unary = with_metadata(self._channel.stream_unary)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()


# One generated class serves both kinds of channel; its async twin exists for type checkers only.


def staleness_stub(channel: Channel) -> staleness_pb2_grpc.StalenessServiceAsyncStub:
    stub = _stub(staleness_pb2_grpc.StalenessServiceStub, channel)
    return cast("staleness_pb2_grpc.StalenessServiceAsyncStub", stub)


def router_stub(channel: Channel) -> router_pb2_grpc.RouterServiceAsyncStub:
    stub = _stub(router_pb2_grpc.RouterServiceStub, channel)
    return cast("router_pb2_grpc.RouterServiceAsyncStub", stub)


def rollout_stub(channel: Channel) -> rollout_pb2_grpc.RolloutServiceAsyncStub:
    stub = _stub(rollout_pb2_grpc.RolloutServiceStub, channel)
    return cast("rollout_pb2_grpc.RolloutServiceAsyncStub", stub)


def trainer_stub(channel: Channel) -> trainer_pb2_grpc.TrainerServiceAsyncStub:
    stub = _stub(trainer_pb2_grpc.TrainerServiceStub, channel)
    return cast("trainer_pb2_grpc.TrainerServiceAsyncStub", stub)


def weights_stub(channel: Channel) -> weights_pb2_grpc.WeightsServiceAsyncStub:
    stub = _stub(weights_pb2_grpc.WeightsServiceStub, channel)
    return cast("weights_pb2_grpc.WeightsServiceAsyncStub", stub)


def health_stub(channel: Channel) -> Any:
    return _stub(health_pb2_grpc.HealthStub, channel)


def _stub(kind: Callable[[Any], object], channel: Channel) -> object:
    return kind(channel)
