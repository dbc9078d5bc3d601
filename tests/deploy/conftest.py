import pytest

from tests.support.deploy.wheelhouse import Wheelhouse


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory):
    return Wheelhouse(tmp_path_factory.mktemp("wheelhouse"))
