"""Random PEFT adapters, and the peft package in fp32 as their judge."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def base_model(base, vocab_size=None, auto=AutoModelForCausalLM):
    model = auto.from_pretrained(base, dtype=torch.float32, experts_implementation="eager")
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    return model


def train(model, folder, seed=0, **settings):
    """Saves an adapter with noise in all that it trains. Returns it as peft has it."""
    torch.manual_seed(seed)
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}
    adapted = get_peft_model(model, LoraConfig(**defaults | settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    adapted.save_pretrained(folder)
    return adapted.eval()


def merged_by_peft(base, adapter, **options):
    return PeftModel.from_pretrained(base_model(base, **options), adapter).merge_and_unload()
