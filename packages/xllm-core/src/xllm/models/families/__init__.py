"""The built-in architectures. Each family is its differences from Llama."""

from xllm.models.families import (
    deepseek,
    gemma,
    glm,
    granite,
    idefics,
    lfm,
    llama,
    mixtral,
    nemotron,
    phi,
    qwen,
    qwen_hybrid,
    qwen_vl,
    smollm,
)
from xllm.models.registry import Architecture, hookimpl


@hookimpl
def xllm_architectures() -> list[Architecture]:
    return [
        Architecture("llama", llama.llama),
        Architecture("mistral", llama.llama),
        Architecture("mixtral", mixtral.mixtral),
        Architecture("qwen2", qwen.qwen2),
        Architecture("qwen3", qwen.qwen3),
        Architecture("qwen3_moe", qwen.qwen3_moe),
        Architecture("qwen3_5", qwen_hybrid.qwen3_5),
        Architecture("qwen3_5_text", qwen_hybrid.qwen3_5),
        Architecture("qwen3_5_moe", qwen_hybrid.qwen3_5_moe),
        Architecture("qwen3_5_moe_text", qwen_hybrid.qwen3_5_moe),
        Architecture("qwen3_next", qwen_hybrid.qwen3_next),
        Architecture("smollm3", smollm.smollm3),
        Architecture("gemma2", gemma.gemma2),
        Architecture("gemma3_text", gemma.gemma3),
        Architecture("gemma3", gemma.gemma3),
        Architecture("phi3", phi.phi3),
        Architecture("glm4", glm.glm4),
        Architecture("granite", granite.granite),
        Architecture("granitemoe", granite.granite_moe),
        Architecture("granitemoehybrid", granite.granite_hybrid),
        Architecture("nemotron_h", nemotron.nemotron_h),
        Architecture("lfm2", lfm.lfm2),
        Architecture("deepseek_v2", deepseek.deepseek_v2),
        Architecture("deepseek_v3", deepseek.deepseek_v3),
        Architecture("idefics3", idefics.idefics3, idefics.Idefics3Vision),
        Architecture("qwen2_5_vl", qwen.qwen2, qwen_vl.Qwen25Vision),
        Architecture("qwen3_vl", qwen.qwen3, qwen_vl.Qwen3Vision),
    ]
