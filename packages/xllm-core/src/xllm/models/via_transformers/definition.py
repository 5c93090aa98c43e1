"""A checkpoint's model class in Transformers, and the loading of its weights into that."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.tensor_files import TensorFiles, weight_files
from xllm.errors import CheckpointError, describe

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_UNMODIFIED = {"attn_implementation": "eager", "experts_implementation": "eager"}
_LOADING = threading.Lock()  # Transformers changes torch's defaults while it builds a model


class Unsupported(Exception):
    """Why a model cannot run through Transformers."""


class Definition:
    """The causal language model that Transformers has for a checkpoint. It is never remote code.

    Making one fetches no weights, and refuses what the config alone rules out.
    """

    def __init__(self, checkpoint: CheckpointConfig, *, has_head: bool) -> None:
        self.checkpoint = checkpoint
        self.has_head = has_head
        self.model_type = str(checkpoint.settings.get("model_type"))
        with self.refusing():
            self._check_type()
            self._check_config()

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Any failure within Transformers' code becomes a refusal that names the type."""
        start = (
            f"{self.checkpoint.name} has model_type {self.model_type!r}, "
            "which xllm cannot run through Transformers"
        )
        try:
            yield
        except Unsupported as reason:
            raise CheckpointError(f"{start}: {reason}") from None
        except torch.OutOfMemoryError:
            raise
        except (ArithmeticError, AssertionError, AttributeError, ImportError, LookupError,
                RuntimeError, TypeError, ValueError) as error:  # fmt: skip
            raise CheckpointError(f"{start}: its code fails with {describe(error)}") from error

    def load(self, *, dummy: bool) -> Any:
        """The unmodified model on the host. Where possible its weights stay mapped files."""
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(self.checkpoint.config)]
        config = self.checkpoint.config
        if model_class.config_class is type(self.checkpoint.text_config):
            config = self.checkpoint.text_config
        config = copy.deepcopy(config)

        if dummy:
            with _LOADING, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model = model_class._from_config(config, **_UNMODIFIED)
        else:
            model = self._from_files(model_class, config)
        return model.eval().requires_grad_(False)

    def _from_files(self, model_class: Any, config: Any) -> Any:
        """Transformers gets the tensors and no path, so it reads nothing else of the checkpoint."""
        checkpoint = self.checkpoint
        paths = weight_files(checkpoint.base, checkpoint.settings.get("transformers_weights"))
        tensors = {name: entry.read() for name, entry in TensorFiles(paths).entries.items()}
        largest = max(tensors.values(), key=torch.numel, default=torch.empty(0))
        with _LOADING, _quietly():
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=largest.dtype,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_UNMODIFIED,
            )

        for name, stored, implied in report["mismatched_keys"]:
            raise CheckpointError(
                f"{name} in {checkpoint.name} has shape {tuple(stored)}, "
                f"but config.json implies {tuple(implied)}"
            )
        for name in sorted(report["missing_keys"]):
            if self.has_head or name.startswith(f"{model.base_model_prefix}."):
                raise CheckpointError(f"{checkpoint.name} lacks the tensor {name}")
        return model

    def _check_type(self) -> None:
        if self.model_type not in CONFIG_MAPPING:
            raise Unsupported(
                "the installed Transformers does not have it, and a checkpoint's own code is "
                "never run"
            )
        config_class = CONFIG_MAPPING[self.model_type]
        if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Unsupported("it is not a causal language model")
        if not MODEL_FOR_CAUSAL_LM_MAPPING[config_class]._can_set_attn_implementation():
            raise Unsupported("its attention does not go through the attention interface")

    def _check_config(self) -> None:
        checkpoint = self.checkpoint
        if checkpoint.scheme:
            raise Unsupported("its weights are quantized; use the plain ones, with quantization")
        if checkpoint.adapter:
            raise Unsupported("it is an adapter; merge it into its base model first")
        if checkpoint.config.is_encoder_decoder:
            raise Unsupported("it has an encoder")

        config = checkpoint.text_config
        if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise Unsupported(f"it has layers of the type {', '.join(sorted(unknown))}")
        for size in ("vocab_size", "hidden_size", "max_position_embeddings"):
            if getattr(config, size, 0) <= 0:
                raise Unsupported(f"its config has no {size}")


@contextmanager
def _quietly() -> Iterator[None]:
    """Without Transformers' progress bar and its report of the load."""
    had_bar = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
