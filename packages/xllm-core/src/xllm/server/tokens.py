"""`/tokenize` and `/detokenize`."""

from pydantic import Field

from xllm.errors import RequestError
from xllm.server.chat import Conversation, Message
from xllm.server.completions import Tokens
from xllm.server.errors import Json
from xllm.server.protocol import MAX_MESSAGES, Fields, Served


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    return_token_strs: bool = False

    def tokenize(self, served: Served) -> Json:
        served.check_name(self.model)
        intake = served.intake
        if (self.prompt is None) == (not self.messages):
            raise RequestError("prompt", "give either prompt or messages")
        if self.prompt is None:
            tokens = intake.tokenizer.encode(
                intake.render(*self.conversation())[0], "messages", self.add_special_tokens
            )
        else:
            special = self.add_special_tokens or "add_special_tokens" not in self.model_fields_set
            tokens = intake.tokenizer.encode(self.prompt, "prompt", special)
        texts = list(map(intake.tokenizer.token_text, tokens)) if self.return_token_strs else None
        return {"tokens": tokens, "count": len(tokens), "max_model_len": intake.admission.context, "token_strs": texts}


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Tokens

    def detokenize(self, served: Served) -> Json:
        served.check_name(self.model)
        served.intake.admission.check_tokens("tokens", self.tokens)
        return {"prompt": served.intake.tokenizer.decode(self.tokens)}
