import subprocess
import sys

from support.servers import in_thread
from xllm import LLM


def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    with LLM(tiny, device="reference", max_model_len=64) as llm, in_thread(llm) as client:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"]
        options = ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=60", "--seed=0"]
        result = subprocess.run(
            [*command, *options, "--suppress-health-check=all"], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "passed" in result.stdout
        assert client.get("/health").status_code == 200
