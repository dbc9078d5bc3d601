"""The keys of `[weights]`."""

from typing import Literal

from pydantic import Field

from rollmesh.config.types import Text
from rollmesh.generation.settings import Frozen


class WeightsSection(Frozen):
    """How new weights travel from the trainer to the workers.

    [Scaling](../guides/scaling.md#weights) describes the transports.
    """

    transport: Literal["auto", "grpc", "broadcast"] = Field(
        default="auto",
        description="`auto` uses shared memory on the trainer's host, and gRPC elsewhere. `grpc` "
        "always streams. `broadcast` sends from the trainer straight into a server engine, with "
        "torch.distributed.",
    )
    delta: bool = Field(
        default=True, description="Sends only what has changed, where that is much smaller."
    )
    relay: bool = Field(default=True, description="Lets workers fetch weights from each other.")
    bucket_mb: float = Field(
        default=1024.0,
        gt=0,
        le=1e9,
        description="The MiB of weights that are handled at once. It is also the size of the "
        "files of a checkpoint or an export.",
    )
    scratch_dir: Text | None = Field(
        default=None,
        description="Where deltas, and versions larger than a bucket, are kept. By default, the "
        "system's temporary folder.",
    )
