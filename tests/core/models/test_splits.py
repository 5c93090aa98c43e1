"""Which part of each axis a rank holds."""

import pytest
from attrs import evolve
from transformers import AutoConfig

from xllm.errors import ConfigError
from xllm.models import llama
from xllm.models.decoder import cache_specs
from xllm.models.layers.attention import SelfAttention
from xllm.models.sharding import Shard, Split


def indices(split):
    return [index for run in split.held for index in run]


@pytest.mark.parametrize("ranks", range(1, 10))
def test_each_query_head_is_on_one_rank_beside_its_kv_head(ranks):
    seen = []
    for rank in range(ranks):
        heads, kv_heads = Shard(rank, ranks).heads(9, 3)
        assert {head // 3 for head in indices(heads)} == set(indices(kv_heads))
        seen += indices(heads)

    assert seen == list(range(9))


def test_more_ranks_than_heads_or_experts_are_refused():
    with pytest.raises(ConfigError, match="only 9 attention heads"):
        Shard(0, 10).heads(9, 3)
    with pytest.raises(ConfigError, match="only 3 experts"):
        Shard(0, 4, ep_size=4).experts(3, 64)


def test_a_fused_matrix_is_cut_in_each_of_its_parts():
    heads, kv_heads = Shard(1, 2).heads(4, 2)

    fused = heads * 10 + kv_heads * 10 + kv_heads * 10

    assert fused == Split(80, (range(20, 40), range(50, 60), range(70, 80)))
    assert len(fused) == 40


def test_experts_are_shared_out_among_groups_and_split_within_one():
    experts, channels = Shard(rank=3, size=4, ep_size=2).experts(6, 256)

    assert experts.held == (range(3, 6),)
    assert channels.held == (range(128, 256),)


def test_a_subclass_of_a_mixer_keeps_all_heads_unless_it_declares_otherwise():
    class WithMoreWeights(SelfAttention):
        pass

    design = llama(AutoConfig.for_model("llama", num_attention_heads=8, num_hidden_layers=1))
    subclassed = evolve(design, attention=WithMoreWeights)

    [split] = cache_specs(design.layer_specs(), Shard(0, 2))
    [whole] = cache_specs(subclassed.layer_specs(), Shard(0, 2))

    assert split.heads == 4
    assert whole.heads == 8
