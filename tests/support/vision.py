"""Small random vision-language checkpoints, pictures to show them, and their judge."""

import copy
import json

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    Idefics3Processor,
)
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support.checkpoints import AWKWARD, make_tokenizer, randomize
from support.families import FAMILIES, GEMMA4, LLAMA4, MINISTRAL, QWEN_EXPERTS
from xllm.engine.stats import DeviceStats
from xllm.models.families.llama4_vision import Tiler
from xllm.worker.encoder_runner import run_pieces
from xllm.worker.stream import CheckedStream

VISION_FAMILIES = {
    "idefics3": "<image>",
    "qwen2_5_vl": "<|image_pad|>",
    "qwen3_vl": "<|image_pad|>",
    "qwen3_vl_moe": "<|image_pad|>",
    "qwen3_5": "<|image_pad|>",
    "qwen3_5_moe": "<|image_pad|>",
    "mistral3": "[IMG]",
    "llama4": "<|patch|>",
    "gemma3": "<image_soft_token>",
    "gemma4": "<|image|>",
}
"""With the token that stands for a piece of an image."""

_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}assistant: "
)
_TEXT = {**AWKWARD, "hidden_size": 60, "num_hidden_layers": 3}
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 8}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 60}
_QWEN3_TOWER = {**_QWEN_TOWER, "num_position_embeddings": 16}
_QWEN_TOWERS = {
    "qwen2_5_vl": {**_QWEN_TOWER, "window_size": 32, "fullatt_block_indexes": [1]},
    "qwen3_vl": {**_QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]},
    "qwen3_vl_moe": {**_QWEN3_TOWER, "deepstack_visual_indexes": [1]},
    "qwen3_5": _QWEN3_TOWER,
    "qwen3_5_moe": _QWEN3_TOWER,
}
_QWEN_TEXTS = {
    "qwen3_vl_moe": QWEN_EXPERTS,
    "qwen3_5": FAMILIES["qwen3_5_text"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"],
}
_VIT = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA4_IMAGES = {"max_patches": 6}
_OTHER_TOKENS = {
    "mistral3": ["[IMG_BREAK]", "[IMG_END]"],
    "llama4": [
        *("<|image|>", "<|image_start|>", "<|image_end|>"),
        *("<|tile_x_separator|>", "<|tile_y_separator|>"),
    ],
    "gemma3": ["<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image>", "<image|>"],
}


def write_vision_checkpoint(folder, family, **text_changes):
    token = VISION_FAMILIES[family]
    placeholder = {"llama4": "<|image|>", "gemma3": "<start_of_image>"}.get(family, token)
    image_text = f"<s>{token}</s>" if family in _QWEN_TOWERS else placeholder
    tokenizer = copy.deepcopy(make_tokenizer(_TEMPLATE.replace("IMAGE", repr(image_text))))
    tokenizer.add_special_tokens(
        {"additional_special_tokens": [token, *_OTHER_TOKENS.get(family, ())]}
    )

    if family == "idefics3":
        settings = _write_idefics_processor(folder, tokenizer)
    elif family in _QWEN_TOWERS:
        settings = _write_qwen_processor(folder, tokenizer, family)
    else:
        tokenizer.save_pretrained(folder)
        settings = _PROCESSOR_WRITERS[family](folder)
    settings["text_config"] |= text_changes
    settings["text_config"]["vocab_size"] = len(tokenizer)
    settings["image_token_id"] = tokenizer.convert_tokens_to_ids(token)

    config = AutoConfig.for_model(family, **settings)
    model = randomize(AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith("input_max"):  # Gemma 4's tower clips its activations
            buffer.fill_(0.8)
    model.save_pretrained(folder)
    return folder


def _write_idefics_processor(folder, tokenizer):
    """Returns the model's settings that go with it."""
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template
    )
    processor.save_pretrained(folder)

    tower = {**_TOWER, "image_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**_TEXT, "model_type": "llama"}
    return {"vision_config": tower, "text_config": text, "pad_token_id": None}


def _write_qwen_processor(folder, tokenizer, family):
    """Returns the model's settings that go with it."""
    tokenizer.save_pretrained(folder)
    size = {"shortest_edge": 1024, "longest_edge": 8192}
    Qwen2VLImageProcessorPil(patch_size=8, size=size).save_pretrained(folder)

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [5, 3, 2]}
    text = {**_TEXT, "num_attention_heads": 3, "num_key_value_heads": 1, "rope_parameters": rope}
    text |= copy.deepcopy(_QWEN_TEXTS.get(family, {}))
    return {"vision_config": dict(_QWEN_TOWERS[family]), "text_config": text}


def _write_pixtral(folder):
    PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8).save_pretrained(folder)
    tower = {**_VIT, "model_type": "pixtral", "image_size": 64, "head_dim": 16}
    text = {**_TEXT, **copy.deepcopy(MINISTRAL), "model_type": "ministral3"}
    return {"vision_config": tower, "text_config": text}


def _write_llama4(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps(_LLAMA4_IMAGES))
    sizes = {"projector_input_dim": 24, "projector_output_dim": 24, "vision_output_dim": 24}
    tower = {**_VIT, **sizes, "image_size": 32, "intermediate_size": 128}
    return {"vision_config": tower, "text_config": {**AWKWARD, **LLAMA4}}


def _write_gemma4(folder):
    Gemma4ImageProcessorPil(patch_size=8, max_soft_tokens=70).save_pretrained(folder)
    tower = {**_VIT, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    text = {**_TEXT, **GEMMA4, "vocab_size_per_layer_input": 430, "pad_token_id": 3}
    return {"vision_config": tower | {"use_clipped_linears": True}, "text_config": text}


def _write_gemma3(folder):
    Gemma3ImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    tower = {**_VIT, "patch_size": 4, "image_size": 32, "vision_use_head": False}
    text = {**AWKWARD, **copy.deepcopy(FAMILIES["gemma3_text"])}
    return {"vision_config": tower, "text_config": text, "mm_tokens_per_image": 16}


_PROCESSOR_WRITERS = {
    "mistral3": _write_pixtral,
    "llama4": _write_llama4,
    "gemma3": _write_gemma3,
    "gemma4": _write_gemma4,
}


def picture(seed, size=(90, 60)):
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def image_part(image):
    if isinstance(image, str):
        return {"type": "image_url", "image_url": {"url": image}}
    return {"type": "image", "image": image}


def ask(*images, text="What is the value of this expression?"):
    content = [
        {"type": "text", "text": "Look at the following: " * 3},
        *map(image_part, images),
        {"type": "text", "text": text},
    ]
    return [{"role": "user", "content": content}]


def vision_of(llm):
    return llm.internals._image_queue.encoder._vision


def features(llm, image):
    """What the tower of an idle engine makes of the image."""
    vision = vision_of(llm)
    stream = CheckedStream(vision.tower.stream, DeviceStats())
    pieces = run_pieces(stream, vision.tower.encode(vision.prepare(image).tiles))
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return end.value


def judged(folder, family, tokens, images):
    """Transformers' logprob of each token after the first."""
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    ids = torch.tensor([tokens])
    if family == "idefics3":
        processor = AutoProcessor.from_pretrained(folder).image_processor
        inputs = processor([images], return_tensors="pt")
    elif family == "mistral3":
        processor = AutoImageProcessor.from_pretrained(folder)
        inputs = processor(images, patch_size=16, return_tensors="pt")
    elif family == "llama4":  # whose processor in Transformers needs torchvision
        tiles = map(Tiler(32, _LLAMA4_IMAGES).tiles, images)
        inputs = {"pixel_values": torch.cat(list(tiles)).float()}
    else:
        inputs = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        inputs.pop("num_crops", None)
        token_types = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[token_types] = (ids == model.config.image_token_id).int()

    with torch.no_grad():
        logprobs = model(ids, **inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
