import pytest

from tests.support.released import install_release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The variables under which `python` imports 0.1.0."""
    return install_release(tmp_path_factory.mktemp("released"))
