"""Trains a rollmesh config's job with TRL's GRPOTrainer on the CPU, and records each step."""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

# huggingface_hub reads this on import.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import trl.trainer.utils
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.harness import add_set_flag
from rollmesh import RewardSample
from rollmesh.config.load import load_config
from rollmesh.config.resolve import RunConfig
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.policy.loading import compute_dtype
from rollmesh.rewards.builtin import BUILT_INS
from rollmesh_cli.cores import usable_cores


class Meter(TrainerCallback):
    """Scores responses, and records each step under the names of metrics.jsonl."""

    def __init__(self, function: str) -> None:
        self.score = BUILT_INS[function]
        self.steps: list[dict[str, float]] = []
        self.mark = 0.0

    def reward(
        self, completions: list[Any], completion_ids: list[list[int]], label: list[str], **_: Any
    ) -> list[float]:
        scores = [
            self.score(RewardSample("", turns[0]["content"], turns, wanted, {}, ids, "stop"))
            for turns, ids, wanted in zip(completions, completion_ids, label, strict=True)
        ]
        tokens = sum(map(len, completion_ids))
        self.steps.append({"reward": statistics.fmean(scores), "response_tokens": tokens})
        return scores

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.mark = time.time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.time()
        self.steps[-1] |= {"time": now, "step_seconds": now - self.mark}
        self.mark = now


def load_dataset(config: RunConfig) -> Dataset:
    assert config.data is not None
    system = config.data.system_prompt
    opening = [{"role": "system", "content": system}] if system else []
    return Dataset.from_list(
        [
            {"prompt": [*opening, {"role": "user", "content": row.prompt}], "label": row.label}
            for row in load_run_data(config, Tokenizer(config.model.source)).training.rows
        ]
    )


def train(config: RunConfig, dtype: torch.dtype, scratch: str) -> list[dict[str, float]]:
    sampling, optimizer = config.sampling, config.optimizer
    warms_up = optimizer.schedule == "constant" and optimizer.warmup_steps
    settings = GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=dtype == torch.bfloat16,
        activation_checkpointing=False,
        use_cache=True,
        max_steps=config.run.steps,
        num_generations=sampling.group_size,
        per_device_train_batch_size=config.run.groups_per_step * sampling.group_size,
        max_completion_length=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p or 1.0,
        beta=0.0,
        optim="adamw_torch_fused",
        learning_rate=optimizer.lr,
        lr_scheduler_type="constant_with_warmup" if warms_up else optimizer.schedule,
        warmup_steps=optimizer.warmup_steps,
        seed=config.run.seed,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    meter = Meter(config.reward.function)
    trainer = GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(config.model.source, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(config.model.source, padding_side="left"),
        reward_funcs=meter.reward,
        args=settings,
        train_dataset=load_dataset(config),
        callbacks=[meter],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return meter.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("metrics", type=Path, help="the JSON-lines file to write")
    add_set_flag(parser)
    args = parser.parse_args()
    config = load_config(args.config, args.sets)
    dtype = compute_dtype(config.model.dtype, torch.device("cpu"))
    torch.set_num_threads(usable_cores())

    # Without Triton, TRL makes logits for prompt and padding positions and discards them. This
    # makes it select the response positions first, as it does on a GPU. The name is private, so
    # check it when upgrading TRL.
    assert callable(trl.trainer.utils._use_triton)
    trl.trainer.utils._use_triton = lambda device: True

    with tempfile.TemporaryDirectory() as scratch:
        steps = train(config, dtype, scratch)
    args.metrics.write_text("".join(json.dumps(step) + "\n" for step in steps))


if __name__ == "__main__":
    main()
