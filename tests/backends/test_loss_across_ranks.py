"""Per-token advantages reach other ranks, and a loss's metrics come back from them."""

import json

import pytest

from tests.support.rank_pool import run_cases
from tests.support.training import sampled_groups, scored_samples

OWN = """
from rollmesh import AdvantageInput, LossOutput

def positions(batch: AdvantageInput):
    return [[list(range(length)) for length in lengths] for lengths in batch.lengths]

def loss(batch):
    return LossOutput(-batch.advantages * batch.logprobs, {"position": batch.advantages})
"""


@pytest.mark.gpu
async def test_a_metric_is_the_mean_over_the_tokens_of_all_ranks(job, tiny):
    (job.folder / "own.py").write_text(OWN)
    groups = await sampled_groups(tiny.folder("llama"))
    files = [job.folder / f"group-{index}" for index in range(len(groups))]
    for file, group in zip(files, groups, strict=True):
        file.write_bytes(group.SerializeToString())
    sets = ["algorithm.advantage=own.py:positions", "algorithm.loss=own.py:loss"]
    sets += ["trainer.micro_batch_tokens=120"]
    run_cases(job, [{"name": "two", "size": 2, "sets": sets, "batches": [list(map(str, files))]}])

    (metrics,) = json.loads((job.folder / "two/result.json").read_text())["metrics"]
    positions = [t for _, sample in scored_samples(groups) for t in range(len(sample.token_ids))]
    assert metrics["trained_tokens"] == len(positions)
    assert metrics["loss_metrics"] == pytest.approx({"position": sum(positions) / len(positions)})
