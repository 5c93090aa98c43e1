"""`/v1/embeddings` and `/v1/rerank`."""

import base64
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from xllm.errors import RequestError
from xllm.frontend.input_processor import MAX_REQUEST_TOKENS
from xllm.frontend.output_processor import RequestState
from xllm.frontend.retrieval import MAX_INPUTS, Embedding, Reranking
from xllm.outputs import Delta
from xllm.server.errors import Json
from xllm.server.protocols.base import Body, Reply, Served
from xllm.server.protocols.completions import Prompts, listed
from xllm.server.protocols.fields import Fields, at_most
from xllm.server.protocols.limits import check_total
from xllm.server.protocols.unsupported import RETRIEVAL

_OPENAI_MODEL = re.compile(r"(^|/)text-embedding-")


class WholeReply(Reply):
    """A reply without events. `describe` gives the fields that are its own."""

    def __init__(
        self, reply_id: str, model: str, states: list[RequestState], describe: Callable[[], Json]
    ) -> None:
        super().__init__(reply_id, model, states)
        self._describe = describe

    def events(self, prompt_index: int, delta: Delta) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        tokens = self.usage.num_prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": self.id, "model": self.model, **self._describe(), "usage": usage}


class RetrievalBody(Body):
    """A request that reads texts and generates none."""

    unsupported = RETRIEVAL

    stream: Literal[False] = False

    def options(self) -> dict[str, Any]:
        """The keywords of `Embedding` and `Reranking`."""
        params = self.model_dump(include={"priority", "offline", "cache_salt"})
        return {**params, "token_limit": MAX_REQUEST_TOKENS}


class EmbeddingsBody(RetrievalBody):
    """A request for a vector for each input."""

    spellings = {"prompt": "input"}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def reply(self, served: Served, request_id: str) -> Reply:
        prompts = listed(self.input)
        check_total("input", "inputs", len(prompts), MAX_INPUTS)
        self._check_whose_tokens(prompts)
        work = Embedding(served.input_processor, prompts, self.dimensions, **self.options())

        def describe() -> Json:
            data = [
                {"object": "embedding", "index": index, "embedding": self._encode(vector)}
                for index, vector in enumerate(work.vectors())
            ]
            return {"object": "list", "data": data}

        return WholeReply(f"embd-{request_id}", served.name, work.states, describe)

    def _check_whose_tokens(self, prompts: list[str | list[int]]) -> None:
        """Ids for one of OpenAI's models are tiktoken's, and spell other text in our vocabulary."""
        has_ids = any(isinstance(prompt, list) and prompt for prompt in prompts)
        if has_ids and _OPENAI_MODEL.search(self.model or ""):
            raise RequestError(
                "input",
                "has token ids for one of OpenAI's models, which mean other text to this one. "
                "Send text; in LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False). "
                "If the ids are this model's own, give its name as model, or no name",
            )

    def _encode(self, vector: list[float]) -> list[float] | str:
        if self.encoding_format == "float":
            return vector
        return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()


class Document(Fields):
    """A document to rerank, as an object."""

    text: str


class RerankBody(RetrievalBody):
    """A request to order documents by how well they answer a query."""

    spellings = {"prompt": "documents", "max_tokens": "documents"}
    nested = {"documents": ()}

    query: str
    documents: Annotated[list[str | Document], at_most(MAX_INPUTS), Field(min_length=1)]
    instruction: str | None = None
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True

    def reply(self, served: Served, request_id: str) -> Reply:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        work = Reranking(
            served.input_processor, self.query, texts, self.instruction, **self.options()
        )

        def describe() -> Json:
            results: list[Json] = [
                {"index": index, "relevance_score": score}
                for index, score in enumerate(work.scores())
            ]
            if self.return_documents:
                for result, text in zip(results, texts, strict=True):
                    result["document"] = {"text": text}
            results.sort(key=lambda result: -result["relevance_score"])
            return {"results": results[: self.top_n]}

        return WholeReply(f"rerank-{request_id}", served.name, work.states, describe)
