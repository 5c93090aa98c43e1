"""Replaces the submodules of a model from Transformers by ones that use the backend's ops."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from xllm.backend import Embedding, Router
from xllm.backend.ops.plain_activation import PlainActivationSpec
from xllm.checkpoint.quantize import Matrix
from xllm.checkpoint.weights import Part, Weights
from xllm.models.builder import Builder, Size
from xllm.models.via_transformers import recognition
from xllm.models.via_transformers.modules import (
    Experts,
    RotaryTable,
    RoutedExperts,
    RouterLogits,
    RowNorm,
    RowWise,
    TokenTable,
)
from xllm.models.via_transformers.routing import CHOICE_BIAS, router_spec_of
from xllm.models.via_transformers.survey import Survey, SurveyedLayer

_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj"}


class TakenWeights(Weights):
    """The tensors that were taken out of replaced modules. Each is let go once it has been read."""

    def __init__(self, dtype: torch.dtype, model: Any) -> None:
        super().__init__(dtype)
        self.stored = model.num_parameters()
        head = model.get_output_embeddings()
        self._tied = head is not None and head.weight is model.get_input_embeddings().weight
        self._tensors: dict[str, Tensor] = {}

    @property
    def tied(self) -> bool:
        return self._tied

    def take(self, key: str, module: nn.Module, name: str, *, transposed: bool = False) -> Tensor:
        """Move a module's parameter here, under the key that a builder will ask for."""
        tensor = module.get_parameter(name).data
        setattr(module, name, None)
        self._tensors[key] = tensor.mT if transposed else tensor
        return self._tensors[key]

    def read(self, parts: list[Part], dtype: torch.dtype | None = None) -> Matrix:
        matrix = super().read(parts, dtype)
        for part in parts:
            self._tensors.pop(part.name, None)
        return matrix

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._tensors[name].contiguous()


def can_split_heads(model: Any, layer: SurveyedLayer) -> bool:
    """Whether ranks can share out a layer's heads by their projections alone."""
    module = model.get_submodule(layer.path)
    spec = layer.spec
    plan = model.config.get_text_config().base_model_tp_plan or {}
    ending = f"{layer.path.rpartition('.')[2]}.q_proj"
    if not any(key.endswith(ending) and style == "colwise" for key, style in plan.items()):
        return False

    large = {
        name.partition(".")[0]
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if tensor.shape != (spec.head_size,) or name.startswith(tuple(_PROJECTIONS))
    }
    if large != _PROJECTIONS or spec.sinks:
        return False
    if not all(type(module.get_submodule(name)) is nn.Linear for name in _PROJECTIONS):
        return False

    queries = {module.q_proj.out_features, module.o_proj.in_features}
    keys = {module.k_proj.out_features, module.v_proj.out_features}
    return queries == {spec.heads * spec.head_size} and keys == {spec.kv_heads * spec.head_size}


class Swapper:
    """Changes one model in place."""

    def __init__(
        self,
        model: Any,
        survey: Survey,
        split_layers: list[SurveyedLayer],
        build: Builder,
        weights: TakenWeights,
        max_context: int,
    ) -> None:
        self._model = model
        self._survey = survey
        self._build = build
        self._weights = weights
        self._target = build.backend.target
        self._max_context = max_context
        self._embedding = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._replacements: dict[nn.Module, nn.Module | None] = {}

        self._outputs: dict[str, Size] = {}
        self._inputs: dict[str, Size] = {}
        for path, spec, _ in split_layers:
            heads, kv_heads = build.shard.heads(spec.heads, spec.kv_heads)
            queries = heads * spec.head_size
            keys = kv_heads * spec.head_size
            self._outputs |= {
                f"{path}.q_proj": queries,
                f"{path}.k_proj": keys,
                f"{path}.v_proj": keys,
            }
            self._inputs[f"{path}.o_proj"] = queries

        self.table: Embedding | None = None
        self.idle_parameters = 0

    def swap(self) -> None:
        """Replace what can be replaced, and move the remaining weights to the device."""
        stored_dtype = self._model.dtype
        self._replacements[self._embedding] = self._token_table()
        for experts, router in self._survey.routers.items():
            self._replace_mixture(experts, router)
        self._swap_within(self._model, "")

        for module in self._model.modules():
            if type(module).__module__.startswith(("transformers.", "torch.")):
                self._to_device(module, stored_dtype)

    def _swap_within(self, parent: nn.Module, prefix: str) -> None:
        for name, child in list(parent._modules.items()):
            if child is None:
                continue
            if child not in self._replacements:
                self._replacements[child] = self._replacement(prefix + name, child)
                if self._replacements[child] is None:
                    self._swap_within(child, f"{prefix}{name}.")
            if (replacement := self._replacements[child]) is not None:
                _copy_settings(child, replacement)
                setattr(parent, name, replacement)

    def _replacement(self, path: str, module: nn.Module) -> nn.Module | None:
        called = self._survey.called
        parent = path.rpartition(".")[0]
        if path not in called and isinstance(module, PreTrainedModel):
            is_unused = not any(each.startswith(f"{path}.") for each in called)
            return nn.Module() if is_unused else None  # such as a vision tower
        if path not in called and parent in called:  # which may read its weights directly
            return None

        if recognition.is_linear(module):
            is_plain_head = module is self._head and module.bias is None
            return self._output_head(path, module) if is_plain_head else self._linear(path, module)
        if recognition.is_experts(module):
            return self._experts(path, module)
        if calls := self._survey.rotary_calls.get(path):
            return RotaryTable(self._target, module, calls, self._max_context)
        if isinstance(module, nn.Embedding):
            return self._other_table(path, module)
        if activation := recognition.plain_activation_of(module):
            op = self._build.backend.make(PlainActivationSpec(activation=activation))
            return RowWise(self._target, torch.clone, op)  # which may overwrite its input
        return self._norm(path, module) or self._mlp(path, module)

    def _token_table(self) -> nn.Module | None:
        scale = recognition.embedding_scale_of(self._embedding)
        if scale is None:
            return None
        table = self._weights.take("table.weight", self._embedding, "weight")
        self.table = self._build.embedding("table", *table.shape)
        return TokenTable(self._target, self.table, scale)

    def _other_table(self, path: str, module: nn.Module) -> nn.Module | None:
        """One such as that of learned positions, of which a token reads a single row."""
        scale = recognition.embedding_scale_of(module)
        if scale is None:
            return None
        table = self._weights.take(f"{path}.weight", module, "weight")
        self.idle_parameters += table.numel()
        build = self._build.replicated().unquantized()
        return TokenTable(self._target, build.embedding(path, *table.shape), scale)

    def _output_head(self, path: str, module: nn.Module) -> nn.Module:
        if self._weights.tied and self.table is not None:
            return RowWise(self._target, self.table)
        outputs, inputs = self._take_linear(path, module)
        return RowWise(self._target, self._build.head(path, outputs, inputs))

    def _linear(self, path: str, module: nn.Module) -> nn.Module:
        has_bias = module.bias is not None
        outputs, inputs = self._take_linear(path, module)

        # A router's choices should not suffer from rounding, and it is small.
        siblings = self._model.get_submodule(path.rpartition(".")[0]).children()
        is_router = any(
            isinstance(each, Experts | RoutedExperts) or recognition.is_experts(each)
            for each in siblings
        )
        build = self._build.unquantized() if is_router else self._build
        sizes = {path: self._outputs.get(path, outputs)}
        return RowWise(
            self._target, build.linear(self._inputs.get(path, inputs), sizes, bias=has_bias)
        )

    def _norm(self, path: str, module: nn.Module) -> nn.Module | None:
        found = recognition.norm_of(module)
        if found is None:
            return None
        width = len(self._weights.take(f"{path}.weight", module, "weight"))
        if not found.subtracts_mean:
            return RowNorm(self._target, self._build.norm(path, width, found.eps, found.offset))

        has_bias = getattr(module, "bias", None) is not None
        if has_bias:
            self._weights.take(f"{path}.bias", module, "bias")
        norm = self._build.layer_norm(path, width, found.eps, found.offset, bias=has_bias)
        return RowNorm(self._target, norm)

    def _mlp(self, path: str, module: Any) -> nn.Module | None:
        activation = recognition.gated_activation_of(module)
        if activation is None:
            return None

        has_bias = module.down_proj.bias is not None
        width, inner_size = module.down_proj.weight.shape
        inputs = 0
        for name, child in module.named_children():
            if recognition.is_linear(child):
                _, child_inputs = self._take_linear(f"{path}.{name}", child)
                inputs = inputs if name == "down_proj" else child_inputs

        build = self._build.within(path)
        inner = build.shard.channels(inner_size)
        projections = {"gate_proj": inner, "up_proj": inner}
        if hasattr(module, "gate_up_proj"):
            projections = {"gate_up_proj": inner + inner}
        return RowWise(
            self._target,
            build.linear(inputs, projections, bias=has_bias),
            build.backend.gated_activation(activation),
            build.linear(inner, {"down_proj": width}, bias=has_bias),
        )

    def _replace_mixture(self, experts_path: str, path: str) -> None:
        """Both the router at `path` and its experts, if the backend's ops can do all they do."""
        experts = self._model.get_submodule(experts_path)
        router = self._model.get_submodule(path)
        count = len(experts.down_proj)
        found = router_spec_of(router, count, self._survey.chosen_experts[experts_path])
        if found is None or recognition.experts_activation_of(experts) is None:
            return
        spec, results = found

        choice_bias = getattr(router, CHOICE_BIAS, None)
        choice_bias = torch.zeros(count) if choice_bias is None else choice_bias.float().flatten()
        routing = self._build.backend.router(spec, choice_bias)
        self._replacements[experts] = self._experts(experts_path, experts, routing)

        has_bias = getattr(router, "bias", None) is not None
        _, inputs = self._take_linear(path, router)
        projection = self._build.unquantized().linear(inputs, {path: count}, bias=has_bias)
        self._replacements[router] = RouterLogits(self._target, projection, results)

    def _experts(self, path: str, module: Any, router: Router | None = None) -> nn.Module:
        """Only those with a plain gated activation are split among ranks."""
        activation = recognition.experts_activation_of(module)
        up_name = "gate_up_proj" if module.has_gate else "up_proj"
        up, down = (
            self._weights.take(
                f"{path}.{name}.weight", module, name, transposed=module.is_transposed
            )
            for name in (up_name, "down_proj")
        )
        count, up_outputs, inputs = up.shape
        _, outputs, inner_size = down.shape
        idle = count - self._survey.chosen_experts.get(path, 0)
        self.idle_parameters += idle * (up_outputs * inputs + outputs * inner_size)

        build = (self._build if activation else self._build.replicated()).within(path)
        inner = build.shard.channels(inner_size)
        products = (
            build.experts(
                (up_name,), count, inner + inner if activation else up_outputs, inputs, activation
            ),
            build.experts(("down_proj",), count, outputs, inner),
        )
        if router is not None:
            return RoutedExperts(self._target, router, products, build.collectives)

        is_activated = activation is not None
        return Experts(
            self._target,
            module,
            products,
            build.collectives,
            count=count,
            is_activated=is_activated,
        )

    def _take_linear(self, path: str, module: nn.Module) -> torch.Size:
        """Its outputs and inputs."""
        if getattr(module, "bias", None) is not None:
            self._weights.take(f"{path}.bias", module, "bias")
        transposed = isinstance(module, Conv1D)
        return self._weights.take(f"{path}.weight", module, "weight", transposed=transposed).shape

    def _to_device(self, module: nn.Module, stored_dtype: torch.dtype) -> None:
        """What Transformers has kept wider than the rest stays so."""
        target = self._target
        for name, parameter in list(module.named_parameters(recurse=False)):
            dtype = target.activation_dtype if parameter.dtype == stored_dtype else parameter.dtype
            delattr(module, name)
            module.register_buffer(name, parameter.data.to(target.device, dtype, copy=True))
            self._weights.loaded += parameter.numel()

        for name, buffer in list(module.named_buffers(recurse=False)):
            is_narrow = buffer.dtype in (torch.float16, torch.bfloat16)
            dtype = target.activation_dtype if is_narrow else buffer.dtype
            setattr(module, name, buffer.to(target.device, dtype))


def _copy_settings(original: nn.Module, replacement: nn.Module) -> None:
    """A parent may read its module's plain attributes, such as `rope_type`."""
    for name, value in vars(original).items():
        if not name.startswith("_") and not hasattr(replacement, name):
            setattr(replacement, name, value)
