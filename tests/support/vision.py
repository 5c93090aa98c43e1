"""Small random vision-language checkpoints."""

import copy

from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support.checkpoints import AWKWARD, make_tokenizer, randomize

VISION_FAMILIES = {
    "idefics3": "<image>",
    "qwen2_5_vl": "<|image_pad|>",
    "qwen3_vl": "<|image_pad|>",
}
"""With the token that stands for a piece of an image."""

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}assistant: "
)
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 8}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 60}


def write_vision_checkpoint(folder, family):
    token = VISION_FAMILIES[family]
    tokenizer = copy.deepcopy(
        make_tokenizer(
            _TEMPLATE.replace("IMAGE", repr(token if family == "idefics3" else f"<s>{token}</s>"))
        )
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [token]})
    text = {**AWKWARD, "hidden_size": 60, "num_hidden_layers": 3}
    if family == "idefics3":
        images = Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        Idefics3Processor(
            images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template
        ).save_pretrained(folder)
        settings = {
            "vision_config": {
                **_TOWER,
                "image_size": 32,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
            },
            "pad_token_id": None,
        }
        text["model_type"] = "llama"
    else:
        tokenizer.save_pretrained(folder)
        Qwen2VLImageProcessorPil(
            patch_size=8, size={"shortest_edge": 1024, "longest_edge": 8192}
        ).save_pretrained(folder)
        third = family == "qwen3_vl"
        extra = (
            {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
            if third
            else {"window_size": 32, "fullatt_block_indexes": [1]}
        )
        settings = {"vision_config": _QWEN_TOWER | extra}
        text |= {"num_attention_heads": 3, "num_key_value_heads": 1}
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [5, 3, 2],
        }
    text["vocab_size"] = len(tokenizer)
    config = AutoConfig.for_model(
        family, text_config=text, image_token_id=tokenizer.convert_tokens_to_ids(token), **settings
    )
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder
