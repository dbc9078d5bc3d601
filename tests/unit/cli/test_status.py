"""What `rollmesh status` advises when nothing answers."""

import shutil
import socket
from pathlib import Path

import pytest

from rollmesh.errors import RunError
from rollmesh.runs.endpoints import ServiceEntry, write_endpoints
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.commands.status import show_status

KILLED_RUN = Path(__file__).parents[2] / "fixtures" / "run-0.1.0" / "run"


def test_a_killed_runs_folder_points_to_resume_and_an_address_to_tls(tmp_path):
    folder = RunDir(shutil.copytree(KILLED_RUN, tmp_path / "run"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        services = [ServiceEntry(name, address, address, 0) for name in ("router", "staleness")]
        write_endpoints(folder, "killed", services)
        with pytest.raises(RunError, match=r"has \d+ of \d+ steps; .* --resume continues it$"):
            show_status(str(folder.root), None, as_json=False)
        with pytest.raises(RunError, match="if it has TLS, add --config"):
            show_status(address, None, as_json=False)
