"""Carries out a Dockerfile without Docker.

Every COPY and RUN really happens, in a root of its own. Only the base image is a stand-in: this
machine's /usr and its bare Python, with none of the tests' packages. pip installs from a
`Wheelhouse`.
"""

import ast
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.tools import program, run

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", sys.base_prefix]
_ETC = ["login.defs", "nsswitch.conf", "ld.so.cache", "alternatives"]
_BASE_PATH = f"{sys.base_prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Image:
    """A root folder, and the folders of this machine that are mounted in it."""

    root: Path
    system: list
    env: dict = field(default_factory=lambda: {"PATH": _BASE_PATH})
    entrypoint: list = field(default_factory=list)
    user: str = "0:0"

    @classmethod
    def bare(cls, root, mounted=()):
        for folder in ("etc", "proc", "dev", "sys", "tmp"):
            (root / folder).mkdir(parents=True)
        run("cp", "-a", *(f"/etc/{name}" for name in _ETC), root / "etc")
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        return cls(root, [*_SYSTEM, *mounted])

    def command(self, words, env, mounts=(), options=(), *, writable=False):
        """The command that runs `words` in it. A mount is (source, target, is read-only)."""
        system = [(path, path, True) for path in self.system if Path(path).exists()]
        line = [program("bwrap"), "--bind" if writable else "--ro-bind", self.root, "/"]
        line += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        line += ["--perms", "1777", "--tmpfs", "/tmp", "--perms", "1777", "--tmpfs", "/dev/shm"]
        for source, target, is_read_only in [*system, *mounts]:
            point = self.root / str(target).lstrip("/")
            point.parent.mkdir(parents=True, exist_ok=True)
            if not point.exists():
                point.mkdir() if Path(source).is_dir() else point.touch()
            # Under /tmp, a bind alone would make parents that only root can enter.
            line += ["--dir", Path(target).parent]
            line += ["--ro-bind" if is_read_only else "--bind", source, target]
        line += ["--unshare-pid", "--die-with-parent", "--clearenv", *options]
        for name, value in (self.env | env).items():
            line += ["--setenv", name, value]
        return [*map(str, line), *words]


class Builder:
    """Builds each stage of the Dockerfile once."""

    def __init__(self, folder, wheelhouse):
        self._folder = folder
        self._wheelhouse = wheelhouse
        self._stages = {}

    def build(self, spec):
        """`spec` is a Compose service's `build`."""
        if spec["target"] not in self._stages:
            self._stages[spec["target"]] = self._build_stage(spec)
        return self._stages[spec["target"]]

    def _build_stage(self, spec):
        text = Path(spec["context"], spec["dockerfile"]).read_text()
        text = re.sub(r"^#.*", "", text, flags=re.M).replace("\\\n", " ")
        pattern = rf"^FROM (\S+) AS {spec['target']}\n(.*?)(?=^FROM |\Z)"
        parent, body = re.search(pattern, text, re.M | re.S).groups()
        root = self._folder / spec["target"]
        if parent == "${BASE}":
            image = Image.bare(root, self._wheelhouse.paths)
        else:
            image = self.build(spec | {"target": parent})
            run("cp", "-al", image.root, root)
            image = replace(image, root=root, env=dict(image.env))

        arguments = {}
        for line in filter(str.strip, body.splitlines()):
            instruction, rest = line.split(maxsplit=1)
            match instruction:
                case "ARG":
                    name, default = rest.split("=")
                    arguments[name] = spec.get("args", {}).get(name, default)
                case "ENV":
                    pairs = shlex.split(rest.replace("$PATH", image.env["PATH"]))
                    image.env |= dict(pair.split("=", 1) for pair in pairs)
                case "COPY":
                    self._copy(spec, image, *rest.split())
                case "RUN":
                    assert image.user == "0:0"
                    env = self._wheelhouse.env | arguments
                    shell = ["sh", "-c", rest]
                    options = ["--cap-add", "ALL", "--chdir", "/"]
                    run(*image.command(shell, env, (), options, writable=True))
                case "USER":
                    image.user = rest
                case "ENTRYPOINT":
                    image.entrypoint = ast.literal_eval(rest)
                case _:
                    raise ValueError(f"no stand-in for the instruction {instruction}")
        return image

    def _copy(self, spec, image, *words):
        *patterns, target = words
        if not patterns[0].startswith("--from="):
            origin = self._context(Path(spec["context"]))
        elif (name := patterns.pop(0).removeprefix("--from=")) in spec.get(
            "additional_contexts", {}
        ):
            origin = Path(spec["additional_contexts"][name])
        else:
            origin = self.build(spec | {"target": name}).root
        folder = image.root / target.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in patterns:
            for source in (
                origin.glob(pattern) if "[" in pattern else [origin / pattern.lstrip("/")]
            ):
                if source.is_dir():
                    shutil.copytree(source, folder, dirs_exist_ok=True)
                else:
                    shutil.copy(source, folder)

    def _context(self, checkout):
        """Only what .dockerignore lets in."""
        context = self._folder / "context"
        if not context.exists():
            context.mkdir()
            rules = (checkout / ".dockerignore").read_text().split()
            assert rules[0] == "*"
            kept = [rule[1:] for rule in rules if rule.startswith("!")]
            run("cp", "-r", "--parents", *kept, context, cwd=checkout)
        return context
