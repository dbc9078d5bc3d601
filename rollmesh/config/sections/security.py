"""The keys of `[security]`. They hold paths only, since the resolved config is shown and stored."""

from pydantic import Field

from rollmesh.config.types import Text
from rollmesh.generation.settings import Frozen


class SecuritySection(Frozen):
    """How the services authenticate each other.

    [Security](../operations/security.md) explains these keys, and the environment variables that
    override them. Mutual TLS needs all three of `tls_ca`, `tls_cert` and `tls_key`.
    """

    bearer_token_file: Text | None = Field(
        default=None, description="A file with the token that every call must carry."
    )
    tls_ca: Text | None = Field(default=None, description="The PEM file of the authority.")
    tls_cert: Text | None = Field(default=None, description="The PEM file of the certificate.")
    tls_key: Text | None = Field(default=None, description="The PEM file of its private key.")
    tls_server_name: Text | None = Field(
        default=None,
        description="The name in the servers' certificates. By default, the host that is called.",
    )
    private_network: bool = Field(
        default=False,
        description="Lets a service listen beyond loopback with neither a token nor TLS.",
    )
