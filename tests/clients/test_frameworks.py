"""Runs `frameworks.py` in the frameworks' own environment, against a model that calls tools."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}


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
