"""The rows of a run's files, checked against the model and ready to send."""

from dataclasses import dataclass

import xxhash

from rollmesh.config.data_keys import DataSection, RowFormat
from rollmesh.config.fields import Paths
from rollmesh.config.resolve import RunConfig
from rollmesh.data.rows import Messages, Row, read_rows
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, InvalidArgument
from rollmesh.generation.settings import Sampling
from rollmesh.generation.wire import message_to_proto
from rollmesh.jsontext import to_json
from rollmesh.v1 import generation_pb2 as pb

# BOS, and the spaces that a tokenizer may put at the start and after special tokens.
_EXTRA_TOKENS = 8


class PromptBuilder:
    """Turns a row into what the model is asked."""

    def __init__(self, row_format: RowFormat, tokenizer: Tokenizer) -> None:
        self._format = row_format
        self._tokenizer = tokenizer

    def to_proto(self, row: Row) -> pb.Prompt:
        prompt, source_json = self._with_system_prompt(row), to_json(row.prompt)
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt, source_json=source_json)
        return pb.Prompt(
            messages=map(message_to_proto, prompt),
            template_kwargs_json=to_json(self._format.chat_template_kwargs),
            source_json=source_json,
        )

    def render(self, row: Row) -> str:
        prompt = self._with_system_prompt(row)
        if isinstance(prompt, str):
            return prompt
        try:
            return self._tokenizer.render(prompt, self._format.chat_template_kwargs)
        except InvalidArgument as error:
            raise InputError(f"{row.place}: {error}") from None

    def _with_system_prompt(self, row: Row) -> str | Messages:
        prompt, system = row.prompt, self._format.system_prompt
        if isinstance(prompt, str):
            if not (self._format.chat_template and self._tokenizer.has_chat_template):
                return f"{system}\n\n{prompt}" if system else prompt
            prompt = [{"role": "user", "content": prompt}]
        if system and prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt]
        return prompt


@dataclass(frozen=True)
class Dataset:
    rows: list[Row]
    overlong_count: int

    def digest(self) -> str:
        """Changes when a slot would stand for another row."""
        digest = xxhash.xxh3_128()
        for row in self.rows:
            digest.update(to_json([row.prompt, row.label, row.metadata]).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class RunData:
    section: DataSection
    prompts: PromptBuilder
    training: Dataset
    evaluations: dict[str, Dataset]


def load_run_data(config: RunConfig, tokenizer: Tokenizer) -> RunData:
    section = config.data
    if section is None:
        raise InputError("data.path is required; only `rollmesh up` runs without [data]")
    prompts = PromptBuilder(section, tokenizer)

    def load(paths: Paths, sampling: Sampling, prefix: str) -> Dataset:
        files = config.locate(paths)
        names = ", ".join(map(str, files))
        rows = [row for file in files for row in read_rows(file, section)]
        if not rows:
            raise InputError(f"{names}: there are no rows")
        limit = _prompt_limit(section, sampling, tokenizer, prefix)
        kept = [row for row in rows if _fits(row, prompts.render(row), limit, section, tokenizer)]
        if limit and not kept:
            raise InputError(f"{names}: all {len(rows)} prompts are longer than {limit[1]}")
        return Dataset(kept, overlong_count=len(rows) - len(kept))

    return RunData(
        section,
        prompts,
        load(section.path, config.sampling, ""),
        {item.name: load(item.path, item.sampling, f"eval.{item.name}.") for item in config.eval},
    )


def _prompt_limit(
    row_format: RowFormat, sampling: Sampling, tokenizer: Tokenizer, prefix: str
) -> tuple[int, str] | None:
    """The most tokens in a prompt, and that limit in words."""
    limits = []
    if (chosen := row_format.max_prompt_tokens) is not None:
        limits.append((chosen, f"data.max_prompt_tokens ({chosen})"))
    if (context := tokenizer.context_length) is not None:
        room = context - sampling.max_new_tokens
        key = f"{prefix}sampling.max_new_tokens"
        limits.append(
            (room, f"the {max(room, 0)} tokens that {key} leaves of the model's {context}")
        )
    return min(limits, default=None)


def _fits(
    row: Row, text: str, limit: tuple[int, str] | None, row_format: RowFormat, tokenizer: Tokenizer
) -> bool:
    # A token has at least one byte, so most prompts need no tokenizing.
    if limit is None or len(text.encode()) + _EXTRA_TOKENS <= limit[0]:
        return True
    length = len(tokenizer.encode(text))
    if length > limit[0] and row_format.on_overlong == "error":
        raise InputError(f"{row.place}: the prompt has {length} tokens, more than {limit[1]}")
    return length <= limit[0]
