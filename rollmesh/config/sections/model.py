"""The keys of `[model]`."""

from typing import Literal

from rollmesh.config.types import Text
from rollmesh.generation.settings import Frozen


class ModelSection(Frozen):
    name: Text
    revision: Text | None = None
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
