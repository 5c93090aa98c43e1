"""Embeddings as OpenAI has them, reranking as Jina and Cohere do, and classifying as vLLM does."""

import base64
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from xllm.errors import RequestError
from xllm.frontend.input_processor import MAX_REQUEST_TOKENS
from xllm.frontend.output_processor import RequestState
from xllm.frontend.retrieval import MAX_INPUTS, Classification, Embedding, Reranking
from xllm.frontend.vector_inputs import Truncation
from xllm.outputs import Delta
from xllm.params import SCHEDULING
from xllm.server.errors import Json
from xllm.server.protocols.base import Body, Reply, Served
from xllm.server.protocols.completions import Prompts, listed
from xllm.server.protocols.fields import Fields, at_most
from xllm.server.protocols.limits import check_total
from xllm.server.protocols.unsupported import RETRIEVAL

_OPENAI_MODEL = re.compile(r"(^|/)text-embedding-")
_QUICK_CHARACTERS = 512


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
    truncate_prompt_tokens: int | None = None

    def options(self, max_tokens_per_doc: int | None = None) -> dict[str, Any]:
        """The keywords of `Embedding`, `Classification` and `Reranking`."""
        return {
            "cut": Truncation(self.truncate_prompt_tokens, max_tokens_per_doc),
            "token_limit": MAX_REQUEST_TOKENS,
            **self.model_dump(include={*SCHEDULING, "cache_salt"}),
        }


class EmbeddingsBody(RetrievalBody):
    """A request for a vector for each input."""

    spellings = {"prompt": "input"}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    @property
    def starts_quickly(self) -> bool:
        """A single query."""
        first, *others = listed(self.input)
        return not others and len(first) <= _QUICK_CHARACTERS and not self.model_extra

    def reply(self, served: Served, request_id: str) -> Reply:
        prompts = listed(self.input)
        check_total("input", "inputs", len(prompts), MAX_INPUTS)
        self._check_whose_tokens(prompts)
        work = Embedding(
            served.input_processor, prompts, self.dimensions, self.prompt_name, **self.options()
        )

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

    def _encode(self, vector: NDArray[np.float32]) -> object:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class TextPair(Fields):
    """Two texts to classify together, such as a premise and a hypothesis."""

    text: str
    text_pair: str


class ClassifyBody(RetrievalBody):
    """A request for the scores of a classifier's labels, for each input."""

    spellings = {"prompt": "input"}
    nested = {"input": ()}

    input: Prompts | Annotated[list[TextPair], at_most(MAX_INPUTS)]

    def reply(self, served: Served, request_id: str) -> Reply:
        given: list[Any] = listed(self.input)
        check_total("input", "inputs", len(given), MAX_INPUTS)
        prompts = [
            {"text": each.text, "text_pair": each.text_pair} if isinstance(each, TextPair) else each
            for each in given
        ]
        work = Classification(served.input_processor, prompts, **self.options())

        def describe() -> Json:
            data = [
                {
                    "index": index,
                    "label": work.labels.names[scores.index(max(scores))],
                    "probs": scores,
                    "num_classes": len(scores),
                }
                for index, scores in enumerate(work.scores())
            ]
            return {"object": "list", "data": data}

        return WholeReply(f"classify-{request_id}", served.name, work.states, describe)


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
    max_tokens_per_doc: int | None = None

    def reply(self, served: Served, request_id: str) -> Reply:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        options = self.options(self.max_tokens_per_doc)
        work = Reranking(served.input_processor, self.query, texts, self.instruction, **options)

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


class RerankV2Body(RerankBody):
    """As Cohere's second version has it, whose results do not repeat the documents."""

    return_documents: bool = False
