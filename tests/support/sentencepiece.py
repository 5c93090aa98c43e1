"""A tokenizer that works as Llama 2's and Mistral's do."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def make_sentencepiece():
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<s>", "</s>", SPACE, f"{SPACE}a", *string.ascii_letters, *byte_pieces]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}

    codec = Tokenizer(models.BPE(vocabulary, [(SPACE, "a")], byte_fallback=True))
    codec.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    codec.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=codec, bos_token="<s>", eos_token="</s>")
