"""A model from Transformers, as a `Model`."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from xllm.backend import StepInputs, StepOutputs
from xllm.models.builder import Builder
from xllm.models.kv_cache import KVCache, LayerCache
from xllm.models.model import NamedInput
from xllm.models.sharding import Shard
from xllm.models.spec import CacheSpec
from xllm.models.via_transformers.attention import SERVING, attending, use_implementation
from xllm.models.via_transformers.definition import Definition
from xllm.models.via_transformers.modules import PagedLayer
from xllm.models.via_transformers.survey import survey
from xllm.models.via_transformers.swapping import Swapper, TakenWeights, can_split_heads


class Original:
    """A checkpoint as Transformers loads it, surveyed, from which models are built."""

    def __init__(
        self, definition: Definition, dtype: torch.dtype, max_context: int, *, dummy: bool
    ) -> None:
        self.definition = definition
        self._load = partial(definition.load, dummy=dummy)
        with definition.refusing():
            model = self._load()
            self.survey = survey(model, max_context, has_head=definition.has_head)
            self.weights = TakenWeights(dtype, model)
            self.splits_heads = all(can_split_heads(model, each) for each in self.survey.layers)
        self._unused = [model]

    def cache_specs(self, shard: Shard) -> list[CacheSpec]:
        specs = [layer.spec for layer in self.survey.layers]
        return [spec.on_rank(shard) for spec in specs] if self.splits_heads else specs

    def build(self, build: Builder, cache: KVCache) -> "TransformersModel":
        """This uses the loaded model up. For a quantized copy it is loaded again."""
        with self.definition.refusing():
            model = self._unused.pop() if self._unused else self._load()
            return TransformersModel(model, self, build, cache)


class TransformersModel(nn.Module):
    """A `Model` whose forward pass and logits are Transformers' own code."""

    named_inputs: Mapping[str, NamedInput] = MappingProxyType({})

    def __init__(self, model: Any, original: Original, build: Builder, cache: KVCache) -> None:
        super().__init__()
        survey = original.survey
        config = model.config.get_text_config()
        self.cache = cache
        self.vocab_size: int = config.vocab_size
        self.hidden_size = survey.hidden_size

        split_layers = survey.layers if original.splits_heads else []
        swapper = Swapper(model, survey, split_layers, build, original.weights, cache.max_context)
        swapper.swap()
        use_implementation(model, SERVING)
        self.embedding = swapper.table
        self.idle_parameters = swapper.idle_parameters

        target = build.backend.target
        self.layers = nn.ModuleList(
            PagedLayer(target, cast(LayerCache, cache.for_layer(index, None)), layer.sinks)
            for index, layer in enumerate(survey.layers)
        )
        self.body = model.get_submodule(survey.body)
        model.set_submodule(survey.body, _GivenHidden(survey.body_output))
        self.head = model

    def forward(self, step: StepInputs) -> StepOutputs:
        step = step._replace(caches=list(step.caches))  # which the layers replace one by one
        layers = iter(self.layers)
        with attending(lambda call: next(layers)(call, step)):
            output = self.body(
                input_ids=step.tokens[:, None],
                position_ids=step.positions[:, None],
                use_cache=False,
            )
        return StepOutputs(output.last_hidden_state[:, 0], step.caches)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(inputs_embeds=hidden[:, None]).logits[:, 0]
        return logits.to(hidden.dtype)


class _GivenHidden(nn.Module):
    """Stands in for the body, so that calling the model runs only what comes after that."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)
