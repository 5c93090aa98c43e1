"""From a prompt or a conversation to a validated request that is ready to run."""

import copy
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, TypeVar

from attrs import evolve

from xllm.engine.client import EngineClient
from xllm.engine.messages import LoadedAdapter, Request
from xllm.errors import TOO_LONG, RequestError, list_item
from xllm.frontend.adapters import AdapterRegistry
from xllm.frontend.image_prompts import ImagePrompts, PromptImage
from xllm.frontend.output_processor import RequestState
from xllm.frontend.reply_planner import ReplyPlanner
from xllm.frontend.speech.prompts import SpeechPrompts
from xllm.frontend.text.chat_renderer import ChatPrompt, ChatRenderer
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.escaping import unmark
from xllm.frontend.text.reply import Markup
from xllm.frontend.text.tokenizer import MAX_TOKENS, Message, Tokenizer, TokenLimit
from xllm.frontend.vector_inputs import VectorInputs
from xllm.models.checkpoint import Checkpoint
from xllm.params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with one of them under `prompt` or `prompt_token_ids`."""

MAX_REQUEST_TOKENS = 2**22
"""In all the prompts of one request to the server."""

_COUNTED_TOKENS = 2**17  # a prompt that is too long is told its exact length up to at least here

_Item = TypeVar("_Item")

_ITEMS_PER_TURN = 64
_long_lists = threading.Lock()
"""Long lists take turns: several threads at them would keep the GIL from the engine."""


class InputProcessor:
    """Turns a prompt or a conversation into a validated request. Thread-safe, and may be slow."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, engine: EngineClient) -> None:
        self.tokenizer = tokenizer
        self.admission = engine.info.admission()
        self.adapters = AdapterRegistry(engine)
        self.replies = ReplyPlanner(engine.info.config, tokenizer, engine)

        markers = engine.info.images
        placeholder = markers.placeholder if markers else None
        self.renderer = ChatRenderer(tokenizer, self.replies.tool_format, placeholder)
        self._image_prompts = ImagePrompts(engine, markers) if markers else None
        self.speech = None
        if checkpoint.speech:
            windows = engine.info.audio_windows
            self.speech = SpeechPrompts(checkpoint, tokenizer, self.admission, windows)

        context = self.admission.max_length
        self.context_limit = TokenLimit(
            max(2 * context, _COUNTED_TOKENS), f"the context holds {context} tokens"
        )
        most = max(context, MAX_TOKENS)
        self._counting_limit = TokenLimit(most, f"the limit is {most}")

        self._spell_bad_words = lru_cache(1)(partial(_spell_bad_words, tokenizer))  # for a list
        self._is_encoder = checkpoint.encoder is not None
        self.vectors: VectorInputs | None = None
        """For a model that embeds or classifies."""
        if checkpoint.pooling:
            escaper = self.renderer.escaper
            self.vectors = VectorInputs(
                checkpoint, tokenizer, escaper, self.admission, self.context_limit
            )

    def with_adapter(self, adapter: LoadedAdapter) -> "InputProcessor":
        """A processor whose requests run with that adapter."""
        adapted = copy.copy(self)
        adapted.admission = evolve(self.admission, adapter=adapter)
        adapted.vectors = self.vectors and self.vectors.with_admission(adapted.admission)
        return adapted

    def completion(
        self, prompt: Prompt, params: SamplingParams, *, add_special_tokens: bool = True
    ) -> RequestState:
        self._check_generates()
        text, tokens = self._read(prompt, add_special_tokens)
        request = self._admit(tokens, params, "prompt")
        constraint = self.replies.for_completion(params)
        return RequestState(request, self.tokenizer, text, Markup(), constraint)

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        options: ChatOptions,
        *,
        add_special_tokens: bool = False,
    ) -> RequestState:
        self._check_generates()
        functions = options.functions()
        rendered = self.renderer.render(messages, functions, options.chat_template_kwargs)
        images: list[PromptImage] = []
        if rendered.images:
            prompt, request, images = self._admit_with_images(rendered, params, add_special_tokens)
        else:
            prompt = rendered.escaped
            tokens = self.encode_escaped(prompt, "messages", add_special_tokens)
            request = self._admit(tokens, params, "messages")

        markup, constraint = self.replies.for_chat(prompt, params, options, functions)
        return RequestState(request, self.tokenizer, unmark(prompt), markup, constraint, images)

    def encode_escaped(self, prompt: str, field: str, add_special_tokens: bool) -> list[int]:
        """The token ids of a templated prompt. One that is far too long is refused early."""
        return self.tokenizer.encode_escaped(prompt, field, add_special_tokens, self.context_limit)

    def tokenize_prompt(self, prompt: str, *, add_special_tokens: bool) -> list[int]:
        """The token ids of a completion's prompt, which need not fit the context."""
        return self.tokenizer.encode(prompt, "prompt", add_special_tokens, self._counting_limit)

    def tokenize_chat(
        self, messages: Sequence[Message], options: ChatOptions, *, add_special_tokens: bool = False
    ) -> list[int]:
        """The token ids of a conversation's prompt, which need not fit the context."""
        rendered = self.renderer.render(messages, options.functions(), options.chat_template_kwargs)
        prompt = rendered.escaped
        if rendered.images:
            files = self._images.read(rendered.images)
            prompt = self._images.expand(prompt, list(map(self._images.text, files)))
        return self.tokenizer.encode_escaped(
            prompt, "messages", add_special_tokens, self._counting_limit
        )

    def _read(self, prompt: Prompt, add_special_tokens: bool) -> tuple[str | None, list[int]]:
        """A prompt's text, if it has any, and its token ids."""
        given = read_prompt(prompt)
        if not isinstance(given, str):
            return None, given
        special = add_special_tokens and bool(given)  # an empty prompt must stay empty
        return given, self.tokenizer.encode(given, "prompt", special, self.context_limit)

    def _admit(self, tokens: list[int], params: SamplingParams, field: str) -> Request:
        request = self.admission.admit(tokens, params, field)
        if not params.bad_words:
            return request
        words = self._spell_bad_words(tuple(params.bad_words))
        self.admission.check_tokens("bad_words", [word[-1] for word in words])
        return evolve(request, bad_words=words)

    def check_takes_text(self) -> None:
        if self.speech:
            advice = "send audio to /v1/audio/transcriptions, or call transcribe"
            raise RequestError("model", f"is a speech model; {advice}")

    def _check_generates(self) -> None:
        self.check_takes_text()
        if self._is_encoder:
            raise RequestError("model", "is a text encoder, which cannot generate")
        if self.vectors:
            problem = "is an embedding model; to generate with it, load it with --backend llm"
            raise RequestError("model", problem)

    def _admit_with_images(
        self, rendered: ChatPrompt, params: SamplingParams, add_special_tokens: bool
    ) -> tuple[str, Request, list[PromptImage]]:
        """The prompt with its placeholders expanded, its request, and what that refers to."""
        files = self._images.read(rendered.images)
        token_counts = list(map(self._images.count_tokens, files))
        self._check_room(rendered.escaped, token_counts)

        images = [self._images.hold(file, params.cache_salt) for file in files]
        prompt = self._images.expand(rendered.escaped, [image.facts.text for image in images])
        tokens = self.encode_escaped(prompt, "messages", add_special_tokens)
        request = self._admit(tokens, params, "messages")
        return prompt, self._images.attach(request, images, token_counts), images

    def _check_room(self, prompt: str, token_counts: list[int]) -> None:
        """Refuse images that cannot fit before any is decoded."""
        text = self._images.expand(prompt, [""] * len(token_counts))
        text_tokens = len(self.encode_escaped(text, "messages", add_special_tokens=False))
        image_tokens = sum(token_counts)
        total = text_tokens + image_tokens
        if total > self.admission.max_length:
            length = f"at least {total} tokens, {image_tokens} of them for images"
            problem = f"has {length}, but {self.context_limit.reason}"
            raise RequestError("messages", problem, TOO_LONG)

    @property
    def _images(self) -> ImagePrompts:
        assert self._image_prompts, "the renderer refuses images for a model without vision"
        return self._image_prompts


def _spell_bad_words(tokenizer: Tokenizer, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """The tokens of each word, at the start of a text and after a space."""
    texts = (space + word.lstrip() for word in words for space in ("", " "))
    spellings = {tuple(tokenizer.encode(text, "bad_words", False)) for text in texts}
    return tuple(sorted(filter(None, spellings)))


def read_prompt(prompt: Prompt) -> str | list[int]:
    """Its text, or its token ids."""
    given: Any = prompt
    if isinstance(prompt, Mapping):
        if unknown := prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError("prompt", f"{min(unknown)} is not supported")
        given = prompt.get("prompt_token_ids", prompt.get("prompt"))

    if isinstance(given, str):
        return given
    try:
        return list(map(operator.index, given))
    except TypeError:
        raise RequestError("prompt", "must be a string or a list of token ids") from None


def process_list(
    field: str,
    items: Sequence[_Item],
    process: Callable[[_Item], RequestState],
    *,
    token_limit: int | None = None,
) -> list[RequestState]:
    """A request for each item. An error in one of several is named like `prompt[3]`."""
    states = []
    total_tokens = 0
    for start in range(0, len(items), _ITEMS_PER_TURN):
        with _long_lists if start else nullcontext():
            for i in range(start, min(start + _ITEMS_PER_TURN, len(items))):
                with list_item("prompt", field if len(items) == 1 else f"{field}[{i}]"):
                    state = process(items[i])
                states.append(state)

                total_tokens += len(state.request.prompt)
                if token_limit is not None and total_tokens > token_limit:
                    limit = f"the limit of {token_limit} tokens"
                    raise RequestError(field, f"has more than {limit} in all")
    return states
