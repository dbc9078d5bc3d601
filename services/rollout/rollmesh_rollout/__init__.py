"""The rollout worker: it generates groups, scores them and follows the weights."""
