"""From a prompt or a conversation to a validated request that is ready to run."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.messages import Request
from xllm.errors import TOO_LONG, RequestError
from xllm.frontend.image_encoder import ImageEncoder, PromptImage
from xllm.frontend.images import Source
from xllm.frontend.output_processor import RequestState
from xllm.frontend.reply_planner import ReplyPlanner
from xllm.frontend.text.conversation import ChatOptions, render
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import Message, Tokenizer
from xllm.models.checkpoint import Checkpoint
from xllm.models.vision import Vision
from xllm.params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with one of them under `prompt` or `prompt_token_ids`."""


class InputProcessor:
    """Its work may be slow, and is safe on any thread."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        admission: Admission,
        vision: Vision | None,
    ) -> None:
        self.tokenizer, self.admission = tokenizer, admission
        self.pooling, self.width = checkpoint.pooling, checkpoint.text_config.hidden_size
        self._image_encoder = ImageEncoder(vision, config) if vision else None
        self.replies = ReplyPlanner(config, tokenizer, admission)

    def close(self) -> None:
        """Drop the caches and the vision tower."""
        self._image_encoder = None
        self.replies.grammars.close()

    def completion(
        self, prompt: Prompt, params: SamplingParams, *, add_special_tokens: bool = True
    ) -> RequestState:
        text, tokens = self._read(prompt, add_special_tokens)
        request = self._admit("prompt", tokens, params)
        constraint = self.replies.for_completion(params)
        return RequestState(evolve(request, constraint=constraint), self.tokenizer, text, Markup())

    def embedding(self, prompt: Prompt, params: SamplingParams) -> RequestState:
        assert self.pooling
        text, tokens = self._read(prompt, add_special_tokens=True)
        request = evolve(self.admission.admit(tokens, params), pooling=self.pooling.mode)
        return RequestState(request, self.tokenizer, text, Markup())

    def _read(self, prompt: Prompt, add_special_tokens: bool) -> tuple[str | None, list[int]]:
        given: Any = prompt
        if isinstance(prompt, Mapping):
            if unknown := prompt.keys() - {"prompt", "prompt_token_ids"}:
                raise RequestError("prompt", f"{min(unknown)} is not supported")
            given = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if isinstance(given, str):
            tokens = self._encode(given, "prompt", add_special_tokens and bool(given))
        else:
            try:
                given, tokens = None, list(map(operator.index, given))
            except TypeError:
                raise RequestError("prompt", "must be a string or a list of token ids") from None
        return given, tokens

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        options: ChatOptions,
        *,
        add_special_tokens: bool = False,
    ) -> RequestState:
        functions = options.functions()
        prompt, seen = self._render(messages, options, functions)
        tokens = self._encode(prompt, "messages", add_special_tokens)
        request = self._admit("messages", tokens, params)
        markup, constraint = self.replies.for_chat(prompt, params, options, functions)
        request = evolve(request, constraint=constraint)
        if self._image_encoder and seen:
            request = self._image_encoder.attach(request, seen)
        return RequestState(request, self.tokenizer, prompt, markup)

    def tokenize_prompt(self, prompt: str, *, add_special_tokens: bool) -> list[int]:
        """The token ids of a completion's prompt, which need not fit the context."""
        return self.tokenizer.encode(prompt, "prompt", add_special_tokens)

    def tokenize_chat(
        self, messages: Sequence[Message], options: ChatOptions, *, add_special_tokens: bool = False
    ) -> list[int]:
        """The token ids of a conversation's prompt, which need not fit the context."""
        prompt, _ = self._render(messages, options, options.functions())
        return self.tokenizer.encode(prompt, "messages", add_special_tokens)

    def _render(
        self, messages: Sequence[Message], options: ChatOptions, functions: list[Mapping[str, Any]]
    ) -> tuple[str, list[PromptImage]]:
        """A conversation's prompt, and its images, which are not encoded yet."""
        sources: list[tuple[str, Source]] = []
        shaping = functions, self.replies.tool_format, options.chat_template_kwargs
        prompt = render(
            self.tokenizer, messages, *shaping, sources if self._image_encoder else None
        )
        return (
            self._image_encoder.look(prompt, sources)
            if self._image_encoder and sources
            else (prompt, [])
        )

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        """Text that cannot possibly fit is refused without being tokenized."""
        limit = self.admission.context
        if len(text) > limit and len(text) > limit * self.tokenizer.longest_token:
            raise RequestError(
                field, f"has {len(text)} characters, but the context holds {limit} tokens", TOO_LONG
            )
        return self.tokenizer.encode(text, field, add_special_tokens)

    def _admit(self, field: str, tokens: list[int], params: SamplingParams) -> Request:
        if self.pooling:
            raise RequestError(
                "model", "is an embedding model; to generate with it, load it with --backend llm"
            )
        return self.admission.admit(tokens, params, field)
