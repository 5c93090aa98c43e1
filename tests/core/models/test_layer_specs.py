"""Blocks that differ: in their heads, in whose cache they read, and in the parts that they have."""

import pytest
import torch
from attrs import evolve
from torch import nn

from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from support.ranks import as_threads
from xllm import LLM, SamplingParams
from xllm.errors import CheckpointError, ConfigError
from xllm.models import Architecture, SharedCache, families, llama, usual_layer
from xllm.models.layers.attention import SelfAttention
from xllm.models.spec import Norms

DUMMY = {"load_format": "dummy", "max_cache_size": 2**20}
PARAMS = SamplingParams(seed=0, max_tokens=20, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("layers"), num_hidden_layers=4)


@pytest.fixture
def define(monkeypatch):
    """Has `llama` checkpoints run with these changes to the design."""

    def define(**changes):
        architecture = Architecture("llama", lambda config: evolve(llama(config), **changes))
        offer = families.hookimpl(lambda: [architecture])
        monkeypatch.setattr(families, "xllm_architectures", offer)

    return define


def scores(llm):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [output] = llm.generate(PROSE[:300], params)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return torch.tensor([entry[token].logprob for token, entry in pairs])


def two_shapes(design, index):
    if index == 2:
        return usual_layer(evolve(design, head_size=32, kv_heads=3), index)
    return usual_layer(evolve(design, windows=(40,) * 4), index)


def test_layers_with_other_heads_get_the_same_bits_from_a_small_cache(model, define):
    define(layer=two_shapes)
    prompts = [PROSE[:900], PROSE[:700], PROSE[1000:1800], "a"]
    with LLM(model, device="cpu", load_format="dummy", max_seqs_per_batch=1) as large:
        expected = [output.outputs for output in large.generate(prompts, PARAMS)]

    with LLM(model, device="cpu", **DUMMY) as llm:
        assert [output.outputs for output in llm.generate(prompts, PARAMS)] == expected
        again = [llm.generate(prompts[0], PARAMS)[0] for _ in range(2)]
        assert again[1].outputs == expected[0]
        assert again[1].num_cached_tokens > 0
        assert llm.stats().used_pages == 0
        assert llm.stats().device.eager_steps.total() == 0


def test_a_cache_too_small_for_every_pool_is_refused(model, define):
    define(layer=two_shapes)
    with pytest.raises(ConfigError, match="least"):
        LLM(model, device="reference", load_format="dummy", max_cache_size=50_000)


class Borrower(nn.Module):
    """Attention with the queries of `SelfAttention`, over the keys and values of layer 1."""

    def __init__(self, design, build):
        super().__init__()
        width = design.config.hidden_size
        self.q = build.linear(width, {"q_proj": design.heads * design.head_size})
        self.out = build.linear(design.heads * design.head_size, {"o_proj": width})

    def forward(self, x, context):
        return self.out(context.rotate_and_attend(self.q(x), *context.shared_keys_and_values()))


def test_a_shared_cache_is_as_a_copy_of_it(model, define):
    kept = []

    class Lender(SelfAttention):
        def forward(self, x, context):
            kept[:] = self.qkv(x).split_with_sizes(self.sizes, dim=-1)[1:]
            return super().forward(x, context)

    class Copier(Borrower):
        def forward(self, x, context):
            return self.out(context.rotate_and_attend(self.q(x), *kept))

    def copying(design, index):
        mixer = {1: Lender, 3: Copier}.get(index, SelfAttention)
        return evolve(usual_layer(design, index), mixer=mixer)

    def sharing(design, index):
        layer = usual_layer(design, index)
        return evolve(layer, mixer=Borrower, cache=SharedCache(1)) if index == 3 else layer

    define(layer=copying)
    expected = scores(LLM(model, device="reference"))
    define(layer=sharing)
    with LLM(model, device="cpu", max_tokens_per_batch=50, max_cache_size=2**22) as llm:
        assert (scores(llm) - expected).abs().max() < 1e-4
        assert llm.stats().device.eager_steps.total() == 0


def test_a_cache_of_a_later_layer_is_refused(model, define):
    define(layer=lambda design, index: evolve(usual_layer(design, index), cache=SharedCache(3)))
    with pytest.raises(CheckpointError, match="layer 0 reads the KV cache of layer 3"):
        LLM(model, device="reference")


def test_norms_may_come_only_after(tmp_path, define):
    """OLMo 2 is that, and a norm over all of its queries and keys."""

    class WholeNorms(SelfAttention):
        def __init__(self, design, build):
            super().__init__(design, build)
            self.q_norm = build.norm("q_norm", self.sizes[0], design.config.rms_norm_eps)
            self.k_norm = build.norm("k_norm", self.sizes[1], design.config.rms_norm_eps)

        def forward(self, x, context):
            q, k, v = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
            (q, _), (k, _) = self.q_norm(q, None), self.k_norm(k, None)
            return self.out(context.rotate_and_attend(q, k, v))

    judged = write_checkpoint(tmp_path / "olmo2", "olmo2")
    served = write_checkpoint(tmp_path / "llama", rms_norm_eps=1e-5)
    (served / "model.safetensors").write_bytes((judged / "model.safetensors").read_bytes())
    norms = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
    define(attention=WholeNorms, norms=norms)

    with as_threads(served, 2, device="cpu") as llm:
        assert max(logprob_errors(llm, judged, PROSE[:100], new_tokens=3)) < 1e-4
        assert llm.stats().device.eager_steps.total() == 0
