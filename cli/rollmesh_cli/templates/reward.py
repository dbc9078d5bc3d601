"""The reward of this job. config.toml names it as "reward.py:score"."""

import re

from rollmesh import RewardSample


def score(sample: RewardSample) -> dict[str, float]:
    """Return a number, a dict with "score" and other numbers to log, or None for "unscored".

    A sample has prompt, response, messages, label, metadata, token_ids and finish_reason.
    The function may be async.
    """
    words = re.findall(r"\w+", sample.response.lower())
    found = str(sample.label).lower() in words
    # The right word earns more, the fewer other words come with it.
    return {"score": 2 * found / (1 + len(words)), "found": found, "words": len(words)}
