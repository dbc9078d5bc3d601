from rollmesh.plugins.errors import CallFailed
from rollmesh.rewards.types import Score

__all__ = ["CallFailed", "Score"]
