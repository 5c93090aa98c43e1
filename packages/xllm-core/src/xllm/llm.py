"""The Python interface."""

import math
import os
import re
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import Any, cast

from attrs import evolve

from xllm import startup
from xllm.backend.active import Backend
from xllm.client.service import EngineService
from xllm.client.thread import ThreadClient
from xllm.config import EngineConfig
from xllm.console import progress_bar, showing_waits
from xllm.distributed.follower import follow
from xllm.distributed.placement import follows, placement_of
from xllm.engine.client import FORKED, EngineClient, forks
from xllm.engine.stats import EngineStats, ModelSize
from xllm.errors import BackendError, GenerationError, RequestError, list_item, renaming_fields
from xllm.frontend.input_processor import InputProcessor, Prompt, process_list
from xllm.frontend.output_processor import RequestBatch, RequestState
from xllm.frontend.retrieval import Classification, Embedding, Reranking
from xllm.frontend.speech.audio import Audio
from xllm.frontend.speech.transcription import Transcription
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.tokenizer import Message
from xllm.frontend.vector_inputs import Truncation
from xllm.lifecycle import Lifecycle
from xllm.outputs import Delta, RequestOutput, Segment, Transcript
from xllm.params import BeamSearchParams, LoRARequest, SamplingParams
from xllm.vllm_names import translate

Params = SamplingParams | Sequence[SamplingParams] | None
Lora = LoRARequest | str | None
"""An adapter, or the name of one that is loaded. `None` is the base model."""

_SPEECH_REQUESTS_AT_ONCE = 64  # bounds the memory that many recordings take


class LLM:
    """A loaded model. Calls from several threads share its steps, each with a fair share.

    The keywords are the fields of `EngineConfig`, or vLLM's. Where a program runs as several ranks,
    only rank 0 gets one: the others do their part within this call, and exit when it closes.
    With `asleep`, no weights are loaded until `wake_up`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, asleep: bool = False, **settings: Any
    ) -> None:
        if forks.in_child:
            raise BackendError(FORKED)
        if "devices" in settings:
            settings.setdefault("device", settings.pop("devices"))
        config = EngineConfig(model=os.fspath(model), **translate(settings))
        if follows(config):
            follow(config, placement_of(config))
            raise SystemExit(0)

        with showing_waits(f"Starting {config.model}"):
            self._start(config, asleep=asleep)

    def _start(self, config: EngineConfig, *, asleep: bool) -> None:
        plan = startup.prepare(config)
        self.name = plan.checkpoint.location.name
        self.kind = plan.checkpoint.kind
        self.tokenizer = plan.tokenizer
        self.settings = config
        """What the next `wake_up` starts from. `config` is the same with nothing left open."""

        self._first_folder = plan.checkpoint.folder
        self._lifecycle = Lifecycle(plan)
        if not asleep:
            self._lifecycle.start(plan)

    @property
    def engine(self) -> EngineClient:
        return self._lifecycle.running.engine

    @property
    def input_processor(self) -> InputProcessor:
        return self._lifecycle.running.input_processor

    @property
    def config(self) -> EngineConfig:
        return self.engine.info.config

    @property
    def model_size(self) -> ModelSize:
        return self.engine.info.model_size

    @property
    def is_sleeping(self) -> bool:
        return self._lifecycle.is_sleeping

    @property
    def lora_paths(self) -> dict[str, str]:
        """The adapters from `lora_modules` and `load_lora`, by name."""
        return self._lifecycle.lora_paths

    @property
    def internals(self) -> EngineService:
        """The parts of an engine on a thread of this process, for tests and tools."""
        if not isinstance(self.engine, ThreadClient):
            raise BackendError("the device is in another process; this needs engine_mode thread")
        return self.engine.service

    @property
    def backend(self) -> Backend:
        return self.internals.backend

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Lora | Sequence[Lora] = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, with one set of parameters or one for each.

        `use_tqdm` shows progress. `lora_request` is an adapter for all, or one for each.
        """
        pairs = _with_params(_as_list(prompts), sampling_params)
        items = list(zip(self._inputs_for_each(lora_request, len(pairs)), pairs, strict=True))
        states = process_list("prompt", items, lambda item: item[0].completion(*item[1]))
        return self._run(states, use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams | Sequence[BeamSearchParams] | None = None,
        *,
        use_tqdm: bool = False,
        lora_request: Lora | Sequence[Lora] = None,
    ) -> list[RequestOutput]:
        """The likeliest continuations of each prompt, the best first. `chat` takes these too."""
        params = params or BeamSearchParams()
        return self.generate(prompts, params, use_tqdm=use_tqdm, lora_request=lora_request)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Lora | Sequence[Lora] = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or many. The options are the fields of `ChatOptions`."""
        chat_options = ChatOptions(**options)
        is_many = isinstance(next(iter(messages), None), list | tuple)
        pairs = _with_params(messages if is_many else [messages], sampling_params)

        inputs = self._inputs_for_each(lora_request, len(pairs))

        states = []
        for i, (conversation, params) in enumerate(pairs):
            name = f"messages[{i}]" if len(pairs) > 1 else "messages"
            with renaming_fields(partial(re.sub, "^messages", name)):
                states.append(inputs[i].chat(conversation, params, chat_options))
        return self._run(states, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[list[float]]:
        """A vector for each prompt, pooled as the checkpoint declares and cut to `dimensions`.

        `prompt_name` picks the checkpoint's words to put before each, such as those for a `query`.
        Too long a prompt is refused, or cut to `truncate_prompt_tokens`: -1 is the model's length.
        """
        cut = Truncation(truncate_prompt_tokens)
        work = Embedding(self.inputs(), _as_list(prompts), dimensions, prompt_name, cut=cut)
        self._run(work.states, use_tqdm)
        return [vector.tolist() for vector in work.vectors()]

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[dict[str, float]]:
        """For each prompt, the score of each label. A pair is `{"text": a, "text_pair": b}`."""
        cut = Truncation(truncate_prompt_tokens)
        work = Classification(self.inputs(), _as_list(prompts), cut=cut)
        self._run(work.states, use_tqdm)
        return [dict(zip(work.labels.names, scores, strict=True)) for scores in work.scores()]

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        max_tokens_per_doc: int | None = None,
        use_tqdm: bool = True,
    ) -> list[float]:
        """For each document, how well it answers the query. Higher is better."""
        cut = Truncation(truncate_prompt_tokens, max_tokens_per_doc)
        work = Reranking(self.inputs(), query, documents, instruction, cut=cut)
        self._run(work.states, use_tqdm)
        return work.scores()

    def transcribe(self, audio: Audio | Sequence[Audio], **options: Any) -> list[Transcript]:
        """What is said in one recording or many. The options are those of `Transcription`."""
        inputs = self.inputs()
        recordings = list(audio) if isinstance(audio, list | tuple) else [audio]
        works = [Transcription(inputs, cast(Audio, each), **options) for each in recordings]

        unfinished = dict(enumerate(works))
        while unfinished:
            states: list[RequestState] = []
            for index, work in list(unfinished.items()):
                with list_item("audio", f"audio[{index}]" if len(works) > 1 else "audio"):
                    own = work.next_round()
                if not own:
                    del unfinished[index]
                states += own
                if len(states) >= _SPEECH_REQUESTS_AT_ONCE:
                    break
            self._run(states, show_progress=False)
        return [work.transcript() for work in works]

    def stream_transcription(self, audio: Audio, **options: Any) -> Generator[Segment, None, None]:
        """A recording's segments as they become final."""
        return self._stream_segments(
            Transcription(self.inputs(), audio, starts_small=True, **options)
        )

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
    ) -> Generator[Delta, None, None]:
        """A completion as it is made. Closing the generator aborts it."""
        params = sampling_params or SamplingParams()
        return self._stream(self.inputs(lora_request).completion(prompt, params))

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
        **options: Any,
    ) -> Generator[Delta, None, None]:
        """A reply as it is made. Closing the generator aborts it."""
        params = sampling_params or SamplingParams()
        return self._stream(
            self.inputs(lora_request).chat(messages, params, ChatOptions(**options))
        )

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load an adapter, in the place of any with that name. Requests in flight keep theirs."""
        self._lifecycle.load_lora(name, os.fspath(path))

    def unload_lora(self, name: str) -> None:
        self._lifecycle.unload_lora(name)

    def sleep(self, level: int = 1) -> None:
        """Wait for the requests in flight, then free the weights and KV cache, at any `level`."""
        self._lifecycle.stop()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Load the checkpoint and the adapters again, whatever the `tags`."""
        self._lifecycle.wake_up(self.settings)

    def update_weights(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """Go on with another checkpoint of the same model, once the requests in flight are done.

        It empties the prefix cache. If the checkpoint cannot be loaded, the old weights stay.
        """
        settings = self.settings
        path = os.fspath(checkpoint_path)
        tokenizer = settings.tokenizer or str(self._first_folder)
        updated = evolve(settings, model=path, revision=None, tokenizer=tokenizer)
        self._lifecycle.replace(settings, updated)
        self.settings = updated

    def freeze(self, is_frozen: bool) -> None:
        """Stop running steps, or go on. The requests in flight keep their state."""
        if engine := self._lifecycle.engine:
            engine.freeze(is_frozen)

    def batch(self, states: list[RequestState]) -> RequestBatch:
        """Requests from `input_processor`, to be run by iterating over the result."""
        engine, processor, _ = self._lifecycle.running
        # Each engine has its own tokenizer, and its own numbers for grammars, images and adapters.
        if any(state.tokenizer is not processor.tokenizer for state in states):
            raise GenerationError("the model has been reloaded since this request was made")
        return RequestBatch(engine, states)

    def failure(self, step_timeout: float = math.inf) -> str | None:
        """Why the engine has stopped, if it has. A step longer than `step_timeout` stops it."""
        engine = self._lifecycle.engine
        return engine.failure(step_timeout) if engine else None

    def stats(self) -> EngineStats:
        return self.engine.stats()

    def close(self) -> None:
        """Stop the engine, fail what is in flight, and free the model's memory.

        Dropping the last reference does the same.
        """
        self._lifecycle.close()

    finish = close

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def inputs(self, lora: Lora = None) -> InputProcessor:
        """What makes requests for `batch`, with this adapter."""
        self.engine.check_running()
        processor = self.input_processor
        return processor.with_adapter(processor.adapters.resolve(lora)) if lora else processor

    def _inputs_for_each(self, loras: Lora | Sequence[Lora], count: int) -> list[InputProcessor]:
        if loras is None or isinstance(loras, LoRARequest | str):
            return [self.inputs(loras)] * count
        if len(loras) != count:
            problem = f"must be one adapter, or one for each of the {count} prompts"
            raise RequestError("lora_request", problem)
        by_adapter = {lora: self.inputs(lora) for lora in dict.fromkeys(loras)}
        return [by_adapter[lora] for lora in loras]

    def _stream(self, state: RequestState) -> Generator[Delta, None, None]:
        with closing(iter(self.batch([state]))) as deltas:
            yield from (delta for _, delta in deltas)

    def _stream_segments(self, work: Transcription) -> Generator[Segment, None, None]:
        given = 0
        while True:
            states = work.next_round()
            yield from work.segments[given:]
            given = len(work.segments)
            if not states:
                return
            self._run(states, show_progress=False)

    def _run(self, states: list[RequestState], show_progress: bool) -> list[RequestOutput]:
        choices = sum(state.request.params.n for state in states)
        with progress_bar(show=show_progress) as bar, closing(iter(self.batch(states))) as deltas:
            task = bar.add_task("Generating", total=choices)
            started = time.perf_counter()
            for tokens, (_, delta) in enumerate(deltas, 1):
                if delta.finish_reason:
                    rate = tokens / (time.perf_counter() - started)
                    bar.update(task, advance=1, description=f"Generating, {rate:.0f} tokens/s")
        return [state.output for state in states]


def _as_list(prompts: Any) -> list[Prompt]:
    is_text = isinstance(prompts, str | Mapping)
    is_single = is_text or (len(prompts) > 0 and isinstance(prompts[0], Integral))
    return [prompts] if is_single else list(prompts)


def _with_params(items: Sequence[Any], params: Params) -> list[tuple[Any, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        shared = params or SamplingParams()
        return [(item, shared) for item in items]
    if len(params) != len(items) or not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError(
            "sampling_params",
            f"must be a SamplingParams, or one for each of the {len(items)} prompts",
        )
    return list(zip(items, params, strict=True))
