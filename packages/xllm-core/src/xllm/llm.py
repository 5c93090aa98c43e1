"""The Python interface."""

import copy
import math
import os
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any

from xllm.backend.discovery import discover, select
from xllm.config import EngineConfig
from xllm.console import progress_bar
from xllm.distributed.follower import follow
from xllm.distributed.placement import follows, placement_of
from xllm.engine.stats import EngineStats
from xllm.errors import RequestError
from xllm.frontend.input_processor import InputProcessor, Prompt
from xllm.frontend.output_processor import RequestBatch, RequestState
from xllm.frontend.retrieval import Embedding, Reranking
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.tokenizer import Message
from xllm.frontend.text.tokenizer_files import load_tokenizer
from xllm.models.checkpoint import Checkpoint
from xllm.outputs import Delta, RequestOutput
from xllm.params import SamplingParams
from xllm.startup import start

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Its methods may be called from several threads, whose requests then share steps.

    The keywords are the fields of `EngineConfig`. Where a program runs as several ranks, only rank 0
    gets one: the others do their share within this call, and exit when it closes.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if "devices" in settings:
            settings.setdefault("device", settings.pop("devices"))
        config = EngineConfig(model=os.fspath(model), **settings)
        if follows(config):
            follow(config, placement_of(config))
            raise SystemExit(0)
        plugin, index = select(discover(), config.device)
        checkpoint = Checkpoint(config.model, config.backend)
        self.name, self.kind = checkpoint.location.name, checkpoint.kind
        self.tokenizer = load_tokenizer(
            checkpoint.folder,
            checkpoint.config,
            base=checkpoint.base.folder,
            optional=config.load_format == "dummy",
        )
        device, self._loop, admission = start(
            config, checkpoint, plugin, index, self.tokenizer.eos_tokens
        )
        self._close = weakref.finalize(self, self._loop.close)
        self.config, self.backend, self.model_size = (
            device.config,
            device.backend,
            device.models.main.size,
        )
        self.input_processor = InputProcessor(
            config, checkpoint, self.tokenizer, admission, device.models.main.vision
        )
        self._device_stats = device.stats

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, with one set of parameters or one for each. `use_tqdm` shows progress."""
        return self._run(
            [
                self.input_processor.completion(*pair)
                for pair in _paired(_many(prompts), sampling_params)
            ],
            use_tqdm,
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or many. The options are the fields of `ChatOptions`."""
        many: Any = messages if isinstance(next(iter(messages), None), list | tuple) else [messages]
        shared = ChatOptions(**options)
        return self._run(
            [self.input_processor.chat(*pair, shared) for pair in _paired(many, sampling_params)],
            use_tqdm,
        )

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        use_tqdm: bool = True,
    ) -> list[list[float]]:
        """A vector for each prompt, pooled as the checkpoint declares. `dimensions` keeps only the first so many."""
        work = Embedding(self.input_processor, _many(prompts), dimensions)
        self._run(work.states, use_tqdm)
        return work.vectors()

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        use_tqdm: bool = True,
    ) -> list[float]:
        """For each document, how well it answers the query. Higher is better."""
        work = Reranking(self.input_processor, query, documents, instruction)
        self._run(work.states, use_tqdm)
        return work.scores()

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[Delta, None, None]:
        """A completion as it is made. Closing the generator aborts it."""
        return self._stream(
            self.input_processor.completion(prompt, sampling_params or SamplingParams())
        )

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        **options: Any,
    ) -> Generator[Delta, None, None]:
        return self._stream(
            self.input_processor.chat(
                messages, sampling_params or SamplingParams(), ChatOptions(**options)
            )
        )

    def batch(self, states: list[RequestState]) -> RequestBatch:
        return RequestBatch(self._loop, states)

    def failure(self, step_timeout: float = math.inf) -> str | None:
        """Why the engine has stopped, if it has. It is given up if its current step has outlasted `step_timeout`."""
        self._loop.check_progress(step_timeout)
        return self._loop.failure

    def stats(self) -> EngineStats:
        scheduler = self._loop.engine.scheduler
        return EngineStats(
            running=scheduler.running,
            waiting=scheduler.waiting,
            preempted=len(scheduler.preempted),
            preemptions=scheduler.preemptions,
            used_pages=scheduler.pool.size - scheduler.pool.free,
            total_pages=scheduler.pool.size,
            backend=self.backend.counters(),
            device=copy.deepcopy(self._device_stats),
        )

    def close(self) -> None:
        """Stop the engine, failing what is in flight. Dropping the last reference does the same."""
        self._close()

    finish = close

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, state: RequestState) -> Generator[Delta, None, None]:
        with closing(iter(self.batch([state]))) as deltas:
            yield from (delta for _, delta in deltas)

    def _run(self, states: list[RequestState], show_progress: bool) -> list[RequestOutput]:
        with progress_bar(show=show_progress) as bar, closing(iter(self.batch(states))) as deltas:
            task = bar.add_task("Generating", total=sum(state.request.params.n for state in states))
            started = time.perf_counter()
            for tokens, (_, delta) in enumerate(deltas, 1):
                if delta.finish_reason:
                    rate = tokens / (time.perf_counter() - started)
                    bar.update(task, advance=1, description=f"Generating, {rate:.0f} tokens/s")
        return [state.output for state in states]


def _many(prompts: Any) -> Sequence[Prompt]:
    single = isinstance(prompts, str | Mapping) or (
        len(prompts) and isinstance(prompts[0], Integral)
    )
    return [prompts] if single else list(prompts)


def _paired(items: Sequence[Any], params: Params) -> list[tuple[Any, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        return [(item, params or SamplingParams()) for item in items]
    if len(params) != len(items) or not all(isinstance(each, SamplingParams) for each in params):
        raise RequestError(
            "sampling_params",
            f"must be a SamplingParams, or one for each of the {len(items)} prompts",
        )
    return list(zip(items, params, strict=True))
