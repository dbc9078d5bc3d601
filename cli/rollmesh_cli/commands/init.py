"""`rollmesh init`: a job to start from, which is the demo's with a reward file."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.runs.jsonl import encode_jsonl
from rollmesh_cli.demo_task import lookup_task


def init_command(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    written = write_starter(folder)
    print(f"Wrote {', '.join(written)} in {folder}. Next:\n")
    print(f"  rollmesh check {folder / 'config.toml'}\n  rollmesh train {folder / 'config.toml'}")


def demo_files() -> dict[str, bytes]:
    """The demo's config and data, by file name."""
    train, test = lookup_task()
    return {
        "config.toml": _template("config.toml"),
        "train.jsonl": encode_jsonl(train),
        "test.jsonl": encode_jsonl(test),
    }


def write_starter(folder: Path) -> list[str]:
    """Write the starter job into a folder that has none of its files, and return their names."""
    contents = demo_files() | {"reward.py": _template("reward.py")}
    contents["config.toml"] = contents["config.toml"].replace(
        b'"token_f1"       ', b'"reward.py:score"'
    )
    if present := [name for name in contents if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(present)}; name a new folder")
    write_files(folder, contents)
    return list(contents)


def write_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Write the files that the folder does not have yet."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in contents.items():
            if not (folder / name).exists():
                (folder / name).write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None


def _template(name: str) -> bytes:
    return (files("rollmesh_cli") / "templates" / name).read_bytes()
