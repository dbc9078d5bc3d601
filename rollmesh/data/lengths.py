"""Finds the overlong prompts without rendering and tokenizing those that plainly fit.

A token has at least one byte. So a prompt fits if the tokens of its frame (all that the template
puts around the messages' texts) and the bytes of those texts fit together. Any other prompt, and
any whose frame is in doubt, is measured on its final ids.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise

import jinja2
import msgspec

from rollmesh.data.prompts import PromptBuilder
from rollmesh.data.rows import Row
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

# BOS, and the spaces that a tokenizer may put at the start and after special tokens.
_EXTRA_TOKENS = 8
# Where a text meets its frame, the frame's last or first word may split in another way.
_SEAM_TOKENS = 8
_MAX_SHAPES = 4096
# Texts that a template would change if it escaped, quoted or cut them, or minded their length.
_PROBES = ("\ue000", "\ue000" + "Aa \"'<&>\\\n\n\t\xe9\u4e2d 1." * 512 + "\ue001")
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "partition", "replace", "find", "count"}


class LengthLimit:
    def __init__(
        self, most_tokens: int, prompts: PromptBuilder, tokenizer: Tokenizer, tools_key: str
    ) -> None:
        self._most_tokens = most_tokens
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._tools_key = tools_key
        self._sought = _texts_sought(tokenizer.template_source)
        # For each shape of prompt, the bytes of text that surely fit; None until it recurs.
        self._room: dict[Hashable, int | None] = {}

    def overlong(self, rows: Sequence[Row]) -> dict[int, int]:
        """The index and the length of each row that is too long."""
        doubtful = {}
        for index, row in enumerate(rows):
            if not self._plainly_fits(row):
                text = self._prompts.render(row)
                if len(text.encode()) + _EXTRA_TOKENS > self._most_tokens:
                    doubtful[index] = text
        lengths = zip(doubtful, self._tokenizer.lengths(list(doubtful.values())), strict=True)
        return {index: length for index, length in lengths if length > self._most_tokens}

    def _plainly_fits(self, row: Row) -> bool:
        prompt = row.prompt
        shape: Hashable = None
        if isinstance(prompt, str):
            text = prompt
        else:
            text, shape = "", ()
            for message in prompt:
                content = message.get("content")
                if len(message) != 2 or type(content) is not str or not content.strip():
                    return False
                text += content
                shape = (shape, message["role"])
        if tools := row.metadata.get(self._tools_key):
            shape = (shape, msgspec.json.encode(tools))
        room = self._room.get(shape)
        if room is None:
            if shape not in self._room:
                if len(self._room) < _MAX_SHAPES:
                    self._room[shape] = None
                return False
            room = self._room[shape] = self._room_in_frame(row)
        for sought in self._sought:
            if sought in text:
                return False
        return (len(text) if text.isascii() else len(text.encode())) <= room

    def _room_in_frame(self, row: Row) -> int:
        """0 unless the template puts each text once, as it is, into one and the same frame."""
        frames = set()
        for probe in _PROBES:
            prompt = (
                probe
                if isinstance(row.prompt, str)
                else [message | {"content": probe} for message in row.prompt]
            )
            try:
                text = self._prompts.render(msgspec.structs.replace(row, prompt=prompt))
            except InputError:
                # If the row itself fails too, its own rendering says so.
                return 0
            frames.add(tuple(text.split(probe)))
        frame, *others = frames
        text_count = 1 if isinstance(row.prompt, str) else len(row.prompt)
        if others or len(frame) != text_count + 1:
            return 0
        return self._most_tokens - sum(self._tokenizer.lengths(frame)) - _SEAM_TOKENS * len(frame)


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
