"""The keys of `[security]`."""

from rollmesh.config.types import Text
from rollmesh.generation.settings import Frozen


class SecuritySection(Frozen):
    """Paths only: the resolved config is printed and stored, so it must hold no secret."""

    bearer_token_file: Text | None = None
    tls_ca: Text | None = None
    tls_cert: Text | None = None
    tls_key: Text | None = None
    tls_server_name: Text | None = None
    private_network: bool = False
