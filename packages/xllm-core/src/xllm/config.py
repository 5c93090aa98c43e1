"""The engine's settings. `LLM` takes them as keywords, and the command line makes its flags from them."""

import os
from typing import Any

from attrs import Attribute, evolve, field, frozen

from xllm.checks import FLAG, TEXT, Check, integer, number, one_of
from xllm.errors import ConfigError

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

_KIND = Check(
    "the model's kind (llm, vlm or embedding; hardware is chosen with --device)",
    lambda kind: kind in ("llm", "vlm", "embedding"),
)


def setting(default: object, check: Check, doc: str, **options: Any) -> Any:
    def validate(config: object, attribute: "Attribute[Any]", value: object) -> None:
        if problem := (check.or_none() if default is None else check).problem(value):
            raise ConfigError(f"{attribute.name} {problem}")

    return field(default=default, validator=validate, metadata={"help": doc}, **options)


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _unset_if_empty(value: object) -> object:
    return None if value == "" else value


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else _unset_if_empty(value)


def _unset_if_negative(value: object) -> object:
    return None if isinstance(value, int) and value < 0 else value


@frozen(kw_only=True)
class EngineConfig:
    model: str
    """A name on the Hugging Face hub, or a folder."""
    backend: str | None = setting(
        None,
        _KIND,
        "the model's kind: llm, vlm or embedding (default: from the checkpoint)",
        converter=_unset_if_empty,
    )
    device: str | None = setting(
        None, TEXT, "NAME[:INDEX] of a backend (default: XLLM_DEVICE, or the best there is)"
    )
    tp_size: int = setting(
        1, integer(1, 1024), "devices that share the model, from the one that device names"
    )
    ep_size: int = setting(
        1, integer(1), "sets of those devices among which experts are dealt; it divides tp_size"
    )
    nnodes: int = setting(
        1, integer(1), "machines, each with an equal share of the tp_size devices"
    )
    node_rank: int = setting(0, integer(0), "this machine's number; 0 serves")
    master_node_addr: str | None = setting(
        None, TEXT, "HOST:PORT of machine 0 (default: 127.0.0.1:19888)"
    )
    rank_timeout: float = setting(
        30.0, number(1, 1e6), "seconds of silence before a rank counts as lost"
    )
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "how weights and the KV cache are stored: auto, float32, bfloat16 or float16",
        converter=dtype_name,
    )
    quantization: str | None = setting(
        None,
        one_of("int8", "int4"),
        "int8 or int4: quantize the weights as they load",
        converter=_unset_if_empty,
    )
    load_format: str = setting(
        "auto",
        one_of("auto", "safetensors", "dummy"),
        "dummy makes up weights, and so needs only a config.json",
    )
    max_model_len: int | None = setting(
        None, integer(1), "most tokens in a sequence (default: the model's context)"
    )
    max_memory_utilization: float = setting(
        0.8,
        number(0, 1, above=True),
        "share of the device's free memory for weights and the KV cache",
    )
    max_cache_size: int = setting(0, integer(0), "bytes of KV cache; 0 sizes it from free memory")
    block_size: int | None = setting(
        None, integer(1), "tokens in a KV page (default: the backend's choice)"
    )
    enable_prefix_cache: bool = setting(
        True, FLAG, "reuse the KV pages of prompts that start alike"
    )
    max_tokens_per_batch: int | None = setting(
        None, integer(1), "tokens in a step (default: the backend's choice)"
    )
    max_seqs_per_batch: int = setting(1024, integer(1), "sequences in a step")
    enable_chunked_prefill: bool = setting(True, FLAG, "split long prompts over several steps")
    max_tokens_per_chunk_for_prefill: int | None = setting(
        None,
        integer(1),
        "tokens of one prompt in a step (default, or if negative: max_tokens_per_batch)",
        converter=_unset_if_negative,
    )
    max_prefill_tokens_beside_decode: int | None = setting(
        None,
        integer(1),
        "prompt tokens in a step while replies stream (default: an eighth of a step, at least 64)",
    )
    enable_schedule_overlap: bool | None = setting(
        None, FLAG, "schedule the next step while one runs (default: on asynchronous devices)"
    )
    enable_graph: bool = setting(True, FLAG, "capture steps as graphs and replay them")
    max_tokens_for_graph_mode: int = setting(
        2048, integer(0), "larger steps run eagerly; 0 is no limit"
    )
    speculative_algorithm: str = setting(
        "auto",
        one_of("auto", "lookup", "quantized"),
        "who guesses tokens ahead: lookup in the text so far, a quantized copy of the model, or auto",
    )
    draft_model: str | None = setting(
        None,
        TEXT,
        "a smaller model with the same tokenizer, to guess tokens ahead",
        converter=_path,
    )
    num_speculative_tokens: int | None = setting(
        None,
        integer(0, 64),
        "most tokens to guess in a step; 0 is none (default: 7, if anything guesses)",
    )
    enable_adaptive_speculation: bool = setting(
        True, FLAG, "guess only as many tokens as measure faster"
    )
    random_seed: int | None = setting(
        None,
        integer(0),
        "seeds the requests that bring no seed, in order of arrival (default, or if negative: random)",
        converter=_unset_if_negative,
    )
    tool_call_parser: str = setting(
        "auto",
        TEXT,
        "how the model writes tool calls: auto, hermes, qwen3_coder, glm45, llama3, mistral, "
        "deepseek, granite or phi4_mini_json",
    )
    reasoning_parser: str = setting(
        "auto", TEXT, "how the model marks its reasoning: auto, think, mistral or none"
    )
    limit_image_per_prompt: int = setting(8, integer(0), "most images in a conversation")
    allowed_image_hosts: str = setting(
        "", TEXT, "hosts to fetch image URLs from, with commas between them"
    )

    def __attrs_post_init__(self) -> None:
        if self.tp_size == 1:
            object.__setattr__(self, "tp_size", self.nnodes)
        for name in ("ep_size", "nnodes"):
            if self.tp_size % getattr(self, name):
                raise ConfigError(
                    f"{name} is {getattr(self, name)}, which does not divide tp_size {self.tp_size}"
                )
        if self.node_rank >= self.nnodes:
            raise ConfigError(f"node_rank is {self.node_rank}, but nnodes is {self.nnodes}")
        if self.draft_model and self.speculative_algorithm != "auto":
            raise ConfigError(
                f"draft_model and speculative_algorithm {self.speculative_algorithm} exclude each other"
            )

    def resolved(
        self,
        *,
        context: int,
        usual_context: int,
        page_sizes: tuple[int, ...],
        tokens_per_batch: int,
    ) -> "EngineConfig":
        """With what was left open taken from the model and the backend."""
        if (self.max_model_len or 0) > context:
            raise ConfigError(
                f"max_model_len is {self.max_model_len}, but the model's context is {context} tokens"
            )
        if self.block_size not in (None, *page_sizes):
            raise ConfigError(
                f"block_size is {self.block_size}, but this backend takes {list(page_sizes)}"
            )
        budget = self.max_tokens_per_batch or tokens_per_batch
        return evolve(
            self,
            max_model_len=self.max_model_len or usual_context,
            block_size=self.block_size or page_sizes[0],
            max_tokens_per_batch=budget,
            max_tokens_per_chunk_for_prefill=self.max_tokens_per_chunk_for_prefill or budget,
            max_prefill_tokens_beside_decode=self.max_prefill_tokens_beside_decode
            or max(budget // 8, 64),
        )
