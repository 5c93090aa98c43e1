"""The checks of a tiny model through the whole engine, eagerly and as graphs."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xllm.config import dtype_name
from xllm.conformance.context import CheckContext, require
from xllm.conformance.timing import measure
from xllm.engine.stats import DeviceStats
from xllm.llm import LLM
from xllm.outputs import RequestOutput
from xllm.params import SamplingParams

_VOCAB_SIZE = 263
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
_SETTINGS: dict[str, Any] = {
    "load_format": "dummy",
    "max_seqs_per_batch": 8,
    "max_cache_size": 2**24,
    "enable_prefix_cache": False,
    "enable_self_check": False,  # it would replace what is wrong
    "enable_warm_up": False,
}
_PARAMS = [
    SamplingParams(max_tokens=count, temperature=1, seed=count, logprobs=0, ignore_eos=True)
    for count in (7, 2, 5, 8, 3)
]
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}


def check_model(context: CheckContext) -> None:
    context.begin("eagerly")
    compare_with_reference(context, enable_graph=False)


def check_graphs(context: CheckContext) -> None:
    if "graphs" not in context.backend.served:
        return
    context.case = "replayed with other lengths, pages and padding"
    stats, fallbacks = compare_with_reference(context)
    failed = stats.eager_steps["capture_failed"]
    if stats.eager_steps["unsupported"] or (failed and fallbacks):
        return

    context.begin(context.case)
    require(not failed, "a capture failed")
    require(stats.graph_replays > stats.graph_captures, "no graph was replayed a second time")


def compare_with_reference(context: CheckContext, **settings: Any) -> tuple[DeviceStats, set[str]]:
    """Generate on the backend, and score that on the reference. Returns counts and fallbacks.

    Sequences cross a page's end and finish one by one. A second round takes the first's pages.
    """
    page_size = context.backend.capabilities.page_sizes[0]
    lengths = (page_size - 2, 3, 2 * page_size + 1, 1, 9)
    rounds = [
        [context.data.integers(_VOCAB_SIZE, length).tolist() for length in order]
        for order in (lengths, lengths[::-1])
    ]

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        with (
            LLM(folder, **_plugin_settings(context), **_SETTINGS, **settings) as llm,
            LLM(folder, device="reference", **_SETTINGS) as judge,
        ):
            for prompts in rounds:
                for output in llm.generate(prompts, _PARAMS, use_tqdm=False):
                    _compare(context, output, judge)
            if context.timed:
                context.times = (
                    measure(lambda: llm.generate(rounds[0], _PARAMS, use_tqdm=False)),
                    measure(lambda: judge.generate(rounds[0], _PARAMS, use_tqdm=False)),
                )
            return llm.stats().device, set(llm.backend.fallbacks)


def _plugin_settings(context: CheckContext) -> dict[str, Any]:
    plugin = context.plugin
    return {
        "device": f"{plugin.name}:{context.target.index}",
        "dtype": dtype_name(context.target.dtype),
        "extensions": ",".join(extension.name for extension in plugin.extensions),
        "plugin_options": {each.name: each.options for each in (plugin, *plugin.extensions)},
    }


def _compare(context: CheckContext, output: RequestOutput, judge: LLM) -> None:
    [choice] = output.outputs
    tokens = choice.token_ids
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [scored] = judge.generate(output.prompt_token_ids + tokens, scoring, use_tqdm=False)

    got = _last_logprobs(tokens, choice.logprobs)
    expected = _last_logprobs(tokens, scored.prompt_logprobs)
    tolerance = _TOLERANCE[context.target.dtype]
    context.compare(got - expected, torch.zeros(len(tokens)), tolerance=tolerance, floor=1)


def _last_logprobs(tokens: list[int], entries: Any) -> Tensor:
    pairs = zip(tokens, entries[-len(tokens) :], strict=True)
    return torch.tensor([entry[token].logprob for token, entry in pairs])
