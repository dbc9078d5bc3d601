"""Models whose RoPE depends on the length of the sequence."""

import pytest
import torch

from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.models.prefix_tree import PrefixTree
from tests.support.engines import running_engine, sampling
from tests.support.models import ROPE_SWITCH, copy_of, token_by_token
from tests.support.training import preflight

SGLANG = "rollout.engine=sglang"
AGENT = "agent.function=agent.py:run"
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize("length", [3, ROPE_SWITCH - 1, ROPE_SWITCH, ROPE_SWITCH + 1])
async def test_longrope_is_sampled_and_scored_as_transformers_would_go_on(tiny, length):
    prompt, model = list(range(40, 40 + length)), token_by_token(tiny.reference("longrope"))
    async with running_engine(tiny.folder("longrope")) as rig:
        samples = await rig.generate(prompt, sampling(group_size=2, max_new_tokens=16))
    assert any(length + len(sample.token_ids) > ROPE_SWITCH + 1 for sample in samples)
    for sample in samples:
        ids = torch.tensor([*prompt, *sample.token_ids])
        expected = model(ids[None]).logits[0].detach()
        drawn = expected[length - 1 : -1].log_softmax(-1).gather(1, ids[length:, None])[:, 0]
        assert list(sample.logprobs) == pytest.approx(drawn.tolist(), abs=1e-4)
        scored = rig.causal_lm.head(rig.causal_lm.hidden_states(PrefixTree.of([ids.numpy()])))
        torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)


def test_a_rope_is_refused_only_where_it_would_be_trained_otherwise_than_sampled(job, tiny):
    long = tiny.folder("longrope")
    dynamic = copy_of(tiny.folder("llama"), job.folder / "dynamic", rope_parameters=DYNAMIC)
    crossing = f"sampling.max_new_tokens={ROPE_SWITCH}"
    preflight(job, long, crossing, AGENT)
    preflight(job, long, SGLANG, AGENT, f"agent.max_total_tokens={ROPE_SWITCH}")
    preflight(job, dynamic, AGENT)
    for folder, assignments, words in [
        (long, [SGLANG, crossing], "^sampling.max_new_tokens .* longrope"),
        (long, [SGLANG, f"eval.heldout.{crossing}"], "^eval.heldout.sampling.* longrope"),
        (long, [SGLANG, AGENT], "agent.max_total_tokens .* longrope"),
        (dynamic, ["sampling.max_new_tokens=512"], "dynamic rope"),
        (dynamic, [SGLANG], "dynamic rope"),
    ]:
        with pytest.raises(InputError, match=words):
            preflight(job, folder, *assignments)


def test_only_under_sglang_is_a_prompt_that_could_cross_the_switch_too_long(job, tiny):
    tokenizer = Tokenizer(str(tiny.folder("longrope")))

    def kept(*assignments):
        config = job.load(
            "data.chat_template=false", "eval.heldout.sampling.max_new_tokens=1", *assignments
        )
        return len(load_run_data(config, tokenizer).training.examples)

    # Ten prompts have 12 tokens, and forty have 13.
    assert (kept(), kept(SGLANG, "sampling.max_new_tokens=3")) == (50, 50)
    assert kept(SGLANG, "sampling.max_new_tokens=4") == 10
    with pytest.raises(InputError, match="longrope"):
        kept(SGLANG)
