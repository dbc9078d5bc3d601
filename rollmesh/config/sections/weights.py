"""The keys of `[weights]`."""

from typing import Literal

from pydantic import Field

from rollmesh.config.types import Text
from rollmesh.generation.settings import Frozen


class WeightsSection(Frozen):
    transport: Literal["auto", "grpc", "broadcast"] = "auto"
    delta: bool = True
    relay: bool = True
    bucket_mb: float = Field(default=1024.0, gt=0, le=1e9)
    scratch_dir: Text | None = None
