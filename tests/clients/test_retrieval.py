"""The LangChain example of docs/retrieval.md, run as it is written but for the ports."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support.clients import NO_TELEMETRY
from support.servers import as_process

pytestmark = pytest.mark.real

PAGE = Path(__file__).parents[2] / "docs" / "retrieval.md"


def test_the_example_finds_the_passage_that_answers(tmp_path):
    page = PAGE.read_text()
    embedder, reranker = re.findall(r"xllm serve (\S+) --port", page)
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]

    with (
        as_process(tmp_path / "embedder", embedder) as (_, first),
        as_process(tmp_path / "reranker", reranker) as (_, second),
    ):
        example = example.replace(":8001", f":{first.base_url.port}")
        example = example.replace(":8002", f":{second.base_url.port}")
        command = [os.environ["XLLM_FRAMEWORKS_PYTHON"], "-c", example]
        environment = {**NO_TELEMETRY, "HOME": str(tmp_path)}
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=300
        )

    assert result.stdout == "Berlin has about 3.7 million inhabitants.\n", result.stderr
