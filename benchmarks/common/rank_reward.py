"""A group reward that tells only which responses are better than which."""

from rollmesh import RewardSample
from rollmesh.rewards.builtin.text_match import token_f1


def rank(samples: list[RewardSample]) -> list[int]:
    """For each response, the number of others that it beats."""
    scores = [token_f1(sample) for sample in samples]
    return [sum(other < score for other in scores) for score in scores]
