"""Mutual TLS and the bearer token, on real services."""

import secrets
import signal
from datetime import datetime

import grpc
import pytest
import trustme

from rollmesh import Client, Credentials
from rollmesh.errors import InputError
from rollmesh.rpc.credentials import channel_tls, require_acceptable_certificate
from rollmesh.v1 import rollout_pb2, router_pb2, staleness_pb2, trainer_pb2, weights_pb2
from tests.support.jobs import settings, wait_until
from tests.support.requests import refused, request

SERVED = {
    "staleness": [staleness_pb2],
    "router": [router_pb2],
    "trainer": [trainer_pb2, weights_pb2],
    "rollout-0": [rollout_pb2, weights_pb2],
    "driver": [],
}
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
HEALTH = "/grpc.health.v1.Health/Check"
TOKEN = secrets.token_hex(32)


def issue(folder, name="rollmesh", authority=None, **options):
    authority = authority or trustme.CA()
    leaf = authority.issue_cert(name, **options)
    folder.mkdir()
    files = {key: folder / key for key in ("tls_ca", "tls_cert", "tls_key")}
    authority.cert_pem.write_to_path(files["tls_ca"])
    leaf.cert_chain_pems[0].write_to_path(files["tls_cert"])
    leaf.private_key_pem.write_to_path(files["tls_key"])
    return files


def every_method(job):
    for name, service in job.services().items():
        yield service["address"], REFLECTION
        for module in SERVED[name]:
            for described in module.DESCRIPTOR.services_by_name.values():
                for method in described.methods:
                    yield service["address"], f"/{described.full_name}/{method.name}"


def status_of(address, path, tls=None, header=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "rollmesh")]
    channel = (
        grpc.secure_channel(address, tls, options)
        if tls
        else grpc.insecure_channel(address, options)
    )
    with channel:
        metadata = [("authorization", header)] if header else []
        call = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=20)
        try:
            next(call)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"


async def test_every_rpc_turns_away_a_caller_without_the_certificate_or_the_token(job):
    authority = trustme.CA()
    ours, foreign = issue(job.folder / "ours", authority=authority), issue(job.folder / "foreign")
    (job.folder / "token").write_text(f"{TOKEN}\r\n", encoding="utf-8-sig")
    # Half from the config, and half from the environment.
    job.env |= {"ROLLMESH_TLS_KEY": str(ours["tls_key"]), "ROLLMESH_TLS_SERVER_NAME": "rollmesh"}
    secure = settings(
        "security.tls_ca=ours/tls_ca", "security.tls_cert=ours/tls_cert",
        "security.bearer_token_file=token", "run.steps=100000", "eval.heldout.every=1000",
    )  # fmt: skip
    launcher = job.start("train", *secure)
    wait_until(lambda: len(job.metrics()) >= 3)
    assert "running" in job.command("status", job.run_dir)

    good = channel_tls(Credentials(**ours))
    no_certificate = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    stranger = channel_tls(Credentials(**foreign | {"tls_ca": ours["tls_ca"]}))
    methods = list(every_method(job))
    assert len(methods) > 25
    for address, path in methods:
        for header in (None, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN):
            assert status_of(address, path, good, header) == "UNAUTHENTICATED", path
        for tls in (None, no_certificate, stranger):
            assert status_of(address, path, tls, f"Bearer {TOKEN}") == "UNAVAILABLE", path
        assert status_of(address, path, good, f"Bearer {TOKEN}") not in (
            "UNAUTHENTICATED",
            "UNAVAILABLE",
        ), path
    for service in job.services().values():
        assert status_of(service["address"], HEALTH, good) == "OK"

    credentials = Credentials(bearer_token=TOKEN, tls_server_name="rollmesh", **ours)
    assert TOKEN not in repr(credentials)
    async with Client.from_run_dir(job.run_dir, credentials=credentials) as client:
        assert (await client.generate(request())).group.samples
    launcher.send_signal(signal.SIGTERM)
    output = job.finish(launcher, status=143) + job.command("check", job.config, "--json", *secure)
    key = ours["tls_key"].read_text().splitlines()[1]
    for text in (output.encode(), *(p.read_bytes() for p in job.run_dir.rglob("*") if p.is_file())):
        assert TOKEN.encode() not in text and key.encode() not in text


async def test_a_token_from_the_environment_works_without_tls_and_reaches_no_reward(job):
    job.env["ROLLMESH_BEARER_TOKEN"] = TOKEN
    (job.folder / "spy.py").write_text(
        "import os\ndef score(sample): return 'ROLLMESH_BEARER_TOKEN' in os.environ"
    )
    job.start("up", *settings("reward.function=spy.py:score"))
    spying = request(reward__function="spy.py:score")
    async with job.client() as client:
        with refused("UNAUTHENTICATED", "ROLLMESH_BEARER_TOKEN"):
            await client.generate(spying)
    async with Client.from_run_dir(
        job.run_dir, credentials=Credentials(bearer_token=TOKEN)
    ) as client:
        assert [sample.reward for sample in (await client.generate(spying)).group.samples] == [
            0
        ] * 4

    router = job.services()["router"]["address"]
    assert "running" in job.command("status", router)
    del job.env["ROLLMESH_BEARER_TOKEN"]
    assert "bearer token is missing or wrong" in job.command("status", router, status=2)
    assert job.command("health", router) == "SERVING\n"


@pytest.mark.parametrize(
    "flags",
    [
        ["--listen", "0.0.0.0:0"],
        ["--listen", "[::]:0"],
        ["--metrics", "0.0.0.0:0"],
        ["--health", "example.invalid:0"],
    ],
)
def test_a_service_does_not_listen_beyond_loopback_unprotected(job, flags):
    (message,) = job.command("serve", "router", *flags, status=2).splitlines()
    assert " ".join(flags) in message and "--private-network" in message


def test_under_tls_a_probe_has_a_port_that_offers_health_checks_alone(job):
    for key, path in issue(job.folder / "tls").items():
        job.env[f"ROLLMESH_{key.upper()}"] = str(path)
    (health,) = job.free_addresses(1)
    assert "does not answer" in job.command("health", health, status=1)
    job.spawn("serve", "router", "--health", health)
    wait_until(lambda: status_of(health, HEALTH) == "OK")
    assert status_of(health, "/rollmesh.v1.RouterService/ListWorkers") == "UNIMPLEMENTED"


def test_bad_credentials_are_named_and_no_secret_is_repeated(job):
    good, other = issue(job.folder / "good"), issue(job.folder / "other")
    expired = issue(job.folder / "expired", not_after=datetime(2020, 1, 1))

    def check(host="rollmesh", **fields):
        require_acceptable_certificate(Credentials(**fields), host)

    check(**good)
    for words, fields in {
        "also needs security.tls_key": good | {"tls_key": None},
        "not the unencrypted key": good | {"tls_key": other["tls_key"]},
        "is not a PEM file": good | {"tls_ca": job.config},
        "has no certificate": good | {"tls_ca": good["tls_key"]},
        "unable to get local issuer": good | {"tls_ca": other["tls_ca"]},
        "has expired": expired,
        "mismatch": good | {"host": "127.0.0.1"},
        "16 to 4096": {"bearer_token": "short"},
    }.items():
        with pytest.raises(InputError, match=words):
            check(**fields)

    for key in ("bearer_token", "bearer_token_file"):
        message = job.train(*settings(f"security.{key}={TOKEN}"), status=2)
        assert "security.bearer_token_file" in message and TOKEN not in message
