"""The keys of `[data]`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollmesh.config.types import Count, Paths, Text
from rollmesh.generation.settings import Frozen

PROMPT_KEY = "prompt"
LABEL_KEY = "label"
# Names of columns, of which a file may have any one.
Keys = Annotated[tuple[Text, ...], Field(min_length=1)]


class Selection(Frozen):
    """Which part of a hub data set, or of a saved one, is meant."""

    subset: Text | None = None
    split: Text | None = None


class SourceSection(Selection):
    # The name becomes a metric's label, and a part of a `--set` key.
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    path: Paths
    weight: float = Field(default=1.0, gt=0)
    prompt_key: Text | Keys | None = None
    label_key: str | Keys | None = None


class DataSection(Selection):
    path: Paths | None = None
    sources: tuple[SourceSection, ...] = Field(default=(), max_length=256)
    folder: Text = "."
    prompt_key: Text | Keys = PROMPT_KEY
    label_key: str | Keys = LABEL_KEY
    tools_key: str = "tools"
    system_prompt: str | None = None
    chat_template: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_prompt_tokens: Count | None = None
    on_overlong: Literal["drop", "error"] = "drop"
    shuffle: bool = True

    @model_validator(mode="after")
    def _names_its_rows_once(self) -> Self:
        if self.path is None and not self.sources:
            raise ValueError("data.path is required, or [[data.sources]] to mix several sets")
        for key, value in (("path", self.path), ("subset", self.subset), ("split", self.split)):
            if self.sources and value is not None:
                raise ValueError(f"data.{key} does not go with [[data.sources]]: each has its own")
        names = [source.name for source in self.sources]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two [[data.sources]] tables have the name {name!r}")
        return self
