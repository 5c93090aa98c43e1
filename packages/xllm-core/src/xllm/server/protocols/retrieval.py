"""`/v1/embeddings` and `/v1/rerank`."""

import base64
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.retrieval import MAX_INPUTS, Embedding, Reranking
from xllm.outputs import Delta
from xllm.server.errors import Json
from xllm.server.protocols.base import Body, Fields, Reply, Served
from xllm.server.protocols.completions import Prompts, listed


class WholeReply(Reply):
    """Has no events. `describe` gives the fields that are its own."""

    def __init__(
        self, reply_id: str, model: str, states: list[RequestState], describe: Callable[[], Json]
    ) -> None:
        super().__init__(reply_id, model, states)
        self._describe = describe

    def events(self, place: int, delta: Delta) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        usage = {
            "prompt_tokens": self.usage.num_prompt_tokens,
            "total_tokens": self.usage.num_prompt_tokens,
        }
        return {"id": self.id, "model": self.model, **self._describe(), "usage": usage}


class EmbeddingsBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    stream: Literal[False] = False

    spellings: ClassVar[dict[str, str]] = {"prompt": "input"}

    def reply(self, served: Served, request_id: str) -> Reply:
        if len(prompts := listed(self.input)) > MAX_INPUTS:
            raise RequestError("input", f"has {len(prompts)} entries; the limit is {MAX_INPUTS}")
        work = Embedding(
            served.input_processor,
            prompts,
            self.dimensions,
            priority=self.priority,
            offline=self.offline,
            cache_salt=self.cache_salt,
        )

        def describe() -> Json:
            vectors = work.vectors()
            packed = (
                base64.b64encode(np.array(vector, "<f4").tobytes()).decode() for vector in vectors
            )
            each = enumerate(packed if self.encoding_format == "base64" else vectors)
            return {
                "object": "list",
                "data": [{"object": "embedding", "index": i, "embedding": v} for i, v in each],
            }

        return WholeReply(f"embd-{request_id}", served.name, work.states, describe)


class Document(Fields):
    text: str


class RerankBody(Body):
    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=MAX_INPUTS)
    instruction: str | None = None
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    stream: Literal[False] = False

    spellings: ClassVar[dict[str, str]] = {"prompt": "documents", "max_tokens": "documents"}

    def reply(self, served: Served, request_id: str) -> Reply:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        work = Reranking(
            served.input_processor,
            self.query,
            texts,
            self.instruction,
            priority=self.priority,
            offline=self.offline,
            cache_salt=self.cache_salt,
        )

        def describe() -> Json:
            ranked = sorted(enumerate(work.scores()), key=lambda pair: -pair[1])[: self.top_n]
            shown = [
                {"document": {"text": text}} if self.return_documents else {} for text in texts
            ]
            return {
                "results": [
                    {"index": i, "relevance_score": score, **shown[i]} for i, score in ranked
                ]
            }

        return WholeReply(f"rerank-{request_id}", served.name, work.states, describe)
