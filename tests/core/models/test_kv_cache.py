"""Cache groups and latent attention on tiny models. The bits of a huge cache are the oracle."""

from collections import Counter

import pytest

from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from support.families import FAMILIES
from xllm import LLM, SamplingParams
from xllm.backend import AttentionSpec, reference
from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin
from xllm.errors import BackendError
from xllm.models.kv_cache import KVCache, split_into_groups
from xllm.models.spec import CacheSpec

PAGE = 32
PROMPT = [3 + (i * i) % 400 for i in range(600)]
PARAMS = SamplingParams(seed=0, temperature=1, max_tokens=40, logprobs=1, ignore_eos=True)
SLIDING, FULL = "sliding_attention", "full_attention"
DRAFTS = {"num_speculative_tokens": 3, "enable_adaptive_speculation": False}
SETTINGS = {
    "graphs and overlap": {"num_speculative_tokens": 0, "enable_schedule_overlap": True},
    "eager, in odd chunks": {"enable_graph": False, "max_tokens_per_chunk_for_prefill": 23},
    "a quantized draft": {"speculative_algorithm": "quantized", **DRAFTS},
}
ATTENTION_PLUGIN = """
@hookimpl
def xllm_attention(target, spec):
    {}
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
    return {
        "mistral": write_checkpoint(folder / "mistral", "mistral", **FAMILIES["mistral"]),
        "gemma": write_checkpoint(
            folder / "gemma", "gemma3_text", **FAMILIES["gemma3_text"] | layers
        ),
    }


def load(model, pages, **settings):
    """On the CPU, with so many pages."""
    settings |= {"device": "cpu", "block_size": PAGE}
    with LLM(model, max_cache_size=2**26, **settings) as huge:
        page_bytes = 2**26 // (huge.stats().total_pages + 1)
    return LLM(model, max_cache_size=(pages + 1) * page_bytes, **settings)


def converse(llm):
    """Replies to two turns and to a crowd, and the tokens of the second turn that were cached."""
    [first] = llm.generate(PROMPT, PARAMS)
    [second] = llm.generate(PROMPT + first.outputs[0].token_ids + [5], PARAMS)
    crowd = llm.generate([PROMPT[:length] for length in (330, 270, 20, 25, 30)], PARAMS)
    return [output.outputs for output in (first, second, *crowd)], second.num_cached_tokens


@pytest.fixture(scope="module")
def expected(models):
    plain = {"enable_prefix_cache": False, "enable_chunked_prefill": False, "max_seqs_per_batch": 1}
    replies = {}
    for name, model in models.items():
        with LLM(model, device="cpu", num_speculative_tokens=0, **plain) as llm:
            replies[name], _ = converse(llm)
    return replies


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("name", "pages"), [("mistral", 5), ("gemma", 29)])
def test_a_small_cache_gives_the_same_bits(models, expected, name, pages, settings):
    """Keeping every page would take 22 pages for Mistral, and 66 for Gemma's three groups."""
    with load(models[name], pages, **SETTINGS[settings]) as llm:
        replies, cached = converse(llm)
        stats = llm.stats()

    assert replies == expected[name]
    assert cached == 608
    assert stats.total_pages == pages
    assert stats.used_pages == 0
    assert stats.preemptions > 0
    assert not stats.device.eager_steps["capture_failed"]


@pytest.mark.parametrize("name", ["mistral", "gemma"])
def test_a_draft_model_keeps_its_whole_history(models, expected, name):
    """The model is its own draft, so a draft token is rejected only if its cache is wrong."""
    model = models[name]
    with LLM(model, device="cpu", draft_model=str(model), **DRAFTS) as llm:
        replies, _ = converse(llm)
        stats = llm.stats().device

    assert replies == expected[name]
    assert stats.accepted_tokens["draft_model"] > 0
    assert stats.accepted_tokens["draft_model"] == stats.draft_tokens["draft_model"]


def test_a_plugin_without_cache_groups_serves_all_layers_as_one(models, install):
    source = ATTENTION_PLUGIN.format("return spec.reference(target)")
    install("plain", source, capabilities="features=frozenset({'sliding_window'})")
    with LLM(models["gemma"], device="plain", max_cache_size=2**22) as llm:
        assert "attention" not in llm.backend.fallbacks
        assert max(logprob_errors(llm, models["gemma"], PROSE[:300])) < 1e-4


def test_a_plugin_that_serves_only_some_groups_is_refused(models, install):
    source = ATTENTION_PLUGIN.format(
        "return None if any(spec.windows) else type('Own', (), {'bytes_per_page': 1})()"
    )
    install("partial", source, capabilities=f"features={reference.xllm_detect().features}")
    with pytest.raises(BackendError, match="all of a model's groups"):
        LLM(models["gemma"], device="partial", enable_self_check=False)


@pytest.mark.parametrize(
    ("full", "sliding", "size", "groups"),
    [(21, 21, 21, 2), (4, 22, 4, 7), (10, 52, 10, 7), (1, 27, 4, 8), (21, 7, 7, 4)],
)
def test_groups_have_one_size_and_waste_little(full, sliding, size, groups):
    windows = (1024,) * sliding + (None,) * full
    sizes = {"heads": 1, "kv_heads": 1, "head_size": 8, "page_size": 16, "max_context": 32768}
    specs, places = split_into_groups(AttentionSpec(scale=1, windows=windows, **sizes))

    assert Counter(spec.layers for spec in specs) == {size: groups}
    assert specs[0].widest_window is None
    assert len(set(places)) == len(windows)
    assert tuple(specs[group].windows[layer] for group, layer in places) == windows


def test_only_layers_with_a_cache_and_windows_within_the_context_count():
    backend = Backend(Plugin("reference", reference.xllm_detect(), reference))
    full, wide = (
        CacheSpec(heads=1, kv_heads=1, head_size=8, scale=1, window=w) for w in (None, 64)
    )
    cache = KVCache(backend, [full, None, wide], page_size=16, max_context=64)

    assert cache.windows == [None]
    assert len(cache.allocate(1)) == 2
    assert cache.for_layer(1, None) is None
    assert cache.for_layer(2, None).index == 1
