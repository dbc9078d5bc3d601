"""`token`: the bearer token that a launcher makes for a run whose config sets none."""

import os
import re
import secrets
from dataclasses import replace

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.rpc.credentials import Credentials
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import write_atomically


def needs_token(configured: Credentials) -> bool:
    """Whether the config gives no authentication, so that the run needs a generated token."""
    return not (configured.bearer_token or configured.tls_ca)


def has_unusable_token(folder: RunDir, configured: Credentials) -> bool:
    """Whether the folder has a `token` file that cannot serve as the run's token."""
    if not os.path.lexists(folder.token):
        return False
    if not folder.token.is_file() or not os.access(folder.token, os.R_OK):
        return True
    token, stat = _read(folder), folder.token.stat()
    if not needs_token(configured):
        return token != configured.bearer_token
    is_private = stat.st_uid == os.geteuid() and not stat.st_mode & 0o077
    return not (is_private and re.fullmatch(r"[!-~]{16,4096}", token))


def ensure_token(folder: RunDir, configured: Credentials) -> Credentials:
    """Return the run's credentials, and generate its token if it needs one.

    A resume keeps the token, so that its clients can go on.
    """
    if has_unusable_token(folder, configured):
        folder.token.unlink()
    if not needs_token(configured):
        return configured
    if not folder.token.exists():
        write_atomically(folder.token, secrets.token_hex(32).encode(), b"\n", private=True)
    return replace(configured, bearer_token=_read(folder))


def client_credentials(folder: RunDir, config: RunConfig) -> Credentials:
    """The credentials for calling the live run in a folder.

    The folder's token comes before the environment's, which may be another run's.
    """
    if folder.token.exists() and not (config.security.tls_ca or os.getenv("ROLLMESH_TLS_CA")):
        return Credentials(bearer_token=_read(folder))
    return Credentials.load(config)


def _read(folder: RunDir) -> str:
    try:
        return folder.token.read_text("ascii", "replace").strip()
    except OSError as error:
        raise InputError(
            f"cannot read {folder.token}: {error.strerror}; a run admits only its owner"
        ) from None
