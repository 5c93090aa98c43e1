"""`/tokenize` and `/detokenize`."""

from functools import cache
from typing import Annotated

from xllm.errors import RequestError
from xllm.server.errors import Json
from xllm.server.protocols.base import ModelBody, Served
from xllm.server.protocols.chat import ChatPrompt, Message
from xllm.server.protocols.completions import Tokens
from xllm.server.protocols.fields import at_most
from xllm.server.protocols.limits import MAX_MESSAGES
from xllm.server.protocols.unsupported import PROMPT


class TokenizeBody(ChatPrompt):
    """A request for the tokens of a prompt or a conversation."""

    unsupported = PROMPT

    prompt: str | None = None
    messages: Annotated[list[Message], at_most(MAX_MESSAGES)] = []
    return_token_strs: bool = False

    def tokenize(self, served: Served) -> Json:
        self.check(served)
        processor = served.input_processor
        if (self.prompt is None) == (not self.messages):
            raise RequestError("prompt", "give either prompt or messages")

        if self.prompt is None:
            tokens = self.conversation(self.toolset()).tokenize(served)
        else:
            special = self.add_special_tokens or "add_special_tokens" not in self.model_fields_set
            tokens = processor.tokenize_prompt(self.prompt, add_special_tokens=special)

        texts = None
        if self.return_token_strs:
            texts = list(map(cache(processor.tokenizer.token_text), tokens))
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": processor.admission.max_length,
            "token_strs": texts,
        }


class DetokenizeBody(ModelBody):
    """A request for the text of token ids."""

    tokens: Tokens

    def detokenize(self, served: Served) -> Json:
        self.check(served)
        processor = served.input_processor
        processor.admission.check_tokens("tokens", self.tokens)
        return {"prompt": processor.tokenizer.decode(self.tokens)}
