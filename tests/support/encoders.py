"""Small random text encoders, laid out as sentence-transformers saves them."""

import json
from functools import cache

import tokenizers
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from support.checkpoints import PROSE, randomize

CONTEXT = 160
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_SMALL = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 1,
}
FAMILIES = {
    "bert": {},
    "distilbert": {"hidden_dim": 75},
    "modernbert": {
        "local_attention": 12,
        "classifier_pooling": "mean",
        **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0),
    },
    "mpnet": {"max_position_embeddings": CONTEXT + 2},
    "nomic_bert": {},
    "roberta": {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1},
    "xlm-roberta": {"max_position_embeddings": CONTEXT + 2},
}


@cache
def word_pieces():
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    codec.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_SMALL["vocab_size"], special_tokens=_SPECIAL, show_progress=False
    )
    codec.train_from_iterator([PROSE[:20_000], "[]"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=codec, pad_token="[PAD]", unk_token="[UNK]")


def write_encoder(folder, model_type="bert", *, labels=None, **changes):
    """Returns Transformers' model. With so many `labels`, it is a classifier."""
    config = AutoConfig.for_model(model_type, **{**_SMALL, **FAMILIES[model_type], **changes})
    if labels:
        config.num_labels = labels
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    randomize(model)
    for name, parameter in model.named_parameters():
        parameter.data += name.endswith("LayerNorm.weight")

    model.save_pretrained(folder)
    word_pieces().save_pretrained(folder)
    return model.eval()


def write_modules(folder, **settings_by_module):
    """Each is named by its class, and perhaps a digit."""
    listing = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for name, settings in settings_by_module.items():
        listing.append({"type": f"sentence_transformers.models.{name.rstrip('12')}", "path": name})
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listing))


def judged(model, *texts, **options):
    """Transformers' hidden states for a text, or a classifier's logits for a text or a pair."""
    inputs = word_pieces()(*texts, return_token_type_ids=True, return_tensors="pt", **options)
    if getattr(model.config, "type_vocab_size", 1) == 1:
        del inputs["token_type_ids"]
    with torch.no_grad():
        return model(**inputs)[0][0]
