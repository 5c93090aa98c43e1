"""Runs `frameworks.py` in the frameworks' own environment, against a model that calls tools."""

import os
import subprocess
from pathlib import Path

import pytest

from support.clients import NO_TELEMETRY

pytestmark = pytest.mark.real


def test_frameworks_at_their_defaults(tool_caller_url, tmp_path):
    environment = {
        **NO_TELEMETRY,
        "HOME": str(tmp_path),
        "OPENAI_BASE_URL": f"{tool_caller_url}/v1",
        "OPENAI_API_KEY": "key",
        "ANTHROPIC_BASE_URL": tool_caller_url,
        "ANTHROPIC_API_KEY": "key",
    }
    tests = Path(__file__).with_name("frameworks.py")
    command = [os.environ["XLLM_FRAMEWORKS_PYTHON"], "-m", "pytest", "--noconftest", "-q", tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
