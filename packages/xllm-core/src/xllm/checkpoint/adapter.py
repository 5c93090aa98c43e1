"""A PEFT adapter: its settings, and what it changes in each tensor of its base model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from xllm.checkpoint.hub import Location, read_json
from xllm.checkpoint.names import EMBEDDING, HEAD, StackedExpert, tensor_key
from xllm.checkpoint.tensor_files import Entry, TensorFiles, hash_of
from xllm.errors import CheckpointError, describe

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"

_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# The others, such as PiSSA, alter the base's weights too, and do not save what they did.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_SCALING_SETTINGS = ("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora")

_LORA_TENSOR = re.compile(r"(.+?)\.(lora_.+)")
_LORA_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_STACK = re.compile(r"\.experts\.(weight|gate_up_proj|down_proj)$")
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")


@frozen(eq=False)
class Lora:
    """The low-rank update of one matrix: `scale * b @ a`, and for DoRA each row's new length."""

    a: Tensor
    b: Tensor
    scale: float
    magnitude: Tensor | None = None
    transposed: bool = False
    """An embedding's update is stored as that of a projection from one-hot tokens."""

    def merge(self, weight: Tensor) -> Tensor:
        """The updated weight, in float32."""
        merged = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        matrix = merged.T if self.transposed else merged.flatten(1)
        matrix.addmm_(self.b.float().flatten(1), self.a.float().flatten(1), alpha=self.scale)
        if self.magnitude is not None:
            lengths = matrix.norm(dim=1, keepdim=True)
            matrix *= self.magnitude.float().reshape(-1, 1) / lengths
        return merged


class Adapter:
    """A LoRA adapter. Making one refuses the variants that xllm cannot merge."""

    def __init__(self, location: Location) -> None:
        self.name = location.name
        self._settings = read_json(location.folder / ADAPTER_CONFIG)
        self._check_settings()
        self.base_name: str | None = self._settings.get("base_model_name_or_path")
        self.base_revision: str | None = self._settings.get("revision")
        self.classifies = self._settings.get("task_type") == "SEQ_CLS"

        location.fetch([_ADAPTER_WEIGHTS])
        if not (location.folder / _ADAPTER_WEIGHTS).exists():
            raise CheckpointError(
                f"{self.name} has {ADAPTER_CONFIG} but lacks {_ADAPTER_WEIGHTS}; "
                "xllm reads weights in safetensors form only"
            )
        self._files = TensorFiles([location.folder / _ADAPTER_WEIGHTS])

        self._saved: dict[str, Entry] = {}
        """The tensors that are stored whole, by the key of the one that each replaces."""
        self._modules: dict[str, dict[str, Entry]] = defaultdict(dict)
        """The LoRA tensors by role, of each module as PEFT names it."""
        for name, entry in self._files.entries.items():
            self._add(name.removeprefix("base_model.model."), entry)

        self._by_key: dict[str, list[str]] = defaultdict(list)
        for module, tensors in self._modules.items():
            self._check_module(module, tensors)
            self._by_key[_key_of(f"{module}.weight")].append(module)

    @property
    def changed_keys(self) -> Iterator[str]:
        """The tensors that it changes. A stack of experts goes by its first matrix."""
        for key in [*self._saved, *self._by_key]:
            yield _STACK.sub(".experts.0.down_proj.weight", key)
        for key, modules in self._by_key.items():
            if "bias" in self._modules[modules[0]]:
                yield key.removesuffix("weight") + "bias"

    @property
    def vocab_size(self) -> int | None:
        """The size of the vocabulary that it was trained with, if one of its tensors shows it."""
        for key in (EMBEDDING, HEAD):
            if key in self._saved:
                return self._saved[key].shape[0]
            if key in self._by_key:
                tensors = self._modules[self._by_key[key][0]]
                return tensors["a"].shape[1] if key == EMBEDDING else tensors["b"].shape[0]
        return None

    @property
    def rank(self) -> int:
        """The largest of any module."""
        return max((tensors["a"].shape[0] for tensors in self._modules.values()), default=0)

    def low_rank_updates(self, base_files: Callable[[], TensorFiles]) -> dict[str, Lora]:
        """By the key of each matrix, to apply beside the base. Refuses one that does more."""
        if self._settings.get("use_dora"):
            raise only_merged(self.name, "uses DoRA (use_dora)")
        if any("bias" in tensors for tensors in self._modules.values()):
            raise only_merged(self.name, "uses lora_bias")
        if any(_STACK.search(key) or StackedExpert.of(key) for key in self._by_key):
            raise only_merged(self.name, "changes the experts")

        for key, saved in self._saved.items():  # PEFT saves a table that it adapts, unchanged
            entries = base_files().entries
            original = entries.get(key) or (entries.get(EMBEDDING) if key == HEAD else None)
            if original is None or not saved.equals(original):
                raise only_merged(self.name, f"replaces {key} (modules_to_save, or bias)")
        return {key: self._lora(module) for key, [module, *_] in self._by_key.items()}

    def digest(self, *, sampled: bool = False) -> str:
        """A hash of its tensors, and of the settings that scale them."""
        scaling = [self._settings.get(name) for name in _SCALING_SETTINGS]
        return hash_of(self._files.digest(sampled=sampled), scaling)

    def replacement(self, key: str, *, tied: bool = False) -> Entry | None:
        """The tensor that replaces the base's. `tied` says that the base has one table."""
        if key in self._saved or not tied or key not in (EMBEDDING, HEAD):
            return self._saved.get(key)

        # PEFT loads a saved table into the shared one, unless it trained a copy of it.
        other = HEAD if key == EMBEDDING else EMBEDDING
        copied = self._settings.get("modules_to_save") or ()
        is_copy = any(_key_of(f"{module}.weight") == other for module in copied)
        if is_copy and not self._settings.get("ensure_weight_tying"):
            return None
        return self._saved.get(other)

    def updates(self, key: str) -> bool:
        """Whether `merge` may change this tensor."""
        expert = StackedExpert.of(key)
        if expert and self._stacked_modules(expert.stack):
            return True
        if key.endswith(".bias"):
            modules = self._by_key.get(key.removesuffix("bias") + "weight", ())
            return any("bias" in self._modules[module] for module in modules)
        return key in self._by_key or bool(self._stacked_modules(key))

    def merge(self, key: str, tensor: Tensor) -> Tensor:
        """The tensor with its LoRA update added. Only for a key that the adapter `updates`."""
        try:
            return self._merge(key, tensor)
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"the adapter {self.name} does not fit {key} of its base model: {describe(error)}"
            ) from error

    def _merge(self, key: str, tensor: Tensor) -> Tensor:
        if key.endswith(".bias"):
            module = self._by_key[key.removesuffix("bias") + "weight"][0]
            return tensor.float() + self._modules[module]["bias"].read() * self._scale(module)
        if key in self._by_key:
            return self._lora(self._by_key[key][0]).merge(tensor)
        if expert := StackedExpert.of(key):
            return self._merge_expert(expert, tensor)

        lora = self._stacked_lora(key, *tensor.shape[1:])
        if lora is None:
            return tensor
        return tensor.float().baddbmm(lora.b.float(), lora.a.float(), alpha=lora.scale)

    def _merge_expert(self, expert: StackedExpert, matrix: Tensor) -> Tensor:
        rows, columns = matrix.shape
        stacked_rows = rows if expert.projection == "down" else 2 * rows
        lora = self._stacked_lora(expert.stack, stacked_rows, columns)
        if lora is None:
            return matrix
        return evolve(lora, a=lora.a[expert.expert], b=expert.pick(lora.b)).merge(matrix)

    def _lora(self, module: str) -> Lora:
        tensors = self._modules[module]
        magnitude = tensors.get("magnitude")
        return Lora(
            a=tensors["a"].read(),
            b=tensors["b"].read(),
            scale=self._scale(module),
            magnitude=magnitude.read() if magnitude else None,
            transposed=tensors["a"].name.endswith("lora_embedding_A"),
        )

    def _stacked_modules(self, key: str) -> list[str]:
        experts, _, stack = key.rpartition(".")
        if stack not in ("gate_up_proj", "down_proj"):
            return []
        return self._by_key.get(f"{experts}.weight", [])

    def _stacked_lora(self, key: str, rows: int, columns: int) -> Lora | None:
        """The update of a stack of experts, whose `a` and `b` have the experts on their first axis.

        PEFT names both stacks of a layer after the layer, so their shapes tell them apart.
        """
        stack = key.rpartition(".")[2]
        other_shape = (2 * columns, rows) if stack == "down_proj" else (columns, rows // 2)
        found = None
        for module in self._stacked_modules(key):
            tensors = self._modules[module]
            shape = (tensors["b"].shape[0], tensors["a"].shape[1])
            if shape == (rows, columns):
                found = module
            elif shape != other_shape:
                raise ValueError(f"its update of the experts has the shape {shape}")
        if found is None:
            return None

        parameter = f"{found}.{stack}"
        rank = self._setting_for(parameter, "r", "rank_pattern")
        tensors = self._modules[found]
        a = tensors["a"].read().view(-1, rank, columns)
        b = tensors["b"].read().view(rows, rank, -1).permute(2, 0, 1)
        return Lora(a, b, self._scale(parameter))

    def _scale(self, module: str) -> float:
        rank = self._setting_for(module, "r", "rank_pattern")
        alpha = self._setting_for(module, "lora_alpha", "alpha_pattern")
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))

    def _setting_for(self, module: str, setting: str, exceptions: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, if any does."""
        name = module.replace(".base_layer", "")
        names = (name, f"{name}.weight")  # PEFT adapts a router as a parameter, not as a module
        for pattern, value in (self._settings.get(exceptions) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", each) for each in names):
                return value
        return self._settings.get(setting, 8)  # PEFT's default for both

    def _add(self, name: str, entry: Entry) -> None:
        if _SPARE_COPY.search(name):
            return
        match = _LORA_TENSOR.fullmatch(name)
        if not match:
            self._saved[_key_of(name)] = entry
        elif match[2] in _LORA_ROLES:
            self._modules[match[1]][_LORA_ROLES[match[2]]] = entry
        else:
            raise CheckpointError(f"the adapter {self.name} holds {name}, which xllm cannot merge")

    def _check_settings(self) -> None:
        method = self._settings.get("peft_type")
        if method != "LORA":
            raise CheckpointError(
                f"{self.name} is an adapter of type {method}; xllm merges LORA adapters only"
            )

        unsupported = [name for name in _UNSUPPORTED_SETTINGS if self._settings.get(name)]
        initialization = self._settings.get("init_lora_weights", True)
        if initialization not in _PLAIN_INITIALIZATIONS:
            unsupported.append(f"init_lora_weights={initialization}")
        if unsupported:
            raise CheckpointError(
                f"the adapter {self.name} uses {unsupported[0]}, which xllm cannot merge"
            )

    def _check_module(self, module: str, tensors: dict[str, Entry]) -> None:
        needed = {"a", "b", "magnitude"} if self._settings.get("use_dora") else {"a", "b"}
        if needed != tensors.keys() - {"bias"}:
            raise CheckpointError(
                f"{module} in {self.name} has other tensors than {ADAPTER_CONFIG} implies"
            )

        try:
            self._scale(module)
        except (re.error, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise CheckpointError(
                f"the {ADAPTER_CONFIG} of {self.name} is invalid: {describe(error)}"
            ) from error

        stored_rank = tensors["a"].shape[0]
        rank = self._setting_for(module, "r", "rank_pattern")
        if stored_rank != rank and not _key_of(module).endswith(".experts"):
            raise CheckpointError(
                f"{module} in {self.name} has rank {stored_rank}, but {ADAPTER_CONFIG} says {rank}"
            )


def only_merged(name: str, what_it_does: str) -> CheckpointError:
    """The error for an adapter that cannot run beside its base."""
    return CheckpointError(
        f"the adapter {name} {what_it_does}, so it cannot be served beside its base model; "
        "name it as the model instead, which merges it"
    )


def _key_of(name: str) -> str:
    """PEFT keeps the module that it adapts as `base_layer`."""
    return tensor_key(name.replace(".base_layer", ""))
