"""What a checkpoint says of the texts that it embeds or classifies, and of its labels."""

from typing import Any, Literal, NamedTuple

from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.hub import read_json
from xllm.errors import CheckpointError

ScoreActivation = Literal["softmax", "sigmoid", "identity"]

_MODEL_SETTINGS = "config_sentence_transformers.json"
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_DECLARED_ACTIVATIONS: dict[str, ScoreActivation] = {"Sigmoid": "sigmoid", "Identity": "identity"}


class TextSettings(NamedTuple):
    """How sentence-transformers prepares a text for the model."""

    prompts: dict[str, str]
    """What may go before it, by name. There always are `query` and `document`."""
    default_prompt: str
    lower_case: bool
    max_length: int | None
    dimensions: int | None
    """To which embeddings are cut, unless a request says otherwise."""


class Labels(NamedTuple):
    """A classifier's outputs."""

    names: tuple[str, ...]
    activation: ScoreActivation
    """From logits to scores."""


def text_settings(checkpoint: CheckpointConfig) -> TextSettings:
    model = _optional_json(checkpoint, _MODEL_SETTINGS)
    module = _optional_json(checkpoint, "sentence_bert_config.json")
    tokenizer = _optional_json(checkpoint, "tokenizer_config.json")

    prompts = {name: prompt or "" for name, prompt in (model.get("prompts") or {}).items()}
    default = prompts.get(model.get("default_prompt_name"), "")
    for_documents = next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), default)
    max_length = module.get("max_seq_length") or tokenizer.get("model_max_length")
    return TextSettings(
        prompts={"query": default, **prompts, "document": prompts.get("document") or for_documents},
        default_prompt=default,
        lower_case=bool(module.get("do_lower_case")),
        max_length=int(max_length) if max_length else None,
        dimensions=model.get("truncate_dim"),
    )


def declared_labels(checkpoint: CheckpointConfig) -> Labels | None:
    """`None` unless the checkpoint has a head that classifies whole texts."""
    settings = checkpoint.settings
    classes = settings.get("architectures") or ()
    if not any(name.endswith("ForSequenceClassification") for name in classes):
        return None

    named = settings.get("id2label") or {}
    count = len(named) or settings.get("num_labels", 2)
    names = tuple(named.get(str(index), f"LABEL_{index}") for index in range(count))
    return Labels(names, _score_activation(checkpoint, count))


def _score_activation(checkpoint: CheckpointConfig, labels: int) -> ScoreActivation:
    """For one label as in `CrossEncoder`, and for more as in Transformers' pipeline."""
    settings = checkpoint.settings
    if labels > 1:
        by_problem: dict[Any, ScoreActivation] = {
            "multi_label_classification": "sigmoid",
            "regression": "identity",
        }
        return by_problem.get(settings.get("problem_type"), "softmax")

    declared = (
        _optional_json(checkpoint, _MODEL_SETTINGS).get("activation_fn")
        or (settings.get("sentence_transformers") or {}).get("activation_fn")
        or settings.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    name = declared.rpartition(".")[2]
    if name not in _DECLARED_ACTIVATIONS:
        known = " and ".join(_DECLARED_ACTIVATIONS)
        raise CheckpointError(f"{checkpoint.name} scores with {name}; xllm runs {known}")
    return _DECLARED_ACTIVATIONS[name]


def _optional_json(checkpoint: CheckpointConfig, name: str) -> dict[str, Any]:
    path = checkpoint.folder_with(name) / name
    return read_json(path) if path.exists() else {}
