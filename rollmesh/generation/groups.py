"""A group's size limits, its episodes, and its serialization in chunks."""

from collections.abc import Iterator

from rollmesh.errors import InvalidArgument
from rollmesh.limits import CHUNK_BYTES, MAX_GROUP_BYTES, MAX_TOKENS, MIB
from rollmesh.v1 import generation_pb2 as pb

_SEQUENCE_BYTES_PER_TOKEN = 8


def max_sequence_length(model_context: int | None) -> int:
    """The most tokens in a prompt and its response."""
    return min(model_context or MAX_TOKENS, MAX_TOKENS)


def require_repeatable(samples: int, prompt_tokens: int, *json_texts: str) -> None:
    """Refuse a prompt, label and metadata too large to repeat for each sample, as logs do."""
    size = samples * (prompt_tokens * _SEQUENCE_BYTES_PER_TOKEN + sum(map(len, json_texts)))
    if size > MAX_GROUP_BYTES:
        raise InvalidArgument(
            f"the prompt, label and metadata take {size // MIB} MiB, once for each of {samples} "
            f"samples, and the limit is {MAX_GROUP_BYTES // MIB}"
        )


def episode_indices(group: pb.Group) -> list[list[int]]:
    """For each episode, the indices of its samples. A sample that names none is an episode."""
    episodes: dict[tuple[bool, int], list[int]] = {}
    for index, sample in enumerate(group.samples):
        key = (True, sample.episode) if sample.HasField("episode") else (False, index)
        episodes.setdefault(key, []).append(index)
    return list(episodes.values())


def serialized_chunks(group: pb.Group) -> Iterator[bytes]:
    """The group's bytes in one or more chunks. A long group is never held twice."""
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
