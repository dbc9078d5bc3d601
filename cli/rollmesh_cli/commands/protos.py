"""`rollmesh protos`: the contract, for clients in other languages."""

from pathlib import Path
from typing import Annotated

import typer

from rollmesh.errors import InputError


def protos_command(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    print(*write_protos(folder), sep="\n")


def write_protos(folder: Path) -> list[Path]:
    """Write the .proto files under rollmesh/v1/, where their imports expect them."""
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout at its root.
    source = package / "proto_files"
    if not source.is_dir():
        source = package.parents[1] / "protos"
    written = []
    for proto in sorted(source.rglob("*.proto")):
        written.append(folder / proto.relative_to(source))
        try:
            written[-1].parent.mkdir(parents=True, exist_ok=True)
            written[-1].write_bytes(proto.read_bytes())
        except OSError as error:
            raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    return written
