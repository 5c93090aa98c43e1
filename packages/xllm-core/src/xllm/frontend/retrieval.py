"""Embedding and reranking, as requests to the engine and as results."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from xllm.checks import integer
from xllm.errors import RequestError, list_item
from xllm.frontend.input_processor import InputProcessor, Prompt, process_list
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.escaping import TemplateInput
from xllm.params import SamplingParams

MAX_INPUTS = 2048

# The prompt that Qwen3-Reranker was trained on.
_JUDGE = (
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has
_MAX_EXPONENT = 700  # `math.exp` overflows soon after


class Embedding:
    """The requests that embed some prompts, and then their vectors.

    `token_limit` is for all prompts together. `request_params` are fields of `SamplingParams`,
    such as `priority` and `cache_salt`.
    """

    def __init__(
        self,
        input_processor: InputProcessor,
        prompts: Sequence[Prompt],
        dimensions: int | None = None,
        *,
        token_limit: int | None = None,
        **request_params: Any,
    ) -> None:
        if input_processor.pooling is None:
            advice = "to embed with its last token, load it with --backend embedding"
            raise RequestError("model", f"declares no pooling; {advice}")
        if problem := integer(1, input_processor.width).or_none().problem(dimensions):
            raise RequestError("dimensions", problem)
        self._dimensions = dimensions
        self._normalize = input_processor.pooling.normalize

        params = SamplingParams(max_tokens=0, **request_params)
        embed = partial(input_processor.embedding, params=params)
        self.states = process_list("prompt", prompts, embed, token_limit=token_limit)

    def vectors(self) -> list[list[float]]:
        """A vector for each prompt, once the requests have run."""
        vectors = (np.asarray(state.pooled)[: self._dimensions] for state in self.states)
        if self._normalize:
            vectors = (_unit(vector) for vector in vectors)
        return [vector.astype(np.float32).tolist() for vector in vectors]


class Reranking:
    """The requests that score documents against a query, and then their scores.

    An embedding model compares directions. Any other is asked whether each document answers the
    query. The keywords are those of `Embedding`.
    """

    def __init__(
        self,
        input_processor: InputProcessor,
        query: str,
        documents: Sequence[str],
        instruction: str | None,
        *,
        token_limit: int | None = None,
        **request_params: Any,
    ) -> None:
        if not query:
            raise RequestError("query", "is empty")
        if isinstance(documents, str) or not all(isinstance(each, str) for each in documents):
            raise RequestError("documents", "must be a list of strings")

        self._input_processor = input_processor
        self._token_limit = token_limit
        self._request_params = request_params
        build = self._embed if input_processor.pooling else self._ask
        self.states = build(query, documents, instruction)

    def scores(self) -> list[float]:
        """The cosine, or the probability of "yes" against "no", once the requests have run."""
        if self._input_processor.pooling:
            query, *documents = (_unit(np.asarray(state.pooled)) for state in self.states)
            return [float(query @ document) for document in documents]

        logprobs = [state.output.outputs[0].cumulative_logprob or 0.0 for state in self.states]
        pairs = zip(logprobs[::2], logprobs[1::2], strict=True)
        return [1 / (1 + math.exp(min(no - yes, _MAX_EXPONENT))) for yes, no in pairs]

    def _embed(
        self, query: str, documents: Sequence[str], instruction: str | None
    ) -> list[RequestState]:
        """A request for the query, then one for each document."""
        params = SamplingParams(max_tokens=0, **self._request_params)
        embed = partial(self._input_processor.embedding, params=params)
        with list_item("prompt", "query"):
            asked = embed(f"Instruct: {instruction}\nQuery:{query}" if instruction else query)
        return [asked, *process_list("documents", documents, embed, token_limit=self._token_limit)]

    def _ask(
        self, query: str, documents: Sequence[str], instruction: str | None
    ) -> list[RequestState]:
        """Two requests for each document, which force "yes" and "no". They share their pages."""
        processor = self._input_processor
        for_yes, for_no = self._forcing_params()
        self._check_repeats(len(query) + len(instruction or ""), len(documents))

        def escape(text: str, field: str) -> str:
            return TemplateInput(processor.renderer.escaper).text(text, field)

        prompt_for = partial(
            _JUDGE.format,
            instruction=escape(instruction or _INSTRUCTION, "instruction"),
            query=escape(query, "query"),
        )

        def ask(document: str) -> RequestState:
            prompt = prompt_for(document=escape(document, "prompt"))
            tokens = processor.encode_escaped(prompt, "prompt", add_special_tokens=False)
            return processor.completion(tokens, for_yes)

        with list_item("prompt", "query"):
            ask("")  # if this is too long, no document is to blame

        states = []
        for state in process_list("documents", documents, ask, token_limit=self._token_limit):
            states += [state, processor.completion(state.request.prompt, for_no)]
        return states

    def _forcing_params(self) -> tuple[SamplingParams, SamplingParams]:
        """Those that make the model say "yes", and "no", and report its logprob."""
        yes, no, start = map(
            self._input_processor.tokenizer.token_id, ("yes", "no", "<|im_start|>")
        )
        if yes is None or no is None or start is None:
            problem = "is neither an embedding model nor a reranker in the style of Qwen3"
            raise RequestError("model", problem)
        params = SamplingParams(
            max_tokens=1, temperature=0, repetition_penalty=1, logprobs=0, **self._request_params
        )
        return evolve(params, logit_bias={yes: 100}), evolve(params, logit_bias={no: 100})

    def _check_repeats(self, query_characters: int, count: int) -> None:
        """The query is tokenized again with each document."""
        if self._token_limit is None:
            return
        limit = self._token_limit * _CHARACTERS_PER_TOKEN
        if query_characters * count > limit:
            problem = f"is repeated for {count} documents, past the limit of {limit} characters"
            raise RequestError("query", problem)


def _unit(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
