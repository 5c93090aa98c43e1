"""`/tokenize` and `/detokenize`."""

from pydantic import Field

from xllm.errors import RequestError
from xllm.server.errors import Json
from xllm.server.protocols.base import MAX_MESSAGES, Fields, Served
from xllm.server.protocols.chat import Conversation, Message
from xllm.server.protocols.completions import Tokens


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    return_token_strs: bool = False

    def tokenize(self, served: Served) -> Json:
        served.check_name(self.model)
        input_processor = served.input_processor
        if (self.prompt is None) == (not self.messages):
            raise RequestError("prompt", "give either prompt or messages")
        if self.prompt is None:
            tokens = input_processor.tokenize_chat(
                *self.conversation(), add_special_tokens=self.add_special_tokens
            )
        else:
            special = self.add_special_tokens or "add_special_tokens" not in self.model_fields_set
            tokens = input_processor.tokenize_prompt(self.prompt, add_special_tokens=special)
        texts = (
            list(map(input_processor.tokenizer.token_text, tokens))
            if self.return_token_strs
            else None
        )
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": input_processor.admission.max_length,
            "token_strs": texts,
        }


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Tokens

    def detokenize(self, served: Served) -> Json:
        served.check_name(self.model)
        served.input_processor.admission.check_tokens("tokens", self.tokens)
        return {"prompt": served.input_processor.tokenizer.decode(self.tokens)}
