# Hands a job's run/ folder to the services' user, $1. A bind mount keeps the owners that it has on
# the host, and Docker makes a missing one for root, so the services could not write there.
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
owned "$1" /cache || chown -R -h "$1" /cache
