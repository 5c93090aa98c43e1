"""How a checkpoint pools hidden states into one embedding, as sentence-transformers declares it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from xllm.checkpoint.hub import Location, read_json
from xllm.checkpoint.tensor_files import TensorFiles
from xllm.errors import CheckpointError, describe

_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""By the switch that older files have for each, in the order in which their vectors are joined."""
_DECODER_MODES = ("lasttoken", "mean")
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_MODULE_ORDER = re.compile(r"(Transformer )?Pooling (Dense )*(Normalize )?")


class Dense(NamedTuple):
    """A projection of the pooled vector, with weights of its own."""

    location: Location
    path: str
    outputs: int
    has_bias: bool
    activation: str | None

    def read(self, inputs: int) -> tuple[Tensor, Tensor | None]:
        """Its weight and its bias."""
        name = f"{self.path}/model.safetensors"
        self.location.fetch([name])
        path = self.location.folder / name
        if not path.exists():
            hint = "xllm reads weights in safetensors form only"
            raise CheckpointError(f"{self.location.name} lacks {name}; {hint}")

        weight = _tensor(path, "linear.weight", self.outputs, inputs)
        return weight, _tensor(path, "linear.bias", self.outputs) if self.has_bias else None


class Pooling(NamedTuple):
    """Which hidden states make the embedding, and what becomes of it then."""

    modes: tuple[str, ...] = ("lasttoken",)
    """Each gives a vector, and these are joined."""
    normalize: bool = True
    include_prompt: bool = True
    """Whether the tokens of a prompt before the text count."""
    dense: tuple[Dense, ...] = ()

    def width(self, hidden_size: int) -> int:
        return self.dense[-1].outputs if self.dense else hidden_size * len(self.modes)


def declared_pooling(location: Location, *, is_encoder: bool = False) -> Pooling | None:
    """What `modules.json` says, if it has a pooling. A decoder can have only some kinds."""
    listing = location.folder / "modules.json"
    if not listing.exists():
        return None

    try:
        modules = json.loads(listing.read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds == ["Transformer"] or ("Pooling" not in kinds and not is_encoder):
            return None
        _check_modules(listing, kinds, is_encoder)

        paths = [module["path"] for module in modules]
        settings = _module_settings(location, paths[kinds.index("Pooling")])
        pairs = zip(kinds, paths, strict=True)
        pooling = Pooling(
            modes=_modes(settings),
            normalize="Normalize" in kinds,
            include_prompt=settings.get("include_prompt", True),
            dense=tuple(_dense(location, path) for kind, path in pairs if kind == "Dense"),
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"cannot read the pooling that {listing} declares: {describe(error)}"
        ) from error

    _check_modes(pooling.modes, is_encoder)
    return pooling


def _check_modules(listing: Path, kinds: list[str], is_encoder: bool) -> None:
    if not _MODULE_ORDER.fullmatch("".join(f"{kind} " for kind in kinds)):
        raise CheckpointError(
            f"{listing} has the modules {', '.join(kinds)}; "
            "xllm runs Transformer, Pooling, any Dense and Normalize, in this order"
        )
    if "Dense" in kinds and not is_encoder:
        raise CheckpointError(f"{listing} has a Dense module, which xllm runs only in an encoder")


def _check_modes(modes: tuple[str, ...], is_encoder: bool) -> None:
    known = tuple(_MODES.values()) if is_encoder else _DECODER_MODES
    if not modes or not set(modes) <= set(known) or (len(modes) > 1 and not is_encoder):
        raise CheckpointError(
            f"pooling by {' and '.join(modes)} is not supported for this model; "
            f"these are: {', '.join(known)}"
        )


def _module_settings(location: Location, path: str) -> dict[str, Any]:
    location.fetch([f"{path}/config.json"])
    return read_json(location.folder / path / "config.json")


def _modes(settings: dict[str, Any]) -> tuple[str, ...]:
    named = settings.get("pooling_mode")
    if named is not None:
        return (named,) if isinstance(named, str) else tuple(map(str, named))
    switched_on = [mode for key, mode in _MODES.items() if settings.get(f"pooling_mode_{key}")]
    return tuple(switched_on) or ("mean",)


def _dense(location: Location, path: str) -> Dense:
    settings = _module_settings(location, path)
    where = f"the module {path} of {location.name}"
    ends = {settings.get(f"module_{end}_name") for end in ("input", "output")}
    if settings.get("use_residual") or ends - {None, "sentence_embedding"}:
        raise CheckpointError(f"{where} is not a plain projection of the pooled vector")

    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise CheckpointError(f"{where} has the activation {activation}; xllm runs {known}")
    has_bias = settings.get("bias", True)
    return Dense(location, path, int(settings["out_features"]), has_bias, _ACTIVATIONS[activation])


def _tensor(path: Path, name: str, *shape: int) -> Tensor:
    tensor = TensorFiles([path]).read(name)
    if tensor is None or tensor.shape != shape:
        raise CheckpointError(f"{path} lacks a {name} of shape {shape}")
    return tensor
