"""vLLM's flags and `LLM` keywords, in one table that translates them and writes their docs."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from xllm.errors import ConfigError
from xllm.params import NEUTRAL

Settings = dict[str, Any]


class Word(NamedTuple):
    """One of vLLM's settings."""

    name: str
    note: str
    """What it becomes, or what to do instead."""
    convert: Callable[[Any, Settings], Settings]
    """From its value and the other settings to xllm's. It raises `ValueError` to refuse."""
    takes: str = "value"
    """On the command line: a `value`, `several` texts, or nothing if it is a `switch`."""


def _same(name: str, ours: str, takes: str = "value") -> Word:
    return Word(name, f"`{ours}`", lambda value, _: {ours: value}, takes)


def _by_value(name: str, note: str, meanings: Mapping[Any, Settings], takes: str = "value") -> Word:
    """Other values are refused."""

    def convert(value: Any, _: Settings) -> Settings:
        for known, meaning in meanings.items():
            if value == known:
                return meaning
        raise ValueError(note)

    return Word(name, note, convert, takes)


def _needless(why: str, *names: str, takes: str = "value") -> Iterator[Word]:
    return (Word(name, f"No effect: {why}", lambda *_: {}, takes) for name in names)


def _lacking(advice: str, *names: str, neutral: object = None, takes: str = "value") -> list[Word]:
    return [_by_value(name, f"Not supported: {advice}", {neutral: {}}, takes) for name in names]


def _mapping(value: Any, *known: str) -> Settings:
    fields = json.loads(value) if isinstance(value, str) else value
    if not isinstance(fields, Mapping):
        raise ValueError("Must be a JSON object")
    if unknown := fields.keys() - set(known):
        raise ValueError(f"Takes {', '.join(known)}, but not {min(unknown)}")
    return dict(fields)


def _expert_parallel(is_on: Any, settings: Settings) -> Settings:
    return {"ep_size": settings.get("tp_size", 1)} if is_on else {}


def _quantization(method: Any, _: Settings) -> Settings:
    if method == "fp8":
        raise ValueError("Leave it out for an FP8 checkpoint, and use int8 for another")
    return {} if method in _STORED_FORMATS else {"quantization": method}


def _context(length: Any, _: Settings) -> Settings:
    return {} if length in ("auto", -1) else {"max_model_len": length}


def _speculation(value: Any, _: Settings) -> Settings:
    known = "method", "model", "num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"
    given = _mapping(value, *known)
    method = str(given.get("method") or "draft_model")
    if method in ("ngram", "suffix"):
        source = {"speculative_algorithm": "lookup"}
    elif method.endswith("mtp"):
        source = {"speculative_algorithm": "mtp"}
    elif method in ("draft_model", "eagle3") and given.get("model"):
        source = {"draft_model": given["model"]}
    else:
        raise ValueError("Takes the methods ngram and mtp, or eagle3 and draft_model with a model")
    return {**source, "num_speculative_tokens": given.get("num_speculative_tokens")}


def _image_limit(value: Any, _: Settings) -> Settings:
    limits = _mapping(value, "image", "video", "audio")
    return {"limit_image_per_prompt": limits["image"]} if "image" in limits else {}


def _served_names(names: Any, _: Settings) -> Settings:
    return {"model_id": names[0], "model_alias": names[1:]}


def _media_hosts(hosts: Any, _: Settings) -> Settings:
    return {"allowed_image_hosts": ",".join(hosts)}


_STORED_FORMATS = (
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "gguf",
    "mxfp4",
)
_EMBEDDING = {"backend": "embedding"}
_SWITCH = "switch"

ENGINE = (
    _same("tensor_parallel_size", "tp_size"),
    Word("enable_expert_parallel", "`ep_size` equal to `tp_size`", _expert_parallel, _SWITCH),
    _same("gpu_memory_utilization", "max_memory_utilization"),
    _same("kv_cache_memory_bytes", "max_cache_size"),
    _same("max_num_seqs", "max_seqs_per_batch"),
    _same("max_num_batched_tokens", "max_tokens_per_batch"),
    _same("long_prefill_token_threshold", "max_tokens_per_chunk_for_prefill"),
    _same("max_cudagraph_capture_size", "max_tokens_for_graph_mode"),
    _same("enable_prefix_caching", "enable_prefix_cache", _SWITCH),
    _same("async_scheduling", "enable_schedule_overlap", _SWITCH),
    _same("scheduling_policy", "priority_strategy"),
    _same("seed", "random_seed"),
    _by_value(
        "enforce_eager",
        "`enable_graph` off. On the CPU that is only slower",
        {True: {"enable_graph": False}, False: {}},
        _SWITCH,
    ),
    Word("max_model_len", "The same. `auto` and -1 are the default", _context),
    Word(
        "quantization",
        "A quantized checkpoint names its own format, so `awq`, `gptq` and the like have no effect",
        _quantization,
    ),
    Word(
        "speculative_config",
        "`speculative_algorithm`, `draft_model` and `num_speculative_tokens`",
        _speculation,
    ),
    Word("limit_mm_per_prompt", "Its `image` is `limit_image_per_prompt`", _image_limit),
    Word("allowed_media_domains", "`allowed_image_hosts`", _media_hosts, "several"),
    _by_value(
        "language_model_only", "`backend` llm", {True: {"backend": "llm"}, False: {}}, _SWITCH
    ),
    _by_value(
        "runner",
        "The checkpoint decides, so `auto`, `generate` and `pooling` have no effect",
        {"auto": {}, "generate": {}, "pooling": {}},
    ),
    _by_value(
        "convert",
        "`embed` is `backend` embedding. `auto` and `none` have no effect",
        {"auto": {}, "none": {}, "embed": _EMBEDDING},
    ),
    _by_value(
        "task",
        "`embed` is `backend` embedding. `auto`, `generate`, `score` and `classify` have no effect",
        {"auto": {}, "generate": {}, "score": {}, "classify": {}, "embed": _EMBEDDING},
    ),
    _by_value(
        "generation_config",
        "`auto` is the default. `vllm` ignores the checkpoint's sampling defaults",
        {"auto": {}, "vllm": {"override_generation_config": NEUTRAL}},
    ),
    *_needless("a checkpoint's own code is never run", "trust_remote_code", takes=_SWITCH),
    *_needless("sleep is always there", "enable_sleep_mode", takes=_SWITCH),
    *_needless("only `/metrics` has statistics", "disable_log_stats", takes=_SWITCH),
    *_needless("a preempted sequence is computed again", "swap_space"),
    *_needless("a request may ask for 100", "max_logprobs"),
    *_needless("adapters are read from their files", "max_cpu_loras"),
    *_needless(
        "the backend chooses its kernels",
        "compilation_config",
        "attention_backend",
        "optimization_level",
    ),
    *_needless("ranks always use torch.distributed", "disable_custom_all_reduce", takes=_SWITCH),
    *_needless(
        "grammars always run on llguidance", "guided_decoding_backend", "structured_outputs_config"
    ),
    *_lacking("use `tp_size`", "pipeline_parallel_size", neutral=1),
    *_lacking("start a server for each replica, behind a router", "data_parallel_size", neutral=1),
    *_lacking("use `quantization` or `tp_size`", "cpu_offload_gb", neutral=0),
    *_lacking(
        "for several machines, use `nnodes` or torchrun",
        "distributed_executor_backend",
        neutral="mp",
    ),
    *_lacking("use `master_node_addr`, as HOST:PORT", "master_addr", "master_port"),
    *_lacking("use the Transformers files of the model", "tokenizer_mode", neutral="auto"),
    *_lacking("use the Transformers files of the model", "config_format", neutral="auto"),
    *_lacking("download the tokenizer, and give its folder as `tokenizer`", "tokenizer_revision"),
    *_lacking("edit config.json in a local copy of the model", "hf_overrides", "rope_scaling"),
    *_lacking("edit the processor's config in a local copy of the model", "mm_processor_kwargs"),
    *_lacking("edit the pooling module in a local copy of the model", "pooler_config"),
    *_lacking("set `HF_HUB_CACHE`", "download_dir"),
    *_lacking("set `HF_TOKEN`", "hf_token"),
    *_lacking("send images as data URLs", "allowed_local_media_path"),
    *_lacking("each server computes its own prompts", "kv_transfer_config", "kv_events_config"),
    *_lacking("use `logit_bias`, `bad_words` or a grammar", "logits_processors", takes="several"),
)
"""For `LLM`, and for every command that loads a model."""

SERVER = (
    Word("served_model_name", "`model_id`, and `model_alias` for more", _served_names, "several"),
    *_needless("tools and their parser need no flag", "enable_auto_tool_choice", takes=_SWITCH),
    *_needless("usage always has cached tokens", "enable_prompt_tokens_details", takes=_SWITCH),
    *_needless("replies always have `x-request-id`", "enable_request_id_headers", takes=_SWITCH),
    *_needless("the template shows which form it reads", "chat_template_content_format"),
    *_needless("use `--log-level`", "uvicorn_log_level"),
    *_needless(
        "each request has one log line, without its prompt",
        "disable_log_requests",
        "enable_log_requests",
        "disable_uvicorn_access_log",
        takes=_SWITCH,
    ),
    *_needless("`--allowed-origins` allows any", "allowed_methods", "allowed_headers"),
    *_lacking("send the key in a header", "allow_credentials", neutral=False, takes=_SWITCH),
    *_lacking("send `chat_template_kwargs` with each request", "default_chat_template_kwargs"),
    *_lacking("put a reverse proxy in front", "ssl_keyfile", "ssl_certfile", "root_path", "uds"),
    *_lacking("start a server for each", "api_server_count", neutral=1),
)
"""For `xllm serve`."""

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
}


def translate(given: Mapping[str, Any], words: tuple[Word, ...] = ENGINE) -> Settings:
    """The settings under xllm's names."""
    settings = dict(given)
    for word in words:
        value = settings.pop(word.name, None)
        if value is None:
            continue
        try:
            ours = word.convert(value, settings)
        except ValueError as error:
            raise ConfigError(f"{word.name}: {error}".replace("`", "")) from None

        for name, meaning in ours.items():
            if meaning is not None and settings.setdefault(name, meaning) != meaning:
                raise ConfigError(f"{word.name} and {name} contradict each other; give one")
    return settings


def as_markdown(words: tuple[Word, ...]) -> str:
    """The rows of the docs' table. Words with the same note share one."""
    by_note: dict[str, list[str]] = {}
    for word in words:
        by_note.setdefault(word.note, []).append(f"`--{word.name.replace('_', '-')}`")
    return "".join(f"| {', '.join(flags)} | {note} |\n" for note, flags in by_note.items())
