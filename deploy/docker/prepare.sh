# Hands a job's run/ folder, and a bearer token in it, to the services' user, $1. A bind mount keeps
# the owners that it has on the host, and Docker makes a missing one for root, so the services could
# not write there.
set -eu
if [ ! -f /project/config.toml ]; then
  echo "error: the folder that ROLLMESH_PROJECT names has no config.toml" >&2
  exit 2
fi
mkdir -p /project/run/ledger
# A folder that is theirs already may be in use, with files that come and go.
owned() { [ "$(stat -c %u "$2")" = "${1%%:*}" ]; }
if ! owned "$1" /project/run || ! owned "$1" /project/run/ledger; then
  chown -R -h "${1%%:*}:$(stat -c %g /project)" /project/run
  find /project/run -type d -exec chmod g+rwxs {} +
fi
# The bearer token is the one that the job's config names, or else a random one that the run keeps.
cd /project
umask 077
python3 -I - <<'END'
import secrets
import sys
from pathlib import Path

from rollmesh.config.load import load_config
from rollmesh.errors import InputError
from rollmesh.rpc.credentials import Credentials

try:
    named = Credentials.load(load_config(Path("config.toml")), {}).bearer_token
except InputError as error:
    sys.exit(f"error: {error}")
token = Path("run/token")
if named or not (token.exists() and token.stat().st_size):
    token.write_text(named or secrets.token_hex(32))
END
chown -h "${1%%:*}" run/token
owned "$1" /cache || chown -R -h "$1" /cache
