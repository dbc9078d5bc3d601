"""Which example a slot stands for."""

import random
from collections import Counter

import pytest

from rollmesh.data.dataset import Source
from rollmesh_driver.prompt_sampler import PromptSampler, SourceMixture


def test_each_pass_uses_each_example_once_in_an_order_that_depends_on_the_seed_alone():
    indices = [PromptSampler(10, seed=3, shuffle=True).example_index(slot) for slot in range(20)]
    assert sorted(indices[:10]) == sorted(indices[10:]) == list(range(10))
    assert indices[:10] != indices[10:]
    order = PromptSampler(10, seed=3, shuffle=True)
    assert [order.example_index(slot) for slot in (15, 2, 19)] == [
        indices[15],
        indices[2],
        indices[19],
    ]
    assert [
        PromptSampler(10, seed=4, shuffle=True).example_index(slot) for slot in range(20)
    ] != indices
    assert [PromptSampler(3, seed=3, shuffle=False).example_index(slot) for slot in range(4)] == [
        0,
        1,
        2,
        0,
    ]


@pytest.mark.parametrize("seed", range(8))
def test_sources_keep_their_shares_at_every_slot_and_each_pass_uses_each_example_once(seed):
    rng, sources = random.Random(seed), []
    for number in range(rng.randint(2, 5)):
        indices = range(100 * number, 100 * number + rng.randint(1, 12))
        sources.append(Source(str(number), rng.choice([0.1, 0.7, 1, 1, 3]), indices, 0))
    mixture = SourceMixture(sources, seed, shuffle=True)
    drawn = [mixture.example_index(slot) for slot in range(300)]

    total, counts = sum(source.weight for source in sources), Counter()
    for slots, index in enumerate(drawn, start=1):
        counts[index // 100] += 1
        assert all(abs(counts[n] - slots * s.weight / total) < 1.5 for n, s in enumerate(sources))
    for source in sources:
        own, size = [index for index in drawn if index in source.indices], len(source.indices)
        for start in range(0, len(own) - size + 1, size):
            assert sorted(own[start : start + size]) == list(source.indices)
    for slot in rng.sample(range(300), 20):
        assert SourceMixture(sources, seed, shuffle=True).example_index(slot) == drawn[slot]
