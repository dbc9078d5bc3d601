"""Splits weights into portions that are handled one at a time, which bounds memory."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_buckets(sized: Iterable[tuple[T, int]], bucket_bytes: int) -> Iterator[list[T]]:
    """Group consecutive items into lists that fit a bucket, unless they have one item."""
    items: list[T] = []
    total = 0
    for item, size in sized:
        if items and total + size > bucket_bytes:
            yield items
            items, total = [], 0
        items.append(item)
        total += size
    if items:
        yield items
