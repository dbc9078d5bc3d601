"""Channels and typed stubs."""

from __future__ import annotations

from typing import cast

import grpc

from rollmesh.limits import MAX_GROUP_BYTES, MAX_REQUEST_BYTES
from rollmesh.v1 import (
    rollout_pb2_grpc,
    router_pb2_grpc,
    staleness_pb2_grpc,
    trainer_pb2_grpc,
    weights_pb2_grpc,
)

KEEPALIVE_MS = 10_000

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


def open_channel(address: str) -> grpc.aio.Channel:
    """Call it inside the event loop that will use the channel."""
    return grpc.aio.insecure_channel(address, options=_OPTIONS)


def is_address(text: str) -> bool:
    host, _, port = text.rpartition(":")
    plain_host = ":" not in host or (host.startswith("[") and host.endswith("]"))
    valid_port = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16
    return bool(host) and plain_host and "/" not in host and host != "unix" and valid_port


# One generated class serves both kinds of channel; its async twin exists for type checkers only.


def staleness_stub(channel: grpc.aio.Channel) -> staleness_pb2_grpc.StalenessServiceAsyncStub:
    stub = staleness_pb2_grpc.StalenessServiceStub(channel)
    return cast("staleness_pb2_grpc.StalenessServiceAsyncStub", stub)


def router_stub(channel: grpc.aio.Channel) -> router_pb2_grpc.RouterServiceAsyncStub:
    stub = router_pb2_grpc.RouterServiceStub(channel)
    return cast("router_pb2_grpc.RouterServiceAsyncStub", stub)


def rollout_stub(channel: grpc.aio.Channel) -> rollout_pb2_grpc.RolloutServiceAsyncStub:
    stub = rollout_pb2_grpc.RolloutServiceStub(channel)
    return cast("rollout_pb2_grpc.RolloutServiceAsyncStub", stub)


def trainer_stub(channel: grpc.aio.Channel) -> trainer_pb2_grpc.TrainerServiceAsyncStub:
    stub = trainer_pb2_grpc.TrainerServiceStub(channel)
    return cast("trainer_pb2_grpc.TrainerServiceAsyncStub", stub)


def weights_stub(channel: grpc.aio.Channel) -> weights_pb2_grpc.WeightsServiceAsyncStub:
    stub = weights_pb2_grpc.WeightsServiceStub(channel)
    return cast("weights_pb2_grpc.WeightsServiceAsyncStub", stub)
