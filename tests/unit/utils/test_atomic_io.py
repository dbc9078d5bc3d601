import os

import pytest

from rollmesh.errors import InputError, RunError
from rollmesh.utils.atomic_io import folder_written_atomically, remove_folder, write_atomically
from rollmesh.v1 import Group
from rollmesh_trainer.ingest.journal import Journal
from tests.support.crashes import Disk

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


def test_a_folder_that_fails_half_way_leaves_the_old_one(tmp_path):
    with folder_written_atomically(tmp_path / "final") as folder:
        (folder / "model").write_text("old")
    with pytest.raises(OSError), folder_written_atomically(tmp_path / "final") as folder:
        (folder / "model").write_text("new")
        raise OSError("disk full")
    assert os.listdir(tmp_path) == ["final"]
    assert (tmp_path / "final" / "model").read_text() == "old"


def test_a_removed_folder_does_not_come_back_after_a_power_cut(tmp_path):
    disk = Disk(tmp_path)
    with disk.watching():
        write_atomically(tmp_path / "step-6" / "weights", b"of steps that are taken again")
        assert "step-6/weights" in disk.as_synced()
        remove_folder(tmp_path / "step-6")
        assert "step-6/weights" not in disk.as_synced()
