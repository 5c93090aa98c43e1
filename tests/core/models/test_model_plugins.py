"""Models that another package adds, with one rank and with several."""

import pytest
from attrs import evolve
from torch import nn

from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from support.families import write_family
from support.plugins import register
from support.ranks import as_threads
from xllm import LLM
from xllm.backend import RouterSpec
from xllm.errors import CheckpointError
from xllm.models import llama
from xllm.models.checkpoint import Checkpoint


class OwnAttention(nn.Module):
    """Declares no sharding."""

    def __init__(self, design, build):
        super().__init__()
        width = design.config.hidden_size
        q = design.heads * design.head_size
        kv = design.kv_heads * design.head_size
        self.sizes = [q, kv, kv]
        self.qkv = build.linear(width, {"q_proj": q, "k_proj": kv, "v_proj": kv})
        self.out = build.linear(q, {"o_proj": width})

    def forward(self, x, context):
        q, k, v = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        return self.out(context.rotate_and_attend(q, k, v))


class OwnExperts(nn.Module):
    """Declares no sharding."""

    def __init__(self, design, build, layer):
        super().__init__()
        config = design.config
        width = config.hidden_size
        inner = config.intermediate_size
        count = config.num_local_experts
        build = build.within("block_sparse_moe")

        self.gate = build.linear(width, {"gate": count})
        self.router = build.router(RouterSpec(experts=count, chosen=2), None)
        gate_up = ("experts.{}.w1", "experts.{}.w3")
        self.gate_up = build.experts(gate_up, count, 2 * inner, width, "silu")
        self.down = build.experts(("experts.{}.w2",), count, width, inner)

    def forward(self, x):
        rows, counts, routes = self.router.dispatch(x, self.gate(x))
        return self.router.combine(self.down(self.gate_up(rows, counts), counts), routes)


def own_mixtral(config):
    return evolve(llama(config), attention=OwnAttention, mlp=OwnExperts)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a model plugin from its source."""

    def install(module, source):
        register(tmp_path, module, module, group="xllm.models")
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def example(request):
    """Gives the code block of docs/models.md that starts with this file name."""
    page = (request.config.rootpath / "docs" / "models.md").read_text()
    return lambda name: page.split(f"```python\n# {name}")[1].split("```")[0]


def test_the_example_in_the_docs_adds_a_model(tmp_path, install, example):
    model = write_checkpoint(tmp_path / "model", "helium", head_dim=18, hidden_size=108)
    with pytest.raises(CheckpointError, match=r"'helium'.*qwen3_moe"):
        LLM(model, device="reference", model_impl="native")

    install("my_models", example("my_models.py"))
    assert Checkpoint(str(model)).definition is None

    assert max(logprob_errors(LLM(model, device="reference"), model, PROSE[:300])) < 1e-4
    with as_threads(model, 2, device="reference") as llm:
        assert max(logprob_errors(llm, model, PROSE[:100], new_tokens=3)) < 1e-4


def test_the_mlp_in_the_docs_is_split_among_ranks(tmp_path, install, example):
    model = write_checkpoint(tmp_path / "model")
    install("my_layers", example("my_layers.py"))
    assert Checkpoint(str(model)).design.mlp.__name__ == "SwiGlu"

    with as_threads(model, 2, device="cpu") as llm:
        assert max(logprob_errors(llm, model, PROSE[:100], new_tokens=3)) < 1e-4
        assert llm.stats().device.eager_steps.total() == 0


def test_layers_that_declare_no_sharding_are_right_with_ranks(tmp_path, install):
    model = write_family(tmp_path / "model", "mixtral")
    source = f"""
from {__name__} import own_mixtral
from xllm.models import Architecture, hookimpl

@hookimpl
def xllm_architectures():
    return [Architecture("mixtral", own_mixtral)]
"""
    install("undeclared", source)
    assert Checkpoint(str(model)).design.attention is OwnAttention

    with as_threads(model, 2, device="cpu") as llm:
        assert max(logprob_errors(llm, model, PROSE[:100], new_tokens=3)) < 1e-4
