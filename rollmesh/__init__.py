"""Asynchronous reinforcement learning for language models, as a mesh of gRPC services.

The public API is what `__all__` names here and in `rollmesh.v1`.
"""

from typing import TYPE_CHECKING

from rollmesh.loss_input import LossInput
from rollmesh.rewards.sample import RewardSample

if TYPE_CHECKING:
    from rollmesh.client import Client
    from rollmesh.rpc.credentials import Credentials

__all__ = ["Client", "Credentials", "LossInput", "RewardSample"]


def __getattr__(name: str) -> object:
    # Every reward process imports this package, and should not pay for gRPC.
    if name == "Client":
        from rollmesh.client import Client

        return Client
    if name == "Credentials":
        from rollmesh.rpc.credentials import Credentials

        return Credentials
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
