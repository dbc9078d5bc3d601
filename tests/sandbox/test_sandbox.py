"""The sandbox's walls and limits, and the tools, on the real bubblewrap."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid

import psutil
import pytest
from transformers.utils import get_json_schema

from rollmesh import Sandbox, run_sandboxed, run_tools
from rollmesh.agents.task import AgentTask
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.sandbox.bubblewrap import SandboxUnavailable
from tests.support.jobs import wait_until
from tests.support.sessions import (
    QUESTION,
    ScriptedEngine,
    chat_folder,
    episode_context,
    open_session,
)
from tests.support.tools import program


@pytest.fixture(autouse=True)
def bubblewrap():
    program("bwrap")


@pytest.fixture
def sleeper():
    """Code that leaves a program behind in a session of its own, and a search for that program."""
    command = ["sleep", f"987.{uuid.uuid4().int % 10**9}"]
    code = f"import subprocess; subprocess.Popen({command}, start_new_session=True)\n"
    return code, lambda: [
        p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == command
    ]


def test_it_runs_a_program_on_its_input():
    code = "import sys; print(sys.stdin.read()[-2:]); open('/dev/stderr', 'w').write('é'); exit(3)"
    result = run_sandboxed(code + " " * 200_000, stdin="x" * 200_000 + "日本")
    assert vars(result) == {"stdout": "日本\n", "stderr": "é", "returncode": 3, "timed_out": False}


def test_it_has_no_network_and_none_of_the_jobs_files_or_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hunter2")
    (tmp_path / "token").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        refused = run_sandboxed(f"import socket; socket.create_connection({server.getsockname()})")
    assert "ConnectionRefusedError" in refused.stderr
    for path in (tmp_path / "token", __file__):
        assert "FileNotFoundError" in run_sandboxed(f"open({str(path)!r})").stderr
    assert "Read-only" in run_sandboxed("open('/usr/lib/new', 'w')").stderr
    seen = run_sandboxed("import os; os.system('cat /proc/*/environ')").stdout
    assert "HOME=/tmp" in seen and "hunter2" not in seen


@pytest.mark.parametrize(
    ("code", "limits", "ending"),
    [
        ("while True: pass", {"timeout_s": 0.3}, "time limit"),
        ("import time; time.sleep(99)", {"timeout_s": 0.3}, "time limit"),
        ("bytearray(2**28)", {"memory_mb": 100}, "MemoryError"),
        (
            "import os, time; os.fork(); os.fork(); x = b'x' * 2**26; time.sleep(99)",
            {"memory_mb": 100},
            "memory limit",
        ),
        ("[subprocess.Popen(['sleep', '9']) for _ in range(9)]", {"processes": 8}, "unavailable"),
        ("while True: print('x' * 999)", {"output_bytes": 5000}, "output limit"),
        ("[open(n, 'wb').write(bytes(2**25)) for n in 'abc']", {}, "No space left on device"),
    ],
)
def test_it_ends_at_each_limit_and_leaves_nothing_running(code, limits, ending, sleeper):
    starts, find = sleeper
    result = run_sandboxed(starts + code, **limits)
    assert result.stderr.strip().endswith(ending) and result.returncode
    assert result.timed_out == (ending == "time limit") and len(result.stdout) <= 5000
    wait_until(lambda: not find())


def test_it_yields_to_other_work_and_is_not_charged_for_the_wait():
    core = min(os.sched_getaffinity(0))
    spin = "import os, time\nos.sched_setaffinity(0, [%d])\nwhile time.process_time() < %s: pass\n"
    timed = f"import time; start = time.time()\n{spin % (core, 0.4)}"
    with subprocess.Popen([sys.executable, "-c", spin % (core, 1.5)]):
        result = run_sandboxed(f"{timed}print(os.nice(0), time.time() - start)", timeout_s=0.8)
    niceness, seconds = result.stdout.split()
    assert niceness == "19" and float(seconds) > 0.8


def test_it_ends_when_its_caller_is_killed(sleeper):
    starts, find = sleeper
    code = f"import rollmesh; rollmesh.run_sandboxed({starts + 'import time; time.sleep(9)'!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as caller:
        wait_until(find)
        caller.send_signal(signal.SIGKILL)
    wait_until(lambda: not find())


def test_an_environment_lends_its_packages(monkeypatch):

    # pytest's own folders are closed to the user that root's sandboxes run as.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", folder], check=True)
        (version,) = os.listdir(f"{folder}/lib")
        with open(f"{folder}/lib/{version}/site-packages/mine.py", "w") as file:
            file.write("print('lent')")
        monkeypatch.setenv("ROLLMESH_SANDBOX_ENV", folder)
        assert run_sandboxed("import mine").stdout == "lent\n"


def test_the_tools_keep_their_state_through_errors_and_timeouts(sleeper):
    starts, find = sleeper
    with Sandbox(timeout_s=0.5, max_characters=200) as box, Sandbox() as other:
        assert box.python(f"{starts}x = 6; open('a.py', 'w').write('y = 7'); None") == "[no output]"
        assert box.shell("mkdir d && cd d && V=1; cat ../a.py; false") == "y = 7[exit status 1]"
        assert box.shell("read line; echo $V $PWD") == "1 /tmp/d"
        assert "syntax error" in box.shell("if then") and "SystemExit" in box.python("exit()")
        assert box.python("1 / 0").endswith("in <module>\nZeroDivisionError: division by zero")
        assert box.python("print('so far')\nwhile True: pass").endswith("time limit\nso far")
        assert "time limit" in box.shell("sleep 99") and "status 4" in box.shell("exit 4")
        assert box.shell("pwd; ls") == "/tmp\na.py\nd"
        assert "output limit" in box.shell("yes")
        assert "[800 characters are left out]" in box.python("print('x' * 1000)")
        assert box.python("import a; x * a.y") == "42"
        assert "NameError" in other.python("x") and other.shell("ls") == "[no output]"
        wait_until(lambda: [each.status() for each in find()] == [psutil.STATUS_STOPPED])

        assert "files are gone" in box.python("sum(range(10**12))")
        assert not find() and "NameError" in box.python(f"{starts}x")
    assert not find()


@pytest.mark.parametrize(
    "flood",
    [
        # It prints on after the interrupt, as any flood does while the host is busy.
        "try:\n  while True: print('y' * 999)\nfinally: print('z' * 3 * 2**20)",
        # The interrupt comes when the code has ended, while its error is printed.
        "raise ValueError('y' * 3 * 2**20)",
    ],
)
def test_the_state_outlasts_the_output_limit_whenever_the_interrupt_comes(flood):
    with Sandbox() as box:
        assert "output limit" in box.python(f"x = 6\n{flood}")
        assert box.python("x") == "6"


def test_the_tools_have_the_docstrings_that_trl_needs():
    box = Sandbox()
    assert all(get_json_schema(tool)["function"]["description"] for tool in (box.python, box.shell))


def test_it_outlives_the_thread_of_its_first_call_and_is_not_shared_with_a_fork(monkeypatch):
    with Sandbox() as box:
        (thread := threading.Thread(target=box.python, args=["x = 6"])).start()
        thread.join()
        time.sleep(0.1)
        assert box.python("x") == "6"
        with monkeypatch.context() as patch, pytest.raises(SandboxUnavailable, match="share it"):
            patch.setattr(os, "getpid", os.getppid)
            box.python("x")


async def test_an_agent_calls_the_tools_and_fails_where_no_sandbox_starts(tiny, monkeypatch):
    tokenizer = Tokenizer(str(chat_folder(tiny)))

    async def episode(tools, *codes):
        calls = [
            f'<tool_call>{{"name": "python", "arguments": {{"code": "{code}"}}}}</tool_call>'
            for code in codes
        ]
        context = episode_context(ScriptedEngine(tokenizer, [*calls, "done"]), tokenizer)
        async with open_session(context) as (_, client):
            task = AgentTask(str(client.base_url).rstrip("/"), client.api_key, QUESTION, 0, {}, [])
            return [m["content"] for m in await run_tools(task, tools) if m["role"] == "tool"]

    def python(code: str):
        return run_sandboxed(code).stdout

    with Sandbox() as box:
        assert await episode([box.python, box.shell], "x = 6", "x * 7") == ["[no output]", "42"]
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SandboxUnavailable, match="apt-get install bubblewrap"):
        await episode([python], "1")


def test_a_host_without_user_namespaces_is_told_the_cure():
    code = "import rollmesh; rollmesh.Sandbox()"
    walls = ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    done = subprocess.run([*walls, sys.executable, "-c", code], capture_output=True, text=True)
    assert "cannot start (bwrap: " in done.stderr and "user.max_user_namespaces" in done.stderr
