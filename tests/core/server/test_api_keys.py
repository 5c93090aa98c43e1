"""Several API keys, each with its own prefix cache."""

import pytest

from support.servers import in_thread
from xllm.cli import _parser
from xllm.cli.serve import server_config
from xllm.errors import ConfigError

SECRET = "The password is swordfish. " * 5
MESSAGES = [{"role": "user", "content": SECRET}]


def keys_of(flags, environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return server_config(_parser().parse_args(["serve", "M", *flags])).api_key


@pytest.mark.parametrize(
    ("flags", "environment", "keys"),
    [
        ([], {}, ()),
        (["--api-key=a,b"], {}, ("a,b",)),
        (["--api-key", "a", "--api_key=b"], {"XLLM_API_KEY": "c"}, ("a", "b")),
        ([], {"XLLM_API_KEY": "a, b"}, ("a, b",)),
        ([], {"XLLM_API_KEY": "a", "XLLM_API_KEYS": "b, c\r\nd\n"}, ("a", "b", "c", "d")),
    ],
)
def test_keys_come_from_flags_or_else_the_environment(monkeypatch, flags, environment, keys):
    assert keys_of(flags, environment, monkeypatch) == keys


@pytest.mark.parametrize(
    "environment", [{"XLLM_API_KEYS": " , "}, {"XLLM_API_KEY": "", "XLLM_API_KEYS": "swordfish"}]
)
def test_an_empty_key_is_refused_without_showing_the_others(monkeypatch, environment):
    with pytest.raises(ConfigError, match="api_key must be") as refusal:
        keys_of([], environment, monkeypatch)
    assert "swordfish" not in str(refusal.value)


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": SECRET, "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
    ],
)
def test_cached_tokens_tell_nothing_across_keys(llm, path, body):
    owner = f"owner{path}"
    guesser = f"guesser{path}"
    with in_thread(llm, api_key=[owner, guesser]) as client:

        def cached(headers):
            return cached_tokens(client.post(path, json=body, headers=headers).json()["usage"])

        assert cached({"authorization": f"Bearer {owner}"}) == 0
        assert cached({"x-api-key": owner}) > 0
        assert cached({"x-api-key": guesser}) == 0
        assert client.post(path, json=body, headers={"x-api-key": "other"}).status_code == 401
