"""Real servers with real models, for clients that can reach nothing else."""

import psutil
import pytest

from support.checkpoints import REAL
from support.servers import as_process

TOOL_CALLER = "ibm-granite/granite-3.1-1b-a400m-instruct"


# Some clients fetch files whatever their settings say. `nox -s clients` isolates them.
_INTERFACES = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
collect_ignore_glob = [] if _INTERFACES == ["lo"] else ["*"]


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with as_process(log, REAL, "--api-key=key", "--dtype=float32") as (_, client):
        yield str(client.base_url)


@pytest.fixture(scope="session")
def tool_caller_url(tmp_path_factory):
    """Clients' defaults sample at random, so the server's seed is fixed."""
    log = tmp_path_factory.mktemp("server") / "log"
    flags = [
        "--api-key=key",
        "--random-seed=0",
        "--max-model-len=4096",
        "--max-cache-size=500000000",
    ]
    with as_process(log, TOOL_CALLER, *flags) as (_, client):
        yield str(client.base_url).rstrip("/")
