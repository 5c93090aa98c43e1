"""The Llama architecture."""

from typing import Any

from torch import Tensor, nn

from xllm.backend import Attention, AttentionSpec, RotaryAttend, StepInputs, StepOutputs
from xllm.models.builder import Builder
from xllm.models.rope import rope_table


class SelfAttention(nn.Module):
    def __init__(self, config: Any, build: Builder, layer: int, attend: RotaryAttend) -> None:
        super().__init__()
        width, bias = config.hidden_size, config.attention_bias
        q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.layer, self.attend, self.sizes = layer, attend, [q, kv, kv]
        self.qkv = build.linear(width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=bias)
        self.out = build.linear(q, {"o_proj": width}, bias=bias)

    def forward(self, x: Tensor, step: StepInputs) -> tuple[Tensor, Any]:
        q, k, v = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        x, cache = self.attend(self.layer, q, k, v, step.positions, step.caches[self.layer], step.plan)
        return self.out(x), cache


class Mlp(nn.Module):
    def __init__(self, config: Any, build: Builder) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.activation = build.gated_activation(config.hidden_act)
        self.gate_up = build.linear(width, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self.down = build.linear(inner, {"down_proj": width}, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


class Block(nn.Module):
    def __init__(self, config: Any, build: Builder, layer: int, attend: RotaryAttend) -> None:
        super().__init__()
        self.attention_norm = build.norm("input_layernorm", config.hidden_size, config.rms_norm_eps)
        self.attention = SelfAttention(config, build.within("self_attn"), layer, attend)
        self.mlp_norm = build.norm("post_attention_layernorm", config.hidden_size, config.rms_norm_eps)
        self.mlp = Mlp(config, build.within("mlp"))

    def forward(self, x: Tensor, residual: Tensor | None, step: StepInputs) -> tuple[Tensor, Tensor, Any]:
        x, residual = self.attention_norm(x, residual)
        x, cache = self.attention(x, step)
        x, residual = self.mlp_norm(x, residual)
        return self.mlp(x), residual, cache


class Llama(nn.Module):
    def __init__(self, config: Any, build: Builder, attention: Attention, context: int) -> None:
        super().__init__()
        vocab, width, model = config.vocab_size, config.hidden_size, build.within("model")
        rope = build.backend.rope(rope_table(config, config.head_dim, context))
        attend = build.backend.rotary_attention(attention, rope)
        self.embedding = model.embedding("embed_tokens", vocab, width)
        self.blocks = nn.ModuleList(
            Block(config, model.within(f"layers.{i}"), i, attend) for i in range(config.num_hidden_layers)
        )
        self.norm = model.norm("norm", width, config.rms_norm_eps)
        self.head = self.embedding if config.tie_word_embeddings else build.linear(width, {"lm_head": vocab})

    @staticmethod
    def attention_spec(config: Any, page_size: int, context: int) -> AttentionSpec:
        return AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            scale=config.head_dim**-0.5,
            page_size=page_size,
            max_context=context,
            windows=(None,) * config.num_hidden_layers,
        )

    def forward(self, step: StepInputs) -> StepOutputs:
        x, residual, caches = self.embedding.lookup(step.tokens), None, []
        for block in self.blocks:
            x, residual, cache = block(x, residual, step)
            caches.append(cache)
        return StepOutputs(self.norm(x, residual)[0], caches)
