"""A dry run of a job's advantage estimator and loss on made-up numbers, for `rollmesh check`.

As a program, it reads the resolved config from stdin.
"""

import sys

import torch

from rollmesh.algorithms.types import AdvantageInput, LossInput
from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh_trainer.algorithms.algorithm import Algorithm


def dry_run_algorithm(config: RunConfig) -> None:
    """Raises `InputError` for a function that fails, or a kwarg that none takes."""
    algorithm, size = Algorithm(config), max(2, config.sampling.group_size)
    algorithm.advantages(
        AdvantageInput(
            rewards=[[float(index % 2) for index in range(size)], [0.0] * size],
            lengths=[[1 + index % 3 for index in range(size)], [2] * size],
        )
    )
    logprobs = torch.tensor([-0.5, -1.0, -2.0], requires_grad=True)
    algorithm.loss(
        LossInput(
            logprobs=logprobs,
            proximal_logprobs=logprobs.detach(),
            behaviour_logprobs=logprobs.detach() - 0.1,
            advantages=torch.tensor([1.0, 1.0, -1.0]),
            sample_index=torch.tensor([0, 0, 1]),
            clip_low=config.algorithm.clip_low,
            clip_high=config.algorithm.clip_high,
            behaviour_weight_cap=config.algorithm.behaviour_weight_cap,
        )
    )


if __name__ == "__main__":
    try:
        dry_run_algorithm(RunConfig.model_validate_json(sys.stdin.read()))
    except InputError as error:
        sys.exit(f"\n{' '.join(str(error).splitlines())}")
