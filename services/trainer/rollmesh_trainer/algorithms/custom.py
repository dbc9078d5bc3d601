"""The former way to a job's functions, until its callers use `Algorithm`."""

import runpy
from typing import Any

from rollmesh.algorithms.types import AdvantageInput
from rollmesh.config.resolve import RunConfig
from rollmesh_trainer.algorithms.algorithm import Algorithm
from rollmesh_trainer.preflight.algorithm import dry_run_algorithm

try_functions = dry_run_algorithm


class Functions:
    def __init__(self, config: RunConfig) -> None:
        self.loss = Algorithm(config)

    @classmethod
    def of(cls, config: RunConfig) -> "Functions":
        return cls(config)

    def advantage(self, rewards: list[float]) -> Any:
        return self.loss.advantages(AdvantageInput([rewards], [[1] * len(rewards)]))[0]


if __name__ == "__main__":
    runpy.run_module("rollmesh_trainer.preflight.algorithm", run_name="__main__")
