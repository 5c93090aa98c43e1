"""Nemotron-H, in which each layer is only one of Mamba-2, attention, an MLP or experts."""

from typing import Any

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.backend.ops.scan import ScanSpec
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.experts import Mixture
from xllm.models.layers.mamba import MambaSpec
from xllm.models.layers.mlp import SquaredReluMlp
from xllm.models.layers.recurrent import ScanState, require_activation
from xllm.models.spec import Design, LayerSpec, Norms, layer_type_of, usual_layer

_NAME = "mixer"  # of whatever a layer is


def nemotron_h(config: Any) -> Design:
    require_activation(config.model_type, config.mamba_hidden_act, "silu", "swish")
    require_activation(config.model_type, config.mlp_hidden_act, "relu2")
    return evolve(
        llama(config),
        layer=_layer,
        qkv_bias=False,
        out_bias=False,
        norms=Norms("norm", before_mlp="norm", final="norm_f"),
        norm_eps=config.layer_norm_epsilon,
    )


def _layer(design: Design, index: int) -> LayerSpec:
    config = design.config
    match layer_type_of(config, index, "linear_attention", "full_attention", "mlp", "moe"):
        case "linear_attention":
            return _mamba(config).layer(_NAME, mlp=None)
        case "full_attention":
            return evolve(usual_layer(design, index), mlp=None, rope=None, mixer_name=_NAME)
        case "mlp":
            return LayerSpec(mixer=None, mlp=_mlp, cache=None, rope=None)
        case _:
            return LayerSpec(mixer=None, mlp=_Experts, cache=None, rope=None)


def _mamba(config: Any) -> MambaSpec:
    least_step, most_step = config.time_step_limit
    scan = ScanSpec(
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        delta_rule=False,
        step_limits=(least_step, most_step),
    )
    return MambaSpec(
        state=ScanState(scan, taps=config.conv_kernel),
        conv_bias=config.use_conv_bias,
        projection_bias=config.use_bias,
        norm_eps=config.layer_norm_epsilon,
    )


def _mlp(design: Design, build: Builder, layer: int) -> nn.Module:
    return SquaredReluMlp(design, build.within(_NAME), design.config.intermediate_size)


class _Experts(nn.Module):
    """Routed experts, which may work in a narrower latent space, and a shared one."""

    def __init__(self, design: Design, build: Builder, layer: int) -> None:
        super().__init__()
        config = design.config
        build = build.within(_NAME)
        width = config.hidden_size
        latent_size = config.moe_latent_size
        router = RouterSpec(
            experts=config.n_routed_experts,
            chosen=config.num_experts_per_tok,
            scoring="sigmoid",
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            chosen_groups=config.topk_group,
            group_judges=2,
        )
        self.routed = Mixture(
            design,
            build,
            router,
            config.moe_intermediate_size,
            bias="gate.e_score_correction_bias",
            squared_relu=True,
            latent_size=latent_size,
        )
        shared_size = config.moe_shared_expert_intermediate_size
        self.shared = SquaredReluMlp(design, build.within("shared_experts"), shared_size)

        self.is_latent = bool(latent_size)
        if latent_size:
            bias = design.mlp_bias
            self.into_latent = build.linear(width, {"fc1_latent_proj": latent_size}, bias=bias)
            self.out_of_latent = build.linear(latent_size, {"fc2_latent_proj": width}, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_latent:
            routed = self.out_of_latent(self.routed(x, latent=self.into_latent(x)))
        else:
            routed = self.routed(x)
        mixed: Tensor = routed + self.shared(x)
        return mixed
