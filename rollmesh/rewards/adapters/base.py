"""The types and helpers that the adapters share."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollmesh.rewards.types import RewardSample, SampleContext


@dataclass(frozen=True)
class LoadedReward:
    """An imported reward function, with the settings of one call."""

    function: Callable[..., Any]
    style: str
    mode: str
    kwargs: dict[str, Any]
    key: str
    is_built_in: bool = False

    @property
    def is_group(self) -> bool:
        return self.mode == "group"


class RewardInput(NamedTuple):
    """One sample to score."""

    sample: RewardSample
    context: SampleContext
    # What the function logs about this sample, beside its result.
    extras: dict[str, Any]

    def columns(self) -> dict[str, Any]:
        """The example as its file holds it. A column that holds a nested key is in the metadata."""
        sample, context = self.sample, self.context
        taken_out = {context.prompt_column: sample.prompt, context.label_column: sample.label}
        return {
            name: value
            for name, value in taken_out.items()
            if name and name.partition(".")[0] not in sample.metadata
        } | sample.metadata


class Arguments(NamedTuple):
    """The arguments of one call. Of `optional`, the function gets those that it takes."""

    positional: Sequence[Any]
    optional: dict[str, Any]
    required: dict[str, Any]


@dataclass(frozen=True)
class Adapter:
    """How one system calls a reward function, and names the columns of its data.

    Attributes:
        arguments: Builds the arguments of a call.
        usage: Those arguments, for an error message. `{s}` makes a plural in the mode "group".
        modes: The modes that it supports. The first is its default.
        prepare_import: Turns a function's name, as the system writes it, into "location:name".
        always_batched: The function returns a list, even for one sample.
        takes_columns: The function asks for the example's columns by name.
        prompt_keys: The system's prompt columns, tried after ours.
        label_keys: The system's label columns, tried before ours.
        needs_label: False where the system has no fixed label column.
    """

    arguments: Callable[[LoadedReward, Sequence[RewardInput]], Arguments]
    usage: str
    modes: tuple[str, ...] = ("per_sample", "group")
    prepare_import: Callable[[str], str] = str
    always_batched: bool = False
    takes_columns: bool = False
    prompt_keys: tuple[str, ...] = ()
    label_keys: tuple[str, ...] = ()
    needs_label: bool = True


def object_in(cell: Any) -> dict[str, Any]:
    """A copy of a cell's object. The cell may be null, or JSON text from a CSV file."""
    return dict(json.loads(cell) if cell and isinstance(cell, str) else cell or {})
