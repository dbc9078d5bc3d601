"""The journal's entries on disk."""

import pytest

from rollmesh.errors import InputError, RunError
from rollmesh.v1 import Group
from rollmesh_trainer.ingest.journal import Journal

GROUP = Group(slot=7, prompt_token_ids=range(100))


def test_a_journal_entry_survives_a_reopening(tmp_path):
    Journal(tmp_path).write("abc", GROUP.SerializeToString())
    journal = Journal(tmp_path)
    assert (journal.token_ids, journal.read("abc")) == (["abc"], GROUP)
    assert journal.total_bytes == (tmp_path / "abc.group").stat().st_size


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda data: data[:-1], RunError, "damaged"),
        (lambda data: data[:5], RunError, "damaged"),
        (lambda data: data[:50] + b"\xff" + data[51:], RunError, "damaged"),
        (lambda data: data[:8] + b"\x09" + data[9:], InputError, "format version 9"),
    ],
)
def test_a_damaged_or_newer_journal_entry_is_never_trained(tmp_path, damage, error, words):
    Journal(tmp_path).write("abc", GROUP.SerializeToString())
    path = tmp_path / "abc.group"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(error, match=words):
        Journal(tmp_path).read("abc")
