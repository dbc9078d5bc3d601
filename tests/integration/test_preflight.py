"""What the commands say of a model and its layout before any service starts."""

import transformers as tf

from tests.support.jobs import settings
from tests.support.models import make_tokenizer
from tests.support.tools import ROOT

REPLAY = "algorithm.routing_replay=true"


def test_a_dense_model_refuses_the_switch_before_any_service_starts(job):
    (message,) = job.train(*settings(REPLAY), status=2).splitlines()
    assert "algorithm.routing_replay: this llama model has no layers with routed experts" in message
    assert not job.run_dir.exists()


def test_check_accepts_the_examples_and_train_says_what_they_need(job):
    """The models' real sizes stand in for the models."""
    shapes = {
        "7b-8-gpus": tf.Qwen2Config(
            hidden_size=3584, intermediate_size=18944, num_hidden_layers=28,
            num_attention_heads=28, num_key_value_heads=4,
        ),
        "moe-4-nodes": tf.Qwen3MoeConfig(
            hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48,
            num_attention_heads=32, num_key_value_heads=4, num_experts=128,
        ),
    }  # fmt: skip
    needs = {"7b-8-gpus": "there is no program /opt/sglang", "moe-4-nodes": "under torchrun"}
    for name, model in shapes.items():
        model.save_pretrained(job.folder / name)
        make_tokenizer().save_pretrained(job.folder / name)
        (job.folder / name / "model.safetensors").touch()
        flags = [
            ROOT / f"examples/scaling/{name}.toml",
            *settings(f"model.name={job.folder / name}"),
        ]
        assert "The job is valid" in job.command("check", *flags)
        assert needs[name] in job.command("train", *flags, "--run-dir", "run", status=2)
    impossible = settings("trainer.tensor_parallel=8")
    assert "4 key-value heads" in job.command("check", *flags, *impossible, status=2)
