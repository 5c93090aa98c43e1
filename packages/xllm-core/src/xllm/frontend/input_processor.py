"""From a prompt or a conversation to a validated request that is ready to run."""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from attrs import evolve

from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.messages import Request
from xllm.errors import TOO_LONG, RequestError
from xllm.frontend.image_encoder import ImageEncoder, PromptImage
from xllm.frontend.images import Source
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text import reasoning
from xllm.frontend.text.conversation import ChatOptions, render
from xllm.frontend.text.grammar import Grammar, GrammarCompiler, Thought, requested_grammar, tool_grammar
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import Message, Tokenizer
from xllm.frontend.text.tool_formats import BARE, HERMES, tool_format
from xllm.frontend.text.tool_parser import ToolParser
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
        self._tool_format = tool_format(config.tool_call_parser, tokenizer.chat_template)
        self._reasons = reasoning.marks_reasoning(config.reasoning_parser, tokenizer.chat_template)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.admission.vocab_size, self.admission.eos_tokens)

    def completion(self, prompt: Prompt, params: SamplingParams, *, add_special_tokens: bool = True) -> RequestState:
        text, tokens = self._read(prompt, add_special_tokens)
        return RequestState(
            self._admit("prompt", tokens, params, requested_grammar(params)), self.tokenizer, text, Markup()
        )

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
        (prompt, seen), functions = self.render(messages, options), options.functions()
        markup, grammar, thought = Markup(), requested_grammar(params), None
        if functions:
            if grammar and params.json_schema is None:
                raise RequestError(grammar.field, "cannot be combined with tools")
            if grammar or options.forced:
                grammar = tool_grammar(functions, options.several_calls, None if options.forced else params.json_schema)
            form = BARE if grammar else self._tool_format or HERMES
            parser = partial(ToolParser, form, {function["name"] for function in functions}, options.several_calls)
            markup = Markup(tools=parser, markers=form.openers + form.markers)
        if self._reasons:
            markup, thought = self._with_reasoning(markup, prompt, constrained=grammar is not None)
        tokens = self._encode(prompt, "messages", add_special_tokens)
        request = self._admit("messages", tokens, params, grammar, thought)
        if self._image_encoder and seen:
            request = self._image_encoder.attach(request, seen)
        return RequestState(request, self.tokenizer, prompt, markup)

    def render(self, messages: Sequence[Message], options: ChatOptions) -> tuple[str, list[PromptImage]]:
        """A conversation's prompt, and its images, which are not encoded yet."""
        sources: list[tuple[str, Source]] = []
        shaping = options.functions(), self._tool_format, options.chat_template_kwargs
        prompt = render(self.tokenizer, messages, *shaping, sources if self._image_encoder else None)
        return self._image_encoder.look(prompt, sources) if self._image_encoder and sources else (prompt, [])

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        """Text that cannot possibly fit is refused without being tokenized."""
        limit = self.admission.context
        if len(text) > limit and len(text) > limit * self.tokenizer.longest_token:
            raise RequestError(field, f"has {len(text)} characters, but the context holds {limit} tokens", TOO_LONG)
        return self.tokenizer.encode(text, field, add_special_tokens)

    def _with_reasoning(self, markup: Markup, prompt: str, *, constrained: bool) -> tuple[Markup, Thought | None]:
        markers, end = (reasoning.OPENER, reasoning.CLOSER), prompt.rstrip()
        opener, closer = map(self.tokenizer.token_id, markers)
        already_open = end.endswith(reasoning.OPENER)
        thought = None
        if opener is not None and closer is not None and not end.endswith(reasoning.CLOSER):
            thought = Thought(opener, closer, already_open)
        elif constrained:  # the grammar then holds from the first token, so all of the reply is the answer
            return markup, None
        parser = partial(reasoning.ReasoningParser, already_open=already_open)
        return evolve(markup, reasoning=parser, markers=markup.markers + markers), thought

    def _admit(
        self,
        field: str,
        tokens: list[int],
        params: SamplingParams,
        grammar: Grammar | None,
        thought: Thought | None = None,
    ) -> Request:
        if self.pooling:
            raise RequestError("model", "is an embedding model; to generate with it, load it with --backend llm")
        if grammar and (params.min_tokens or params.ignore_eos):
            conflict = "min_tokens" if params.min_tokens else "ignore_eos"
            raise RequestError(
                conflict, f"cannot be combined with {grammar.field}, which decides where the output ends"
            )
        request = self.admission.admit(tokens, params, field)
        return evolve(request, constraint=self.grammars.compile(grammar, thought)) if grammar else request
