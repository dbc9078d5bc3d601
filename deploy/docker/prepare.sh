# Hands a job's run/ folder to the services' user, $1. A bind mount keeps the owners that it has on
# the host, and Docker makes a missing one for root, so the services could not write there.
set -eu
if [ ! -f /project/config.toml ]; then
  echo "error: the folder that ROLLMESH_PROJECT names has no config.toml" >&2
  exit 2
fi
mkdir -p /project/run/ledger
chown -R -h "${1%%:*}:$(stat -c %g /project)" /project/run
find /project/run -type d -exec chmod g+rwxs {} +
chown -R -h "$1" /cache
