from rollmesh.plugins.errors import CallFailed
from rollmesh.rewards.types import Score, is_usable

__all__ = ["CallFailed", "Score", "is_usable"]
