"""gRPC ignores a misspelt option, so each is tested by its effect."""

import asyncio

import pytest

from rollmesh import Client, Credentials
from rollmesh.errors import InputError, InvalidArgument
from rollmesh.rpc.server import Server
from rollmesh.v1 import GenerateRequest, GenerateResponse, router_pb2
from rollmesh.v1.router_pb2_grpc import RouterServiceServicer, add_RouterServiceServicer_to_server
from tests.support.requests import refused


class Echo(RouterServiceServicer):
    async def Generate(self, request, context):
        if request.run_id == "refuse":
            raise InvalidArgument(request.label_json)
        if request.run_id == "crash":
            raise ZeroDivisionError("a bug")
        return GenerateResponse(worker=request.label_json)


@pytest.fixture
async def server():
    server = Server("127.0.0.1:0", Credentials())
    add_RouterServiceServicer_to_server(Echo(), server.grpc)
    async with server.serving(router_pb2.DESCRIPTOR):
        yield server


@pytest.fixture
async def client(server):
    async with Client(router=server.address) as client:
        yield client


async def test_two_servers_cannot_share_a_port(server):
    with pytest.raises(InputError, match="cannot listen"):
        Server(server.address, Credentials())


async def test_messages_over_four_mib_pass_both_ways(client):
    large = "x" * 20_000_000
    assert (await client.generate(GenerateRequest(label_json=large))).worker == large


async def test_a_long_error_keeps_its_code(client):
    with refused("INVALID_ARGUMENT", "\u4e16" * 50):
        await client.generate(GenerateRequest(run_id="refuse", label_json="\u4e16" * 50_000))


async def test_a_bug_in_a_handler_is_internal_and_named(client):
    with refused("INTERNAL", "ZeroDivisionError: a bug"):
        await client.generate(GenerateRequest(run_id="crash"))


async def test_a_burst_of_calls_is_queued_and_not_cancelled(client):
    labels = [str(index) for index in range(4000)]
    calls = (client.generate(GenerateRequest(label_json=label)) for label in labels)
    assert [reply.worker for reply in await asyncio.gather(*calls)] == labels
