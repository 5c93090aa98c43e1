"""A tiny model through the whole engine, eagerly and as graphs."""

import json
import tempfile
import time
from pathlib import Path

import torch

from xllm.config import dtype_name
from xllm.conformance.context import CheckContext, require
from xllm.engine.stats import DeviceStats
from xllm.llm import LLM
from xllm.outputs import RequestOutput
from xllm.params import SamplingParams

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 263,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}


def check_model(trial: CheckContext) -> None:
    trial.case, trial.accepted = "eagerly", 1
    _generate(trial, enable_graph=False)


def check_graphs(trial: CheckContext) -> None:
    trial.case = "replayed with other lengths, pages and padding"
    stats, fallbacks = _generate(trial, enable_graph=True)
    if stats.eager_steps["unsupported"] or (stats.eager_steps["capture_failed"] and fallbacks):
        trial.declined.append("this model")
        return
    trial.accepted = 1
    require(not stats.eager_steps["capture_failed"], "a capture failed")
    require(stats.graph_replays > stats.graph_captures, "no graph was replayed a second time")


def _generate(trial: CheckContext, *, enable_graph: bool) -> tuple[DeviceStats, set[str]]:
    """Sequences cross a page's end and finish one by one; a second round takes the pages of the first."""
    page = trial.backend.capabilities.page_sizes[0]
    lengths, counts = (page - 2, 3, 2 * page + 1, 1, 9), (7, 2, 5, 8, 3)
    rounds = [
        [trial.integers(263, length).tolist() for length in order]
        for order in (lengths, lengths[::-1])
    ]
    params = [
        SamplingParams(max_tokens=n, temperature=1, seed=n, logprobs=0, ignore_eos=True)
        for n in counts
    ]
    settings = {"load_format": "dummy", "max_seqs_per_batch": 8, "enable_prefix_cache": False}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        device, dtype = f"{trial.plugin.name}:{trial.target.index}", dtype_name(trial.target.dtype)
        with (
            LLM(folder, device=device, dtype=dtype, enable_graph=enable_graph, **settings) as llm,
            LLM(folder, device="reference", **settings) as judge,
        ):
            for prompts in rounds:
                for output in llm.generate(prompts, params, use_tqdm=False):
                    _compare(trial, output, judge)
            if trial.timed:
                trial.speedup = _seconds(judge, rounds[0], params) / _seconds(
                    llm, rounds[0], params
                )
            return llm.stats().device, llm.backend.fallbacks


def _compare(trial: CheckContext, output: RequestOutput, judge: LLM) -> None:
    tokens, logprobs = output.outputs[0].token_ids, output.outputs[0].logprobs or []
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [scored] = judge.generate(output.prompt_token_ids + tokens, scoring, use_tqdm=False)
    got, expected = (
        torch.tensor(
            [(entry or {})[token].logprob for token, entry in zip(tokens, entries, strict=True)]
        )
        for entries in (logprobs, (scored.prompt_logprobs or [])[-len(tokens) :])
    )
    trial.compare(
        got - expected, torch.zeros(len(tokens)), tolerance=_TOLERANCE[trial.target.dtype], floor=1
    )


def _seconds(llm: LLM, prompts: list[list[int]], params: list[SamplingParams]) -> float:
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started
