from rollmesh.rewards.adapters.base import LoadedReward as Call
from rollmesh.rewards.worker_main import call_reward as score_with

__all__ = ["Call", "score_with"]
