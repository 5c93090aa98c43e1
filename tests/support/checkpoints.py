"""Small random checkpoints, and Transformers in fp32 as their judge."""

import json
import re
import shutil
from contextlib import contextmanager
from functools import cache
from pydoc_data.topics import topics

import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from xllm import SamplingParams

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(
    word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()
)
VOCAB = 419
BOS, EOS, END_OF_TURN = 0, 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
AWKWARD = {
    "vocab_size": VOCAB,
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


@cache
def _trained():
    codec = tokenizers.Tokenizer(tokenizers.models.BPE())
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    special = ["<s>", "</s>", "<|end|>", "<think>", "</think>", "[TOOL_CALLS]"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    codec.train_from_iterator([PROSE[:20_000]], trainer)
    return codec


def make_tokenizer(template=CHAT_TEMPLATE):
    return PreTrainedTokenizerFast(
        tokenizer_object=_trained(), bos_token="<s>", eos_token="</s>", chat_template=template
    )


def randomize(model):
    """Weights large enough that attention, every norm and every bias change the result."""
    generator = torch.Generator().manual_seed(0)
    learned = [each for each in model.named_buffers() if re.search("bias|_scalar", each[0])]
    for name, parameter in [*model.named_parameters(), *learned]:
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = values * parameter.shape[-1] ** -0.5
        else:
            mean = 1 if re.search("norm|scal", name) else 0
            parameter.data = values * 0.2 + mean
    return model


def write_checkpoint(
    folder,
    model_type="llama",
    *,
    dtype=torch.float32,
    shard="1GB",
    template=CHAT_TEMPLATE,
    **changes,
):
    config = AutoConfig.for_model(model_type, **{**AWKWARD, **changes})
    model = randomize(AutoModelForCausalLM.from_config(config)).to(dtype)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder, max_shard_size=shard)
    make_tokenizer(template).save_pretrained(folder)
    return folder


@cache
def judge(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def judged_logits(model, tokens):
    """`model` is a checkpoint, or a model that is loaded already."""
    loaded = model if isinstance(model, torch.nn.Module) else judge(str(model))
    with torch.no_grad():
        return loaded(torch.tensor([tokens])).logits[0]


def chosen(tokens, entries):
    return [entry[token].logprob for token, entry in zip(tokens, entries, strict=True)]


def logprob_errors(llm, model, prompt, new_tokens=12):
    """The mean absolute error of the prompt's logprobs, and of those of sampled tokens."""
    params = SamplingParams(
        max_tokens=new_tokens, temperature=1, seed=0, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    [output] = llm.generate(prompt, params)
    [choice] = output.outputs
    tokens = output.prompt_token_ids + choice.token_ids

    judged = judged_logits(model, tokens)[:-1].log_softmax(-1)
    expected = judged.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    got = torch.tensor(chosen(tokens[1:], output.prompt_logprobs[1:] + choice.logprobs))

    errors = (got - expected).abs()
    in_prompt = len(output.prompt_token_ids) - 1
    return float(errors[:in_prompt].mean()), float(errors[in_prompt:].mean())


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text())
    kept = {key: value for key, value in content.items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@contextmanager
def editing_tensors(folder, name="model.safetensors"):
    """Yields a file's tensors by name, and stores them again."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    yield tensors
    save_file(tensors, folder / name, metadata={"format": "pt"})


def write_retrained(model, folder, seed=0):
    """The same model with other weights, and without a tokenizer, as a trainer saves it."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"].normal_(generator=torch.Generator().manual_seed(seed))
    return folder


def randn_like(tensor):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(tensor.shape, generator=generator) * tensor.std()
