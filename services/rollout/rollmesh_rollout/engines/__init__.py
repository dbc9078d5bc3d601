"""The inference engines. `rollmesh.config.engines` is their registry."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollmesh.config.resolve import RunConfig
    from rollmesh.data.tokenizer import Tokenizer
    from rollmesh_rollout.engines.base import Engine


def load_engine(config: RunConfig, tokenizer: Tokenizer, worker_index: int) -> Engine:
    """Import and make the engine that `rollout.engine` names."""
    factory = pkgutil.resolve_name(config.rollout.engine_spec.factory)
    engine: Engine = factory(config, tokenizer, worker_index)
    return engine
