"""The routed experts of one answer. SGLang sends them only in the last event of a request."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollmesh.errors import Internal, InvalidArgument
from rollmesh.generation.routed_experts import Experts, RoutingShape
from rollmesh.generation.sampling_mask import WIRE_TYPE

RECORDING_FLAG = "--enable-return-routed-experts"


@dataclass
class ExpertLog:
    shape: RoutingShape
    # SGLang has a row of ids for every layer, also for a dense one.
    all_layers: int
    # The first token whose row has not come.
    next_row: int
    parts: list[Experts] = field(default_factory=list)

    def request_fields(self) -> dict[str, Any]:
        return {"return_routed_experts": True, "routed_experts_start_len": self.next_row}

    def take(self, facts: dict[str, Any], end: int) -> None:
        """Keep the rows before `end`. The server may have sampled on past what we took."""
        count = end - self.next_row
        # A request that was aborted while it had no cache comes back without rows.
        if not (encoded := facts.get("routed_experts")) or count <= 0:
            return
        try:
            ids = np.frombuffer(base64.b64decode(encoded, validate=True), WIRE_TYPE)
            whole = ids.reshape(-1, self.all_layers, self.shape.experts_per_token)
            rows = whole[:count, self.shape.layers]
            self.shape.check(rows, count)
        except (ValueError, TypeError, InvalidArgument) as error:
            raise Internal(f"SGLang's routed experts are unusable: {error}") from None
        self.parts.append(rows)
        self.next_row = end
