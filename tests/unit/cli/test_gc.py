import subprocess
import sys

WITH_A_CYCLE = """
import os, weakref
from rollmesh_cli.runtime import gc, service
from rollmesh_cli.main import main

class Cycle:
    pass

def leave_a_cycle(**options):
    gc.collect_as_usual(**options)
    cycle = Cycle()
    cycle.itself = cycle
    weakref.finalize(cycle, os._exit, 7).atexit = False

gc._SWEEP_EVERY_S = 0.01
service.collect_as_usual = leave_a_cycle
main()
"""


def test_a_quiet_service_frees_its_cycles_without_reaching_the_threshold():
    command = [sys.executable, "-c", WITH_A_CYCLE, "serve", "router", "--listen", "127.0.0.1:0"]
    service = subprocess.run(command, timeout=30, start_new_session=True, check=False)
    assert service.returncode == 7
