"""Which workers have lately seen a prompt, or the start of it. It keeps hashes, and no text."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

import xxhash

from rollmesh.v1.generation_pb2 import Prompt
from rollmesh_router.load_balancer import Worker

# About 64 tokens. A shorter prefix is too cheap to be worth a detour.
SHORTEST_BYTES = 256
_FINEST_STEP_BYTES = 64
# Marks thin out along a prompt, so that a long one has few, and a match is still measured to 6%.
_MARKS_PER_DOUBLING = 16
_MAX_MARKS = 2**17
# Reading more would hold up the other requests.
_MAX_TOKENS = 2**18

# A prefix's hash, and its share of the prompt.
Mark = tuple[int, float]


def marks_of(prompt: Prompt) -> list[Mark]:
    """Hashes of ever longer prefixes, cut at the same places in every prompt, and of the whole."""
    data = memoryview(_as_bytes(prompt))
    marks, mark, start = [], 0, 0
    for end in _cuts(len(data)):
        mark, start = xxhash.xxh3_64_intdigest(data[start:end], seed=mark), end
        marks.append((mark, end / len(data)))
    return marks


def _as_bytes(prompt: Prompt) -> bytes:
    if prompt.token_ids:
        return array("i", prompt.token_ids[:_MAX_TOKENS]).tobytes()
    # A template puts tools and the like before the messages.
    parts = [prompt.template_kwargs_json, prompt.text]
    for message in prompt.messages:
        parts += (message.role, message.content, message.extra_json)
    return "\0".join(parts).encode()


def _cuts(size: int) -> Iterator[int]:
    place = SHORTEST_BYTES
    while place < size:
        yield place
        place += max(_FINEST_STEP_BYTES, 2 ** (place.bit_length() - 1) // _MARKS_PER_DOUBLING)
    if size >= SHORTEST_BYTES:
        yield size


class PrefixIndex:
    """A guess at the workers' caches, made from where requests went. The oldest marks go first."""

    def __init__(self, max_marks: int = _MAX_MARKS) -> None:
        self._max_marks = max_marks
        # For each mark, the workers' addresses, with the cache that each had then.
        self._seen: OrderedDict[int, dict[str, int]] = OrderedDict()

    def holders(
        self, marks: Sequence[Mark], workers: Mapping[str, Worker]
    ) -> tuple[list[Worker], float]:
        """Those of `workers` that hold the longest prefix, and its share of the prompt."""
        for mark, share in reversed(marks):
            if found := [
                worker
                for address, cache in self._seen.get(mark, {}).items()
                if (worker := workers.get(address)) and worker.cache == cache
            ]:
                return found, share
        return [], 0

    def record(self, marks: Sequence[Mark], worker: Worker) -> None:
        for mark, _ in marks:
            self._seen.setdefault(mark, {})[worker.address] = worker.cache
            self._seen.move_to_end(mark)
        while len(self._seen) > self._max_marks:
            self._seen.popitem(last=False)
