"""The keys of `[data]`."""

from typing import Any, Literal

from pydantic import Field

from rollmesh.config.fields import Count, Paths, Text
from rollmesh.generation.settings import Frozen


class RowFormat(Frozen):
    """The way that rows are read, which evaluations take from `[data]`."""

    prompt_key: Text = "prompt"
    label_key: str = "label"
    system_prompt: str | None = None
    chat_template: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_prompt_tokens: Count | None = None
    on_overlong: Literal["drop", "error"] = "drop"


class DataSection(RowFormat):
    path: Paths
    shuffle: bool = True
