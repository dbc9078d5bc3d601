"""How a service's process sets up its logs."""

import json
import subprocess
import sys

SCRIPT = """
import logging
from rollmesh_cli.runtime.setup import log_as_json

logging.basicConfig()
log_as_json("trainer", "info", {"not-for-the-logs"})
logging.warning("the key is not-for-the-logs")
"""


def test_logs_are_redacted_json_even_if_a_library_has_set_logging_up_before():
    errors = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True).stderr
    assert json.loads(errors)["message"].startswith("the key is")
    assert "not-for-the-logs" not in errors
