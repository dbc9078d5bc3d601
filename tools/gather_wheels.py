"""Downloads the wheels that a GPU host with no network needs for `make test-gpu` and `bench-gpu`.

The host's list has a package on each line, as `pip freeze` prints them. A wheel is fetched for each
needed package that the list lacks or has too old. A package without a version counts as too old
wherever a version is asked for, unless it is large.
"""

import argparse
import email
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / ".wheels"
FOR_TESTS = ["hypothesis", "openai", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
# These serve downloads, files that are not UTF-8, the math reward and the routers' benchmark.
UNUSED = {"chardet", "hf-xet", "kernels", "math-verify", "rollmesh", "sglang-router"}
# Too large to carry just in case. Without a version, the host's are taken to be new enough.
LARGE = {"aiohttp", "numpy", "pandas", "pyarrow", "torch", "uvloop"}

# From a package's name to its version, if that is known.
Host = dict[str, str | None]


def read_host(path: Path) -> Host:
    lines = re.findall(r"^([A-Za-z0-9][\w.-]*)(?:(?:==| +)(\d\S*))?", path.read_text(), re.M)
    return {canonicalize_name(name): version or None for name, version in lines}


def own_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    peers = (ROOT / "benchmarks/requirements.txt").read_text().split()
    return [*project["dependencies"], *extras["train"], *extras["megatron"], *peers, *FOR_TESTS]


def host_has(host: Host, name: str, versions: SpecifierSet) -> bool:
    if name not in host:
        return False
    if (version := host[name]) is None:
        return not versions or name in LARGE
    return versions.contains(version, prereleases=True)


def requirements_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        (path,) = (n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
        return email.message_from_bytes(archive.read(path)).get_all("Requires-Dist", [])


def download(requirements: list[str], python: str, machine: str, folder: Path) -> None:
    # pip matches these tags exactly. llguidance needs glibc 2.31, the newest that any wheel does.
    tags = [f"manylinux_2_{minor}_{machine}" for minor in range(31, 16, -1)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={folder}"]
    command += ["--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={tag}" for tag in (*tags, f"manylinux2014_{machine}")]
    if subprocess.run([*command, "-c", ROOT / "constraints.txt", *requirements]).returncode:
        sys.exit(f"pip could not fetch {', '.join(requirements)} for Python {python}.")


def gather(host: Host, wanted: list[str], python: str, machine: str, folder: Path) -> None:
    """Fetches what is wanted, and what that needs in turn, unless the host has it."""
    markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    markers |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine}
    needed: dict[str, SpecifierSet] = {}
    while True:
        for each in map(Requirement, wanted):
            name = canonicalize_name(each.name)
            if name not in UNUSED and (not each.marker or each.marker.evaluate(markers)):
                needed[name] = needed.get(name, SpecifierSet()) & each.specifier
        missing = {name for name, versions in needed.items() if not host_has(host, name, versions)}
        if "torch" in missing:
            sys.exit(f"The host's list must have torch{needed['torch']}, which is never carried.")
        for wheel in folder.glob("*.whl"):
            name, version, *_ = parse_wheel_filename(wheel.name)
            if needed[name].contains(version, prereleases=True):
                missing.discard(name)
            else:
                wheel.unlink()
        if not missing:
            return
        download([f"{name}{needed[name]}" for name in sorted(missing)], python, machine, folder)
        wanted = [line for wheel in folder.glob("*.whl") for line in requirements_of(wheel)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", type=Path, help="the output of the host's `pip freeze`")
    parser.add_argument("--python", default="3.12", help="the host's version of Python")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    args = parser.parse_args()
    if not args.host.is_file():
        sys.exit(f"{args.host} is no file. It should hold the output of the host's `pip freeze`.")
    host = read_host(args.host)
    # Under another name until it is whole, since the make targets go by whether it exists.
    partial = WHEELS.with_suffix(".partial")
    for folder in filter(Path.exists, (WHEELS, partial)):
        shutil.rmtree(folder)
    partial.mkdir()
    gather(host, own_requirements(), args.python, args.machine, partial)
    (partial / "python-version").write_text(args.python)
    partial.rename(WHEELS)

    sizes = {wheel.name: wheel.stat().st_size / 2**20 for wheel in sorted(WHEELS.glob("*.whl"))}
    for name, size in sizes.items():
        print(f"{size:5.1f}  {name}")
    print(f"{sum(sizes.values()):5.1f}  MiB in {WHEELS.name}/, for Python {args.python}")
    if trusted := sorted(name for name in LARGE if name in host and not host[name]):
        print(f"The list gives no version of {', '.join(trusted)}: taken to be new enough.")


if __name__ == "__main__":
    main()
