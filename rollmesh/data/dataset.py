"""The rows of a run's files, checked against the model and ready to send."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from rollmesh.config.resolve import RunConfig
from rollmesh.config.sections.data import DataSection
from rollmesh.config.sections.eval import EvalSection
from rollmesh.data.cache import ExampleCache, in_batches
from rollmesh.data.columns import column_spec
from rollmesh.data.example import ColumnSpec, Example
from rollmesh.data.length_filter import LengthLimit
from rollmesh.data.overlap import count_trained_prompts
from rollmesh.data.prompts import PromptBuilder
from rollmesh.data.readers.hf_datasets import EVALUATION_SPLITS
from rollmesh.data.readers.resolve import Location
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.generation.settings import Reward, Sampling
from rollmesh.models.rope import rope_limit

_NO_LIMIT = 2**62

# Given a reward, the function that raises ValueError for a label that it cannot use.
LabelChecks = Callable[[Reward], Callable[[Any], object] | None]


@dataclass(frozen=True)
class Source:
    # Empty unless it is one of [[data.sources]].
    name: str
    weight: float
    # Its place in the data set's rows.
    rows: range
    overlong_count: int


@dataclass(frozen=True)
class Dataset:
    rows: ExampleCache
    sources: tuple[Source, ...]
    # Of an evaluation: its prompts that the training rows have too.
    trained_count: int = 0

    @property
    def overlong_count(self) -> int:
        return sum(source.overlong_count for source in self.sources)

    def digest(self) -> str:
        """Changes when a slot would stand for another row."""
        sizes = [len(source.rows) for source in self.sources]
        return xxhash.xxh3_128_hexdigest(f"{sizes} {self.rows.digest()}".encode())


@dataclass(frozen=True)
class RunData:
    section: DataSection
    prompts: PromptBuilder
    training: Dataset
    evaluations: dict[str, Dataset]


def load_run_data(
    config: RunConfig, tokenizer: Tokenizer, label_checks: LabelChecks = lambda _: None
) -> RunData:
    if config.data is None:
        raise InputError("data.path is required; only `rollmesh up` runs without [data]")
    loader = Loader(config, config.data, tokenizer, label_checks)
    training = loader.training()
    evaluations = {section.name: loader.evaluation(section, training) for section in config.eval}
    return RunData(config.data, loader.prompts, training, evaluations)


class Loader:
    """Reads each file once, a few hundred rows at a time."""

    def __init__(
        self,
        config: RunConfig,
        section: DataSection,
        tokenizer: Tokenizer,
        label_checks: LabelChecks,
    ) -> None:
        self.prompts = PromptBuilder(section, tokenizer)
        self._config = config
        self._section = section
        self._tokenizer = tokenizer
        self._label_checks = label_checks
        (self._folder,) = config.locate(section.folder)
        if not os.path.isdir(self._folder):
            raise InputError(f"data.folder: there is no folder {self._folder}")

    def training(self) -> Dataset:
        config, section, store = self._config, self._section, ExampleCache()
        sources = []
        for source in section.sources or (None,):
            table = source or section
            assert table.path is not None
            location = Location(self._folder, table.path, table)
            wanted = column_spec(section, source, config.reward, config.reward)
            name, weight = (source.name, source.weight) if source else ("", 1.0)
            start = len(store)
            dropped = self._copy(location, wanted, name, store, config.sampling, config.reward, "")
            sources.append(Source(name, weight, range(start, len(store)), dropped))
        return Dataset(store, tuple(sources))

    def evaluation(self, section: EvalSection, training: Dataset) -> Dataset:
        location = Location(self._folder, section.path, section, EVALUATION_SPLITS)
        wanted = column_spec(self._section, None, self._config.reward, section.reward)
        store, prefix = ExampleCache(), f"eval.{section.name}."
        dropped = self._copy(location, wanted, "", store, section.sampling, section.reward, prefix)
        trains = self._config.run.steps > 0
        trained = count_trained_prompts(section.name, store, training.rows) if trains else 0
        return Dataset(store, (Source("", 1.0, range(len(store)), dropped),), trained)

    def _copy(
        self,
        location: Location,
        wanted: ColumnSpec,
        source: str,
        store: ExampleCache,
        sampling: Sampling,
        reward: Reward,
        prefix: str,
    ) -> int:
        """Adds the rows that fit to `store`, and returns the number of the others."""
        most_tokens, in_words = self._prompt_limit(sampling, prefix)
        limit = LengthLimit(most_tokens, self.prompts, wanted.tools_key)
        check_label = self._label_checks(reward)
        read_count = dropped_count = 0
        for rows, lines in in_batches(location.rows(wanted, source)):
            read_count += len(rows)
            if overlong := limit.overlong(rows):
                if self._section.on_overlong == "error":
                    index = min(overlong)
                    raise InputError(
                        f"{rows[index].place}: the prompt has {overlong[index]} tokens, "
                        f"more than {in_words}"
                    )
                dropped_count += len(overlong)
                rows = [row for index, row in enumerate(rows) if index not in overlong]
                lines = [line for index, line in enumerate(lines) if index not in overlong]
            if check_label:
                _check_labels(rows, check_label)
            store.extend(rows, lines)
        if not read_count:
            raise InputError(f"{location}: there are no rows")
        if dropped_count == read_count:
            raise InputError(f"{location}: all {read_count} prompts are longer than {in_words}")
        return dropped_count

    def _prompt_limit(self, sampling: Sampling, prefix: str) -> tuple[int, str]:
        """The most tokens in a prompt, and that limit in words."""
        limits = [(_NO_LIMIT, "")]
        if (chosen := self._section.max_prompt_tokens) is not None:
            limits.append((chosen, f"data.max_prompt_tokens ({chosen})"))
        context, why = self._tokenizer.context_length, ""
        if rope := rope_limit(self._config, self._tokenizer.model_config):
            context, why = rope.tokens, f", {rope.reason}"
        if context is not None:
            room = context - sampling.max_new_tokens
            key = f"{prefix}sampling.max_new_tokens"
            limits.append(
                (room, f"the {max(room, 0)} tokens that {key} leaves of the model's {context}{why}")
            )
        return min(limits)


def _check_labels(rows: list[Example], check_label: Callable[[Any], object]) -> None:
    for row in rows:
        try:
            check_label(row.label)
        except ValueError as error:
            raise InputError(f"{row.place}: {error}") from None
