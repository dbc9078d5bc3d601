"""The limit on open files, which a service with many connections needs raised."""

import subprocess
import sys


def test_a_service_lifts_a_low_limit_on_open_files():
    script = """
import resource
from rollmesh_cli.runtime.setup import allow_many_connections
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
allow_many_connections()
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1000, 1000)\n"
