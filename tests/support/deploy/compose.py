"""Runs what `docker compose config` resolves, without Docker.

Each container has its own network, process and mount namespaces, its image's root, its own volumes
and its own user. They meet on a bridge that reaches nothing else, with a name server like Docker's.
"""

import json
import os
import signal
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.deploy.images import Builder, Image
from tests.support.tools import ROOT, program, run

_SUBNET = "192.0.2"


def resolve(*files, **variables):
    """The services, as Compose reads the files under these variables."""
    flags = [word for file in files or ["docker-compose.yml"] for word in ("-f", file)]
    command = [program("docker-compose"), *flags, "config", "--format", "json"]
    return json.loads(run(*command, cwd=ROOT, env=variables))["services"]


class Container:
    """One instance of a service. It can be started again once it has ended."""

    def __init__(self, stack, service, spec, namespace, address):
        self.address = address
        self._spec = spec
        self._service = service
        self._namespace = namespace
        self._image = stack.image(spec)
        self._mounts = [stack.mount(volume, self._image) for volume in spec.get("volumes", [])]
        self._mounts += [(stack.folder / name, f"/etc/{name}", True) for name in stack.ETC]
        self.log = stack.folder / f"{namespace}.log"
        self.process = None

    def _inside(self, words):
        spec = self._spec
        user, group = spec.get("user", self._image.user).split(":")
        options = ["--unshare-uts", "--hostname", self._service, "--cap-drop", "ALL"]
        options += ["--chdir", spec.get("working_dir", "/")]
        for name in spec.get("cap_add", []) if user == "0" else ["SETUID", "SETGID"]:
            options += ["--cap-add", f"CAP_{name}"]
        if user != "0":
            words = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", *words]
        env = {name: value for name, value in spec.get("environment", {}).items() if value}
        sandbox = self._image.command(words, env, self._mounts, options)
        return [program("ip"), "netns", "exec", self._namespace, *sandbox]

    def start(self):
        entrypoint = self._spec.get("entrypoint") or self._image.entrypoint
        words = self._inside([*entrypoint, *(self._spec.get("command") or [])])
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(words, stdout=log, stderr=log)

    def execute(self, *words, status=0):
        return run(*self._inside([*words]), status=status)

    def is_healthy(self):
        kind, *words = self._spec["healthcheck"]["test"]
        assert kind == "CMD" and self.process.poll() is None, self.log.read_text()
        return subprocess.run(self._inside(words), capture_output=True).returncode == 0

    def main_process(self):
        (init,) = psutil.Process(self.process.pid).children()
        return min(init.children(), key=psutil.Process.create_time)

    def wait(self, seconds=240):
        return self.process.wait(seconds)

    def remove(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Stack:
    """The containers of one `docker compose up`, and their network."""

    ETC = ("resolv.conf", "hosts")

    def __init__(self, services, folder, wheelhouse):
        self.services = services
        self.folder = folder
        self.containers = {}
        self._builder = Builder(folder, wheelhouse)
        self._hub = f"rollmesh-{uuid.uuid4().hex[:8]}"
        self._cleanup = ExitStack()
        self._names = folder / "names"

    def __enter__(self):
        with self._cleanup:
            self._add_namespace(self._hub)
            self._ip(self._hub, "link add bridge0 type bridge")
            self._ip(self._hub, f"address add {_SUBNET}.1/24 dev bridge0")
            self._ip(self._hub, "link set bridge0 up")
            (self.folder / "resolv.conf").write_text(f"nameserver {_SUBNET}.1\n")
            (self.folder / "hosts").write_text("127.0.0.1 localhost\n")
            self._names.touch()
            flags = ["--no-daemon", "--conf-file=", "--no-resolv", "--no-hosts", "--local=/#/"]
            name_server = [program("dnsmasq"), *flags, f"--addn-hosts={self._names}"]
            self._name_server = subprocess.Popen(
                self.on_the_bridge(*name_server), stderr=subprocess.DEVNULL
            )
            self._cleanup.callback(self._name_server.wait)
            self._cleanup.callback(self._name_server.kill)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def on_the_bridge(self, *words):
        return [program("ip"), "netns", "exec", self._hub, *words]

    def image(self, spec):
        if "build" in spec:
            return self._builder.build(spec["build"])
        # Debian's build stands in for the image.
        assert spec["image"].startswith("prom/prometheus:")
        image = Image.bare(self.folder / "prometheus-image")
        (image.root / "prometheus").mkdir()
        os.chown(image.root / "prometheus", 65534, 65534)
        image.entrypoint = [program("prometheus")]
        return image

    def mount(self, volume, image):
        source = Path(volume["source"])
        if volume["type"] == "volume":
            # As in Docker, a new volume starts as what the image has in that place.
            source = self.folder / f"volume-{source}"
            if not source.exists():
                run("cp", "-a", image.root / volume["target"].lstrip("/"), source)
        source.mkdir(parents=True, exist_ok=True)
        return source, volume["target"], volume.get("read_only", False)

    def add(self, service):
        spec, number = self.services[service], len(self.containers) + 2
        namespace, address = f"{self._hub}-{service}-{number}", f"{_SUBNET}.{number}"
        container = Container(self, service, spec, namespace, address)
        self._add_namespace(namespace)
        self._cleanup.callback(container.remove)
        if spec.get("network_mode") != "none":
            self._ip(self._hub, f"link add port{number} type veth peer eth0 netns {namespace}")
            self._ip(self._hub, f"link set port{number} master bridge0 up")
            self._ip(namespace, f"address add {address}/24 dev eth0")
            self._ip(namespace, "link set eth0 up")
            with self._names.open("a") as names:
                names.write(f"{address} {service}\n")
            with suppress(ProcessLookupError):
                self._name_server.send_signal(signal.SIGHUP)
        self.containers[service if service not in self.containers else namespace] = container
        container.start()
        return container

    def up(self, **scale):
        """Everything but Grafana."""
        for spec in self.services.values():
            if "build" in spec:
                self.image(spec)
        prepare = self.add("prepare")
        assert prepare.wait() == 0, prepare.log.read_text()
        for service in self.services.keys() - {"prepare", "grafana"}:
            for _ in range(scale.get(service, 1)):
                self.add(service)

    def _add_namespace(self, name):
        run(program("ip"), "netns", "add", name)
        self._cleanup.callback(run, program("ip"), "netns", "delete", name)
        self._ip(name, "link set lo up")

    def _ip(self, namespace, words):
        run(program("ip"), "-netns", namespace, *words.split())
