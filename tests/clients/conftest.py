import pytest

from support.checkpoints import REAL
from support.servers import as_process


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """A real server process with a real model."""
    with as_process(
        tmp_path_factory.mktemp("server") / "log", REAL, "--api-key=key", "--dtype=float32"
    ) as (_, client):
        yield str(client.base_url)
