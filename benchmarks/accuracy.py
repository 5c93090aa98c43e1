"""The mean absolute error of logprobs on real text, against Transformers in fp32.

With `--outliers`, also on copies of the model that have activation outliers and compute the same
function. Their factors are powers of two, so Transformers' results do not change.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from harness import MODEL, prose
from xllm import LLM, SamplingParams


def scale_norms(model: PreTrainedModel, channels: slice, exponent: int) -> None:
    """Multiply these channels of every norm by `2**exponent`, and divide the weights they meet."""
    readers = {model.model.norm: [model.lm_head]}
    for layer in model.model.layers:
        attention = layer.self_attn
        readers[layer.input_layernorm] = [attention.q_proj, attention.k_proj, attention.v_proj]
        readers[layer.post_attention_layernorm] = [layer.mlp.gate_proj, layer.mlp.up_proj]

    for norm, projections in readers.items():
        norm.weight[channels] *= 2.0**exponent
        for projection in projections:
            projection.weight[:, channels] /= 2.0**exponent


def scale_neurons(model: PreTrainedModel, channels: slice, exponent: int) -> None:
    """Likewise for neurons of every MLP, whose gates make them massive for some tokens only."""
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[channels] *= 2.0**exponent
        layer.mlp.down_proj.weight[:, channels] /= 2.0**exponent


def scale_heads(model: PreTrainedModel, exponent: int) -> None:
    """Likewise for a channel of each head's values, and for a pair that RoPE turns in its keys."""
    for layer in model.model.layers:
        attention = layer.self_attn
        size = attention.head_dim
        attention.k_proj.weight[7 :: size // 2] *= 2.0**exponent
        attention.q_proj.weight[7 :: size // 2] /= 2.0**exponent
        attention.v_proj.weight[7::size] *= 2.0**exponent
        attention.o_proj.weight[:, 7::size] /= 2.0**exponent


ONE = slice(7, 8)
SEVERAL = slice(7, None, 70)
HALF = slice(0, None, 2)
OUTLIERS: dict[str, Callable[[PreTrainedModel], None]] = {
    "One channel of every norm times 2^13": partial(scale_norms, channels=ONE, exponent=13),
    "One channel times 2^16": partial(scale_norms, channels=ONE, exponent=16),
    "Every 70th channel times 2^16": partial(scale_norms, channels=SEVERAL, exponent=16),
    "Half the channels times 2^5": partial(scale_norms, channels=HALF, exponent=5),
    "One channel divided by 2^16": partial(scale_norms, channels=ONE, exponent=-16),
    "Every 70th MLP neuron times 2^16": partial(scale_neurons, channels=SEVERAL, exponent=16),
    "A channel of each head's keys and values times 2^13": partial(scale_heads, exponent=13),
}


def save_edited(model: str, edit: Callable[[PreTrainedModel], None], folder: str) -> None:
    """Save a copy of a model of Llama's kind, with a head of its own."""
    copy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    copy.config.tie_word_embeddings = False
    copy.lm_head.weight = torch.nn.Parameter(copy.lm_head.weight.clone())
    with torch.no_grad():
        edit(copy)
    copy.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def by_transformers(model: str, tokens: list[int], dtype: torch.dtype) -> torch.Tensor:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.no_grad():
        logits = loaded(torch.tensor([tokens])).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(logits)), tokens[1:]]


def by_xllm(model: str, tokens: list[int], **settings: object) -> torch.Tensor:
    with LLM(model, **settings) as llm:
        [output] = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    entries = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    return torch.tensor([entry[token].logprob for token, entry in entries])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--outliers", action="store_true")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    arguments = parser.parse_args()
    model = arguments.model
    run = partial(by_xllm, quantization=arguments.quantization)

    tokens = AutoTokenizer.from_pretrained(model).encode(prose(random.Random(0), 500))
    expected = by_transformers(model, tokens, torch.float32)

    def report(label: str, logprobs: torch.Tensor) -> None:
        print(f"| {label} | {(logprobs - expected).abs().mean():.2g} |", flush=True)

    for dtype in ("float32", "auto"):
        report(f"xllm, `--dtype {dtype}`", run(model, tokens, dtype=dtype))
    report("xllm, `--kv-cache-dtype int8`", run(model, tokens, kv_cache_dtype="int8"))
    report("Transformers, bfloat16", by_transformers(model, tokens, torch.bfloat16))

    if arguments.outliers:
        for label, edit in OUTLIERS.items():
            with tempfile.TemporaryDirectory() as folder:
                save_edited(model, edit, folder)
                report(label, run(folder, tokens))


if __name__ == "__main__":
    main()
