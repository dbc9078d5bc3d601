"""Counts the tokens of many texts that share most of their words."""

import re
from itertools import chain

from rollmesh.data.tokenizer import Tokenizer

_LONE_SPACE = re.compile(r" (?<=\S )(?=\S)")
_MAX_REMEMBERED_CHARACTERS = 2_000_000


class TokenCounter:
    """Where no token reaches across a lone space, a text's length is the sum of its words'."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._adds_up = tokenizer.splits_at_spaces()
        # A text's first word has no space before it, and carries the BOS token.
        self._first_words: dict[str, int] = {}
        self._later_words: dict[str, int] = {}
        self._characters = 0

    def lengths(self, texts: list[str]) -> list[int]:
        if not self._adds_up:
            return self._tokenizer.lengths(texts)
        if self._characters > _MAX_REMEMBERED_CHARACTERS:
            self._first_words, self._later_words, self._characters = {}, {}, 0
        split = [_LONE_SPACE.split(text) for text in texts]
        firsts = [words.pop(0) for words in split]
        self._learn(self._first_words, set(firsts), "")
        self._learn(self._later_words, set(chain.from_iterable(split)), "a ")
        length_of = self._later_words.__getitem__
        return [
            self._first_words[first] + sum(map(length_of, words))
            for first, words in zip(firsts, split, strict=True)
        ]

    def _learn(self, known: dict[str, int], words: set[str], context: str) -> None:
        if new := list(words.difference(known)):
            base, *lengths = self._tokenizer.lengths([context.strip(), *(context + w for w in new)])
            base = base if context else 0
            known.update(zip(new, (length - base for length in lengths), strict=True))
            self._characters += sum(map(len, new))
