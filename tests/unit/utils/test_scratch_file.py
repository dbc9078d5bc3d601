import resource

import pytest

from rollmesh.errors import RunError
from rollmesh.utils.scratch_file import ScratchFile


def test_what_is_appended_can_be_read_and_a_full_disk_names_the_cure():
    file = ScratchFile("rows")
    file.append(b"abc")
    file.append(b"def")
    assert (file.size, file.read(2, 5)) == (6, b"cde")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match=r"cannot keep the rows in .*set TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
        try:
            file.append(b"ghijk")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.close()
