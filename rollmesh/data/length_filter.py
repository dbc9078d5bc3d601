"""Finds the overlong prompts, with as little rendering and tokenizing as the answer needs.

A frame is all that the chat template puts around the messages' texts, and prompts of one shape
share it. A token has at least one byte, so a prompt fits if its frame's tokens and its texts' bytes
fit together. Any other prompt is counted in full.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import jinja2
import msgspec

from rollmesh.data.example import TEMPLATE_KWARGS_KEY, Example
from rollmesh.data.prompts import PromptBuilder
from rollmesh.data.token_counts import TokenCounter
from rollmesh.errors import InputError

# BOS, and the spaces that a tokenizer may put at the start and after special tokens.
_EXTRA_TOKENS = 8
# Where a text meets its frame, the frame's last or first word may split in another way.
_SEAM_TOKENS = 8
_MAX_SHAPES = 4096
_BATCH_CHARACTERS = 500_000
# Texts that a template would change if it escaped, quoted or cut them, or minded their length.
_PROBES = ("\ue000", "\ue000" + "Aa \"'<&>\\\n\n\t\xe9\u4e2d 1." * 512 + "\ue001")
_RESULTS = ("tool", "function")
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "partition", "replace", "find", "count"}


@dataclass(frozen=True)
class _Frame:
    # What comes before, between and after the texts.
    parts: tuple[str, ...]
    # The bytes of text that surely fit.
    room: int

    def around(self, texts: list[str]) -> str:
        return self.parts[0] + "".join(map(str.__add__, texts, self.parts[1:]))


class LengthLimit:
    def __init__(self, most_tokens: int, prompts: PromptBuilder, tools_key: str) -> None:
        self._most_tokens = most_tokens
        self._prompts = prompts
        self._tools_key = tools_key
        self._counter = TokenCounter(prompts.tokenizer)
        self._sought = _texts_sought(prompts.tokenizer.template_source)
        self._seen_once: set[int] = set()
        self._frames: dict[Hashable, _Frame | None] = {}

    def overlong(self, rows: Sequence[Example]) -> dict[int, str]:
        """The index of each row that is too long, and its number of tokens for a message."""
        found: dict[int, str] = {}
        doubtful: dict[int, str] = {}
        characters = 0
        for index, row in enumerate(rows):
            if not (text := self._text_if_doubtful(row)):
                continue
            if self._prompts.tokenizer.is_far_longer(text, self._most_tokens):
                found[index] = f"over {self._most_tokens}"
                continue
            doubtful[index] = text
            if (characters := characters + len(text)) > _BATCH_CHARACTERS:
                found |= self._counted(doubtful)
                doubtful, characters = {}, 0
        return found | self._counted(doubtful)

    def _counted(self, texts: dict[int, str]) -> dict[int, str]:
        lengths = zip(texts, self._counter.lengths(list(texts.values())), strict=True)
        return {index: str(length) for index, length in lengths if length > self._most_tokens}

    def _text_if_doubtful(self, row: Example) -> str | None:
        """The rendered prompt, unless it plainly fits."""
        prompt = row.prompt
        shape: Hashable = None
        if isinstance(prompt, str):
            texts = [prompt]
        elif prompt[-1]["role"] == "assistant":
            # How it is put depends on its text, as with a tool's result.
            return self._rendered_if_doubtful(row)
        else:
            texts, shape = [], ()
            for message in prompt:
                role, content = message["role"], message.get("content")
                is_plain = len(message) == 2 and type(content) is str and role not in _RESULTS
                if not (is_plain and content and not content.isspace()):
                    return self._rendered_if_doubtful(row)
                texts.append(content)
                shape = (shape, role)
        if tools := row.metadata.get(self._tools_key):
            shape = (shape, msgspec.json.encode(tools))
        if TEMPLATE_KWARGS_KEY in row.metadata and (variables := row.template_kwargs):
            shape = (shape, msgspec.json.encode(variables))
        frame = self._frames.get(shape) or self._new_frame(shape, row)
        if frame is None:
            return self._rendered_if_doubtful(row)
        joined = "".join(texts)
        for sought in self._sought:
            if sought in joined:
                return self._rendered_if_doubtful(row)
        if len(joined.encode()) <= frame.room:
            return None
        # Many templates trim a text.
        if all(text == text.strip() for text in texts):
            return frame.around(texts)
        return self._rendered_if_doubtful(row)

    def _rendered_if_doubtful(self, row: Example) -> str | None:
        text = self._prompts.render(row)
        return text if len(text.encode()) + _EXTRA_TOKENS > self._most_tokens else None

    def _new_frame(self, shape: Hashable, row: Example) -> _Frame | None:
        """A frame costs several renderings, so a shape gets one only when it recurs."""
        if shape in self._frames or len(self._frames) >= _MAX_SHAPES:
            return None
        if hash(shape) not in self._seen_once:
            if len(self._seen_once) >= _MAX_SHAPES:
                self._seen_once.clear()
            self._seen_once.add(hash(shape))
            return None
        frame = self._frames[shape] = self._probe(row)
        return frame

    def _probe(self, row: Example) -> _Frame | None:
        """None unless the template puts each text once, as it is, into one and the same frame."""
        found = set()
        for probe in _PROBES:
            if isinstance(row.prompt, str):
                texts = [probe]
                probing = msgspec.structs.replace(row, prompt=probe)
            else:
                texts = [f"{probe}{index}\ue002" for index in range(len(row.prompt))]
                messages = [m | {"content": t} for m, t in zip(row.prompt, texts, strict=True)]
                probing = msgspec.structs.replace(row, prompt=messages)
            try:
                rest = self._prompts.render(probing)
            except InputError:
                # If the row itself fails too, its own rendering says so.
                return None
            before = []
            for text in texts:
                part, is_there, rest = rest.partition(text)
                if not is_there:
                    return None
                before.append(part)
            found.add((*before, rest))
        parts, *others = found
        taken = sum(self._prompts.tokenizer.lengths(parts)) + _SEAM_TOKENS * len(parts)
        return None if others else _Frame(parts, self._most_tokens - taken)


def _texts_sought(template: str) -> list[str]:
    """What the template looks for in a string, such as "</think>". It may treat such rows apart."""
    environment = jinja2.Environment()
    try:
        tokens = list(environment.lexer.tokenize(template))
    except jinja2.TemplateSyntaxError:
        # Rendering the first row reports it.
        return []
    sought = set()
    for (before, opening), (token, after) in zip(
        pairwise(tokens), pairwise(tokens[2:]), strict=False
    ):
        is_argument = before.value in _SEARCHES and opening.type == "lparen"
        if token.type == "string" and (is_argument or after.value in ("in", "not")):
            sought.add(token.value)
    return sorted(sought - {""})
