"""What keeps the memory that a group takes in proportion to its size."""

from collections.abc import Iterator

from rollmesh.errors import InvalidArgument
from rollmesh.limits import CHUNK_BYTES, MAX_GROUP_BYTES, MAX_TOKENS, MIB
from rollmesh.v1 import generation_pb2 as pb

_ROW_BYTES_PER_TOKEN = 8


def context_of(model_context: int | None) -> int:
    """The most tokens in a prompt and its answer."""
    return min(model_context or MAX_TOKENS, MAX_TOKENS)


def require_repeatable(samples: int, prompt_tokens: int, *json_texts: str) -> None:
    """A group has its prompt, label and metadata once, but rows and logs have them per sample."""
    size = samples * (prompt_tokens * _ROW_BYTES_PER_TOKEN + sum(map(len, json_texts)))
    if size > MAX_GROUP_BYTES:
        raise InvalidArgument(
            f"the prompt, label and metadata take {size // MIB} MiB, once for each of {samples} "
            f"samples, and the limit is {MAX_GROUP_BYTES // MIB}"
        )


def episode_rows(group: pb.Group) -> list[list[int]]:
    """For each episode, the places of its rows. A row that names none is an episode of its own."""
    rows: dict[tuple[bool, int], list[int]] = {}
    for place, sample in enumerate(group.samples):
        key = (True, sample.episode) if sample.HasField("episode") else (False, place)
        rows.setdefault(key, []).append(place)
    return list(rows.values())


def serialized_chunks(group: pb.Group) -> Iterator[bytes]:
    """At least one. Only a sample at a time is serialized, so a long group is never held twice."""
    pending = bytearray()
    for part in _parts(group):
        pending += part.SerializeToString()
        while len(pending) > CHUNK_BYTES:
            yield bytes(pending[:CHUNK_BYTES])
            del pending[:CHUNK_BYTES]
    yield bytes(pending)


def _parts(group: pb.Group) -> Iterator[pb.Group]:
    """Messages that follow one another parse as one."""
    for sample in group.samples:
        yield pb.Group(samples=[sample])
    yield pb.Group(**{f.name: value for f, value in group.ListFields() if f.name != "samples"})
