"""vLLM's flags and keywords, sizes, and the settings that its users expect."""

import asyncio
from pathlib import Path

import huggingface_hub
import pytest

import xllm
from support.checkpoints import PROSE
from xllm import LLM, AsyncLLM, ConfigError, EngineConfig, RequestError, SamplingParams, errors
from xllm.checks import parse_size
from xllm.cli import _parse
from xllm.cli.flags import engine_settings
from xllm.cli.serve import server_config
from xllm.vllm_names import ENGINE, SERVER, as_markdown

SMALL = {"device": "reference", "kv_cache_memory_bytes": "4MiB", "enable_self_check": False}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("-tp 2 --enable-expert-parallel", {"tp_size": 2, "ep_size": 2}),
        ("--gpu-memory-utilization 0.9", {"max_memory_utilization": 0.9}),
        ("--max-num-seqs=8 --seed 0", {"max_seqs_per_batch": 8, "random_seed": 0}),
        ("--enforce-eager", {"enable_graph": False}),
        ("--no-enable-prefix-caching", {"enable_prefix_cache": False}),
        ("--max-model-len 4K -q int8", {"max_model_len": 4096, "quantization": "int8"}),
        ("--max-model-len auto --quantization awq", {}),
        ("--trust-remote-code --enable-auto-tool-choice --swap-space 4 -pp 1", {}),
        ("--task embed", {"backend": "embedding"}),
        ('--limit-mm-per-prompt {"image":2}', {"limit_image_per_prompt": 2}),
        (
            '--speculative-config {"method":"ngram","num_speculative_tokens":3}',
            {"speculative_algorithm": "lookup", "num_speculative_tokens": 3},
        ),
    ],
)
def test_a_flag_becomes_our_setting(words, settings):
    assert engine_settings(_parse(["serve", "M", *words.split()])) == {"model": "M", **settings}


def test_the_servers_flags():
    words = 'serve M --served-model-name a b --allowed-origins ["http://x.test:1"]'
    config = server_config(_parse(words.split()))
    assert config.model_id == "a"
    assert config.model_alias == ("b",)
    assert config.allowed_origins == ("http://x.test:1",)


def test_the_seed_of_a_chat_stays_its_own():
    assert _parse(["chat", "M", "--seed=3"]).seed == 3


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--pipeline-parallel-size 2", "use tp_size"),
        ("--download-dir /x", "HF_HUB_CACHE"),
        ("--ssl-keyfile x", "reverse proxy"),
        ("-tp 2 --tp-size 4", "contradict"),
        ('--speculative-config {"method":"medusa"}', "ngram"),
        ("--max-cache-size 2gigs", "such as 4k or 2GiB"),
        ("--allowed-origins example.com", "https://example.com"),
        ("--chat-template /no/such/file", "cannot read chat_template"),
        ('--override-generation-config {"top_p":2}', "top_p"),
    ],
)
def test_what_we_lack_gets_advice(xllm, tiny, words, advice):
    outcome = xllm("serve", tiny, "--port=0", "--device=reference", *words.split())
    assert outcome.status != 0
    assert outcome.errors.count("\n") == 1
    assert advice in outcome.errors


def test_the_docs_have_the_table():
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    assert as_markdown(ENGINE) in page
    assert as_markdown(SERVER) in page


@pytest.mark.parametrize(
    ("text", "size"),
    [("7", 7), ("4k", 4000), ("4K", 4096), ("25.6k", 25600), ("2GiB", 2**31), ("1 MB", 10**6)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
    assert EngineConfig(model="M", max_cache_size=text).max_cache_size == size


@pytest.mark.parametrize("text", ["1.5", "k", "4x", "", "1e3"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ConfigError, match="max_model_len"):
        EngineConfig(model="M", max_model_len=text)


def test_keywords_and_a_template_from_a_file(tiny, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes("Q:\r\n{{ messages[0].content }}!\r\n".encode("utf-8-sig"))
    keywords = {"enforce_eager": True, "override_generation_config": {"temperature": 0}}
    with LLM(tiny, chat_template=template, **keywords, **SMALL) as llm:
        first, second = llm.chat([HELLO, HELLO], SamplingParams(max_tokens=8))
        assert llm.config.max_cache_size == 2**22
        assert not llm.config.enable_graph
    assert first.prompt == "Q:\nHello!"
    assert first.outputs == second.outputs


def test_a_revision_is_asked_of_the_hub(tiny, monkeypatch):
    asked = []

    def download(name, revision, **options):
        asked.append((name, revision))
        return tiny

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    LLM("someone/model", revision="v2", asleep=True, **SMALL)
    assert asked == [("someone/model", "v2")]


def test_every_error_is_exported():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type)]
    for kind in kinds:
        if issubclass(kind, errors.XllmError):
            assert getattr(xllm, kind.__name__) is kind


def test_async_calls_share_steps_and_give_the_same_replies(tiny):
    params = SamplingParams(seed=1, max_tokens=12, ignore_eos=True)

    async def last(outputs):
        return [output async for output in outputs][-1]

    async def main():
        async with AsyncLLM(tiny, **SMALL) as engine:
            calls = engine.generate(PROSE[:50], params, "mine"), engine.chat(HELLO, params)
            completion, reply = await asyncio.gather(*map(last, calls))
            assert completion.request_id == "mine"
            assert completion.outputs == engine.llm.generate(PROSE[:50], params)[0].outputs
            assert reply.outputs == engine.llm.chat(HELLO, params)[0].outputs
            with pytest.raises(RequestError, match="empty"):
                await last(engine.generate(""))

    asyncio.run(main())
