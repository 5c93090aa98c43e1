"""Embedding and reranking, as requests to the engine and as results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from xllm.checks import integer
from xllm.errors import RequestError
from xllm.frontend.input_processor import InputProcessor, Prompt
from xllm.frontend.output_processor import RequestState
from xllm.params import SamplingParams

MAX_INPUTS = 2048

# The prompt that Qwen3-Reranker was trained on.
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n'
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def _unit(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


class Embedding:
    def __init__(
        self,
        input_processor: InputProcessor,
        prompts: Sequence[Prompt],
        dimensions: int | None = None,
        **ranking: Any,
    ) -> None:
        if input_processor.pooling is None:
            raise RequestError(
                "model",
                "declares no pooling; to embed with its last token, load it with --backend embedding",
            )
        if problem := integer(1, input_processor.width).or_none().problem(dimensions):
            raise RequestError("dimensions", problem)
        self._dimensions, self._normalize = dimensions, input_processor.pooling.normalize
        self.states = [
            input_processor.embedding(prompt, SamplingParams(max_tokens=0, **ranking))
            for prompt in prompts
        ]

    def vectors(self) -> list[list[float]]:
        """Once the generations have run."""
        vectors = [np.asarray(state.pooled)[: self._dimensions] for state in self.states]
        return [(_unit(v) if self._normalize else v).astype(np.float32).tolist() for v in vectors]


class Reranking:
    """An embedding model compares directions. Any other is asked whether each document answers the query."""

    def __init__(
        self,
        input_processor: InputProcessor,
        query: str,
        documents: Sequence[str],
        instruction: str | None,
        **ranking: Any,
    ) -> None:
        if not query:
            raise RequestError("query", "is empty")
        if isinstance(documents, str):
            raise RequestError("documents", "must be a list of strings")
        self._embedding = None
        if input_processor.pooling:
            asked = f"Instruct: {instruction}\nQuery:{query}" if instruction else query
            self._embedding = Embedding(input_processor, [asked, *documents], **ranking)
            self.states: list[RequestState] = self._embedding.states
            return
        answers = [input_processor.tokenizer.token_id(word) for word in ("yes", "no")]
        if None in answers or input_processor.tokenizer.token_id("<|im_start|>") is None:
            raise RequestError(
                "model", "is neither an embedding model nor a reranker in the style of Qwen3"
            )
        # Each answer is forced once, for its logprob. The two requests share the prompt's pages.
        params = SamplingParams(
            max_tokens=1, temperature=0, repetition_penalty=1, logprobs=0, **ranking
        )
        prompts = (
            _JUDGE.format(instruction=instruction or _INSTRUCTION, query=query, document=d)
            for d in documents
        )
        self.states = [
            input_processor.completion(
                prompt, evolve(params, logit_bias={answer: 100}), add_special_tokens=False
            )
            for prompt in prompts
            for answer in filter(None, answers)
        ]

    def scores(self) -> list[float]:
        """Once the generations have run: the cosine, or the probability of "yes" against "no"."""
        if self._embedding:
            query, *documents = map(_unit, np.array(self._embedding.vectors()))
            return [float(query @ document) for document in documents]
        logprobs = [state.output.outputs[0].cumulative_logprob or 0.0 for state in self.states]
        return [
            1 / (1 + math.exp(min(no - yes, 700)))
            for yes, no in zip(logprobs[::2], logprobs[1::2], strict=True)
        ]
