"""The engine's settings: the keywords of `LLM`, from which the command line makes its flags."""

import json
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import Attribute, evolve, field, frozen

from xllm.checks import FLAG, TEXT, Check, integer, number, one_of, parse_size
from xllm.errors import ConfigError, RequestError
from xllm.params import NEUTRAL, SamplingParams

TORCH_ENVIRONMENT = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # one broken vendor runtime would break `import torch`
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or a lost rank fills the log with stack traces
}
"""Defaults for the processes that are xllm's own."""

_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}

_MODEL_KIND = Check(
    "the model's kind (llm, vlm or embedding; hardware is chosen with --device)",
    lambda kind: kind in ("llm", "vlm", "embedding"),
)
_PLUGIN_OPTIONS = Check(
    'a JSON object with an object for each plugin, such as {"cpu": {"threads": 4}}',
    lambda options: (
        isinstance(options, dict) and all(isinstance(own, dict) for own in options.values())
    ),
)
_SAMPLING_DEFAULTS = Check(
    f"a JSON object with some of {', '.join(NEUTRAL)}",
    lambda defaults: isinstance(defaults, dict) and defaults.keys() <= NEUTRAL.keys(),
)
_LORA_MODULES = Check(
    "a list of NAME=PATH with different names",
    lambda modules: (
        all(re.fullmatch("[^=]+=.+", each) for each in modules)
        and len({each.partition("=")[0] for each in modules}) == len(modules)
    ),
)


def setting(default: object, check: Check, doc: str, **options: Any) -> Any:
    """A validated field. `doc` is its text in `--help`."""

    def validate(config: object, attribute: "Attribute[Any]", value: object) -> None:
        if problem := (check.or_none() if default is None else check).problem(value):
            raise ConfigError(f"{attribute.name} {problem}")

    return field(default=default, validator=validate, metadata={"help": doc}, **options)


def _size_setting(default: object, check: Check, doc: str) -> Any:
    """Also takes text such as `4k` or `2GiB`."""
    return setting(default, check, doc, converter=parse_size)


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _unset_if_empty(value: object) -> object:
    return None if value == "" else value


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else _unset_if_empty(value)


def _unset_if_negative(value: object) -> object:
    return None if isinstance(value, int) and value < 0 else value


def _lora_modules(given: Any) -> tuple[str, ...]:
    """From a mapping of names to paths, or from words: `NAME=PATH`, or JSON with both."""
    if isinstance(given, Mapping):
        return tuple(f"{name}={os.fspath(path)}" for name, path in given.items())

    modules = []
    for word in map(str, given if isinstance(given, list | tuple) else [given]):
        try:
            modules.append("{name}={path}".format_map(json.loads(word)))
        except (ValueError, KeyError, TypeError):
            modules.append(word)
    return tuple(modules)


def _as_json_data(name: str, value: Any) -> object:
    """A copy as other ranks will get it, from a mapping or from JSON text."""
    try:
        return json.loads(value if isinstance(value, str) else json.dumps(value, default=dict))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} is not JSON: {error}") from None


@frozen(kw_only=True)
class EngineConfig:
    """Everything that can be set about an engine. `None` leaves it to the model or the backend."""

    model: str
    """A name on the Hugging Face hub, a folder, a GGUF file, or `REPO:TAG` for one on the hub."""
    revision: str | None = setting(
        None, TEXT, "a branch, tag or commit of the model on the hub (default: main)"
    )
    chat_template: str | None = setting(
        None,
        TEXT,
        "a Jinja chat template, or a file with one (default: the tokenizer's)",
        converter=_path,
    )
    tokenizer: str | None = setting(
        None,
        TEXT,
        "a hub name or a folder with the tokenizer and chat template (default: the model's)",
        converter=_path,
    )
    backend: str | None = setting(
        None,
        _MODEL_KIND,
        "model kind: llm, vlm or embedding (default: from the checkpoint)",
        converter=_unset_if_empty,
    )

    # Devices and parallelism
    device: str | None = setting(
        None, TEXT, "NAME[:INDEX] of a backend (default: XLLM_DEVICE, or the best there is)"
    )
    extensions: str = setting(
        "",
        TEXT,
        "plugin extensions to add, with commas between them; -NAME leaves an automatic one out",
    )
    plugin_options: Mapping[str, Mapping[str, Any]] = setting(
        {},
        _PLUGIN_OPTIONS,
        "options for each plugin, as a JSON object of objects",
        converter=partial(_as_json_data, "plugin_options"),
        hash=False,
    )
    engine_mode: str | None = setting(
        None,
        one_of("thread", "process", "auto"),
        "where the engine runs: thread, process, or auto, which is a process on accelerators "
        "(default: auto in xllm serve, otherwise thread)",
    )
    batch_invariant: bool = setting(
        False,
        FLAG,
        "same request, same answer: a seeded request gets the same bits in any batch, or start-up "
        "is refused (the cpu backend does this unasked)",
    )
    enable_self_check: bool = setting(
        True, FLAG, "check the backend's ops and graphs against the reference on their first use"
    )
    enable_warm_up: bool | None = setting(
        None,
        FLAG,
        "capture the usual graphs and compile kernels before serving (default: on accelerators)",
    )
    tp_size: int = setting(
        1, integer(1, 1024), "tensor parallelism: devices that share the model, from --device on"
    )
    ep_size: int = setting(
        1,
        integer(1),
        "expert parallelism: groups of devices that split the experts; it must divide tp_size",
    )
    nnodes: int = setting(
        1, integer(1), "machines, each with an equal share of the tp_size devices"
    )
    node_rank: int = setting(0, integer(0), "this machine's number; 0 serves")
    master_node_addr: str | None = setting(
        None, TEXT, "HOST:PORT of the rendezvous on machine 0 (default: 127.0.0.1:19888)"
    )
    rank_timeout: float = setting(
        30.0, number(1, 1e6), "seconds without a heartbeat before a rank counts as lost"
    )

    # Weights
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "data type of the weights and the KV cache: auto, float32, bfloat16 or float16",
        converter=dtype_name,
    )
    kv_cache_dtype: str = setting(
        "auto",
        one_of("auto", "int8"),
        "data type of the KV cache: auto, which follows dtype, or int8 for about half the memory",
        converter=dtype_name,
    )
    quantization: str | None = setting(
        None,
        one_of("int8", "int4"),
        "int8 or int4: quantize the weights as they load",
        converter=_unset_if_empty,
    )
    model_impl: str = setting(
        "auto",
        one_of("auto", "native", "transformers"),
        "whose model definition runs: native, transformers, or auto for native if there is one",
    )
    load_format: str = setting(
        "auto",
        one_of("auto", "safetensors", "dummy"),
        "auto, safetensors, or dummy for random weights from a config.json alone",
    )

    # LoRA adapters beside the base model
    enable_lora: bool = setting(
        False, FLAG, "serve LoRA adapters beside the model; lora_modules turns it on"
    )
    lora_modules: tuple[str, ...] = setting(
        (),
        _LORA_MODULES,
        "PEFT adapters as NAME=PATH, with a folder or a hub name; requests choose one as the model",
        converter=_lora_modules,
    )
    max_loras: int = setting(
        8, integer(1, 1024), "adapters that can be loaded at once, if lora_modules has no more"
    )
    max_lora_rank: int | None = setting(
        None,
        integer(1, 4096),
        "largest rank of an adapter (default: the largest in lora_modules, and at least 32)",
    )

    # The KV cache
    max_model_len: int | None = _size_setting(
        None, integer(1), "context length, prompt and output together (default: the model's)"
    )
    max_memory_utilization: float | None = setting(
        None,
        number(0, 1, above=True),
        "share of the device's free memory for weights and the KV cache (default: all that a "
        "profiling step leaves, or 0.8 where there is none, as on the CPU)",
    )
    memory_reserve: int | None = _size_setting(
        None,
        integer(0),
        "bytes of device memory that the KV cache leaves free (default: after a profiling step "
        "512 MiB, or 2 GiB for a vision model)",
    )
    max_cache_size: int = _size_setting(
        0, integer(0), "bytes of KV cache; 0 sizes it from free memory"
    )
    cache_share: float | None = setting(
        None,
        number(0, 1, above=True),
        "share of the memory beside the weights that the KV cache may take (default: all, or an "
        "equal part for each model of a server)",
    )
    block_size: int | None = setting(
        None, integer(1), "tokens in a KV page (default: the backend's choice)"
    )
    enable_prefix_cache: bool = setting(
        True, FLAG, "prefix caching: reuse the KV pages of prompts that start alike"
    )

    # Scheduling
    max_tokens_per_batch: int | None = _size_setting(
        None, integer(1), "token budget of a step (default: the backend's choice)"
    )
    max_seqs_per_batch: int = setting(1024, integer(1), "most sequences that run at once")
    enable_chunked_prefill: bool = setting(
        True, FLAG, "chunked prefill: split long prompts over several steps"
    )
    max_tokens_per_chunk_for_prefill: int | None = setting(
        None,
        integer(1),
        "tokens of one prompt in a step (default, or if negative: max_tokens_per_batch)",
        converter=_unset_if_negative,
    )
    max_prefill_tokens_beside_decode: int | None = setting(
        None,
        integer(1),
        "prefill tokens in a step while replies stream, and likewise decode tokens of bulk "
        "requests (default: an eighth of a step, at least 64)",
    )
    priority_strategy: str = setting(
        "fcfs",
        one_of("fcfs", "priority", "deadline"),
        "the order within a priority: fcfs, or deadline to heed ttft_slo_ms, tpot_slo_ms and "
        "ttlt_slo_ms; priority is the same as fcfs",
    )
    enable_schedule_overlap: bool | None = setting(
        None, FLAG, "schedule the next step while one runs (default: on asynchronous devices)"
    )
    enable_graph: bool = setting(True, FLAG, "capture steps as graphs and replay them")
    max_tokens_for_graph_mode: int = setting(
        2048, integer(0), "steps with more tokens run eagerly; 0 is no limit"
    )
    max_graph_memory: int | None = _size_setting(
        None,
        integer(1),
        "bytes of an accelerator's memory for graphs, beyond which new buckets run eagerly "
        "(default: 1/32 of it, at most 2 GiB)",
    )

    # Speculative decoding
    speculative_algorithm: str = setting(
        "auto",
        one_of("auto", "lookup", "quantized", "mtp"),
        "source of draft tokens: lookup (n-grams of the text so far), quantized (a copy of the "
        "model), mtp (its multi-token prediction layer), or auto",
    )
    draft_model: str | None = setting(
        None,
        TEXT,
        "a smaller model with the same tokenizer, or an EAGLE-3 head, for speculative decoding",
        converter=_path,
    )
    num_speculative_tokens: int | None = setting(
        None,
        integer(0, 64),
        "most draft tokens in a step; 0 turns speculative decoding off (default: 7 where it is on)",
    )
    enable_adaptive_speculation: bool = setting(
        True, FLAG, "use only as many draft tokens as measure faster"
    )

    # Requests and replies
    random_seed: int | None = setting(
        None,
        integer(0),
        "seeds the requests that bring no seed, in order of arrival "
        "(default, or if negative: random)",
        converter=_unset_if_negative,
    )
    override_generation_config: Mapping[str, Any] = setting(
        {},
        _SAMPLING_DEFAULTS,
        'sampling defaults in the place of the checkpoint\'s, such as {"temperature": 0.5}',
        converter=partial(_as_json_data, "override_generation_config"),
        hash=False,
    )
    tool_call_parser: str = setting(
        "auto",
        TEXT,
        "the model's tool call format: auto, hermes, qwen3_coder, glm45, llama3, mistral, "
        "deepseek, granite or phi4_mini_json",
    )
    reasoning_parser: str = setting(
        "auto", TEXT, "how the model marks its reasoning: auto, think, mistral or none"
    )
    limit_image_per_prompt: int = setting(8, integer(0), "most images in a conversation")
    max_image_memory: int = _size_setting(
        2**31,
        integer(1),
        "bytes of image features that requests hold; beyond it, images wait to be encoded",
    )
    allowed_image_hosts: str = setting(
        "", TEXT, "hosts to fetch image URLs from, with commas between them"
    )

    def __attrs_post_init__(self) -> None:
        if self.lora_modules:
            object.__setattr__(self, "enable_lora", True)
        if self.tp_size == 1:
            object.__setattr__(self, "tp_size", self.nnodes)
        for name, value in (("ep_size", self.ep_size), ("nnodes", self.nnodes)):
            if self.tp_size % value:
                raise ConfigError(
                    f"{name} is {value}, which does not divide tp_size {self.tp_size}"
                )
        try:
            SamplingParams(**self.override_generation_config)
        except RequestError as error:
            raise ConfigError(f"override_generation_config: {error}") from None
        if self.node_rank >= self.nnodes:
            raise ConfigError(f"node_rank is {self.node_rank}, but nnodes is {self.nnodes}")
        if self.draft_model and self.speculative_algorithm != "auto":
            raise ConfigError(
                f"draft_model and speculative_algorithm {self.speculative_algorithm} "
                "exclude each other"
            )

    @property
    def lora_paths(self) -> dict[str, str]:
        """`lora_modules`, by name."""
        return dict(each.split("=", 1) for each in self.lora_modules)

    @property
    def lora_slots(self) -> int:
        return max(self.max_loras, len(self.lora_modules))

    @property
    def asks_for_speculation(self) -> bool:
        """Whether a setting turns it on. If none does, the backend may."""
        if self.num_speculative_tokens is not None:
            return self.num_speculative_tokens > 0
        return bool(self.draft_model) or self.speculative_algorithm != "auto"

    def resolved(
        self,
        *,
        context: int,
        usual_context: int,
        page_sizes: tuple[int, ...],
        tokens_per_batch: int,
    ) -> "EngineConfig":
        """These settings, with what was left open taken from the model and the backend."""
        if (self.max_model_len or 0) > context:
            raise ConfigError(
                f"max_model_len is {self.max_model_len}, "
                f"but the model's context is {context} tokens"
            )
        if self.block_size not in (None, *page_sizes):
            raise ConfigError(
                f"block_size is {self.block_size}, but this backend takes {list(page_sizes)}"
            )

        budget = self.max_tokens_per_batch or tokens_per_batch
        beside_decode = self.max_prefill_tokens_beside_decode or max(budget // 8, 64)
        return evolve(
            self,
            max_model_len=self.max_model_len or usual_context,
            block_size=self.block_size or page_sizes[0],
            max_tokens_per_batch=budget,
            max_tokens_per_chunk_for_prefill=self.max_tokens_per_chunk_for_prefill or budget,
            max_prefill_tokens_beside_decode=beside_decode,
        )
