"""Models whose RoPE depends on the length, quantized checkpoints, and what an export declares."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.models.loading import load_model
from rollmesh.models.prefix_tree import PrefixTree
from rollmesh_trainer.checkpoint.storage import ShardFiles
from rollmesh_trainer.preflight.parallelism import check_layout
from rollmesh_trainer.preflight.teacher import check_local_teacher
from tests.support.engines import running_engine, sampling
from tests.support.models import CONFIGS, ROPE_SWITCH, token_by_token
from tests.support.training import trainer

CPU = torch.device("cpu")
SGLANG = "rollout.engine=sglang"
AGENT = "agent.function=agent.py:run"
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
WEIGHT = "model.layers.1.mlp.up_proj.weight"


def copy_of(folder, target, **config):
    shutil.copytree(folder, target)
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return target


def check(job, folder, *assignments):
    config = job.load(f"model.name={folder}", *assignments)
    tokenizer = Tokenizer(str(folder))
    check_layout(config, tokenizer.model_config)
    check_local_teacher(config, tokenizer)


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
        scored = rig.policy.head(rig.policy.hidden_states(PrefixTree.of([ids.numpy()])))
        torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)


def test_a_rope_is_refused_only_where_it_would_be_trained_otherwise_than_sampled(job, tiny):
    long = tiny.folder("longrope")
    dynamic = copy_of(tiny.folder("llama"), job.folder / "dynamic", rope_parameters=DYNAMIC)
    crossing = f"sampling.max_new_tokens={ROPE_SWITCH}"
    check(job, long, crossing, AGENT)
    check(job, long, SGLANG, AGENT, f"agent.max_total_tokens={ROPE_SWITCH}")
    check(job, dynamic, AGENT)
    for folder, assignments, words in [
        (long, [SGLANG, crossing], "^sampling.max_new_tokens .* longrope"),
        (long, [SGLANG, f"eval.heldout.{crossing}"], "^eval.heldout.sampling.* longrope"),
        (long, [SGLANG, AGENT], "agent.max_total_tokens .* longrope"),
        (dynamic, ["sampling.max_new_tokens=512"], "dynamic rope"),
        (dynamic, [SGLANG], "dynamic rope"),
    ]:
        with pytest.raises(InputError, match=words):
            check(job, folder, *assignments)


def test_only_under_sglang_is_a_prompt_that_could_cross_the_switch_too_long(job, tiny):
    tokenizer = Tokenizer(str(tiny.folder("longrope")))

    def kept(*assignments):
        config = job.load(
            "data.chat_template=false", "eval.heldout.sampling.max_new_tokens=1", *assignments
        )
        return len(load_run_data(config, tokenizer).training.rows)

    # Ten prompts have 12 tokens, and forty have 13.
    assert (kept(), kept(SGLANG, "sampling.max_new_tokens=3")) == (50, 50)
    assert kept(SGLANG, "sampling.max_new_tokens=4") == 10
    with pytest.raises(InputError, match="longrope"):
        kept(SGLANG)


@pytest.mark.parametrize(
    ("config", "dtype", "more", "words"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, torch.float32, None, "its config"),
        ({"quantization": {"bits": 4}}, torch.float32, None, "its config"),
        ({}, torch.float8_e4m3fn, None, "F8_E4M3"),
        ({}, torch.float8_e5m2, None, "F8_E5M2"),
        ({}, torch.int8, None, "I8"),
        ({}, torch.bfloat16, f"{WEIGHT}_scale_inv", "weight_scale_inv"),
        ({}, torch.bfloat16, f"{WEIGHT}_scale", "weight_scale"),
        ({}, torch.float16, WEIGHT.replace("weight", "qweight"), "qweight"),
    ],
)
def test_a_quantized_checkpoint_is_refused_by_check_and_by_the_loaders(
    job, tiny, config, dtype, more, words
):
    folder = copy_of(tiny.folder("llama"), job.folder / "quantized", **config)
    tensors = load_file(folder / "model.safetensors")
    tensors[WEIGHT] = tensors[WEIGHT].to(dtype)
    if more:
        tensors[more] = torch.ones(1, dtype=torch.int32 if "qweight" in more else torch.float32)
    save_file(tensors, folder / "model.safetensors")
    attempts = [
        ("model", lambda: check(job, folder)),
        ("teacher", lambda: check(job, tiny.folder("llama"), f"teacher.name={folder}")),
        ("model", lambda: load_model(str(folder), torch.float32, CPU)),
    ]
    if not config:
        attempts.append(("model", lambda: ShardFiles.of_model(str(folder), None, {})))
    for key, attempt in attempts:
        with pytest.raises(InputError, match=f"^{key}.name: .* is quantized .*{words}"):
            attempt()


def test_integer_buffers_and_a_quantized_file_beside_the_weights_are_no_obstacle(job, tiny):
    folder = copy_of(tiny.folder("gpt2"), job.folder / "old", quantization_config=None)
    mask = {"transformer.h.0.attn.bias": torch.ones(4, 4, dtype=torch.uint8)}
    save_file(load_file(folder / "model.safetensors") | mask, folder / "model.safetensors")
    save_file({WEIGHT: torch.ones(1, dtype=torch.int8)}, folder / "model.int8.safetensors")
    check(job, folder)
    assert load_model(str(folder), torch.float32, CPU).config.model_type == "gpt2"


def test_a_model_that_attends_both_ways_is_refused(job):
    model = CONFIGS["llama"]()
    model.update({"is_causal": False})
    with pytest.raises(InputError, match="is_causal"):
        check_layout(job.load(), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_export_loads_in_the_compute_dtype_and_a_new_run_gets_its_masters(job, tiny, dtype):
    config = job.load(f"model.dtype={str(dtype).removeprefix('torch.')}")
    backend, worker_group = trainer(tiny.folder("llama"), config, dtype)
    worker_group.export(job.folder / "final")
    assert tf.AutoModelForCausalLM.from_pretrained(job.folder / "final").dtype == dtype
    again, _ = trainer(job.folder / "final", config, dtype)
    for name, master in backend.parameters.items():
        assert not torch.equal(master, master.bfloat16().float())
        assert torch.equal(again.parameters[name], master)


@pytest.mark.parametrize("has_file", [True, False])
def test_generation_defaults_that_transformers_frowns_on_are_exported_as_they_are(
    job, tiny, has_file
):
    folder = copy_of(tiny.folder("llama"), job.folder / "odd", pad_token_id=-1)
    odd = {"pad_token_id": -1, "temperature": 0.6, "length_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(odd))
    if not has_file:
        (folder / "generation_config.json").unlink()
    _, worker_group = trainer(folder, job.load())
    worker_group.export(job.folder / "final")
    saved = json.loads((job.folder / "final/generation_config.json").read_text())
    assert saved.items() >= (odd if has_file else {"pad_token_id": -1}).items()
    assert not saved.get("do_sample")
