"""The Python interface, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from xllm.frontend.input_processor import InputProcessor, Prompt
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import ChatOptions
from xllm.frontend.text.tokenizer import Message
from xllm.llm import LLM, Lora
from xllm.outputs import RequestOutput
from xllm.params import SamplingParams


class AsyncLLM:
    """A loaded model whose calls do not block the event loop. All of them share its steps.

    It takes what `LLM` takes, and loads the model before it returns.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.llm = LLM(model, **settings)
        """For its other methods, which block: call them with `asyncio.to_thread`."""

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: Lora = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields one output again and again as it grows. Cancelling or closing it aborts it."""
        params = sampling_params or SamplingParams()
        return self._run(lambda inputs: inputs.completion(prompt, params), request_id, lora_request)

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: Lora = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `generate`, for a conversation. The options are the fields of `ChatOptions`."""
        arguments = messages, sampling_params or SamplingParams(), ChatOptions(**options)
        return self._run(lambda inputs: inputs.chat(*arguments), request_id, lora_request)

    async def embed(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[list[float]]:
        return await asyncio.to_thread(self.llm.embed, prompts, use_tqdm=False, **options)

    async def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[float]:
        return await asyncio.to_thread(self.llm.rerank, query, documents, use_tqdm=False, **options)

    def close(self) -> None:
        self.llm.close()

    shutdown = close

    async def __aenter__(self) -> "AsyncLLM":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _run(
        self, admit: Callable[[InputProcessor], RequestState], request_id: str | None, lora: Lora
    ) -> AsyncGenerator[RequestOutput, None]:
        state = await asyncio.to_thread(lambda: admit(self.llm.inputs(lora)))
        state.output.request_id = request_id or state.output.request_id
        async with aclosing(aiter(self.llm.batch([state]))) as deltas:
            async for _ in deltas:
                yield state.output
