"""Embedding, classifying and reranking, as requests to the engine and as results."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from xllm.checkpoint.retrieval import Labels
from xllm.checks import integer
from xllm.errors import RequestError, list_item
from xllm.frontend.input_processor import InputProcessor, Prompt, process_list, read_prompt
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.escaping import TemplateInput
from xllm.frontend.vector_inputs import Truncation, VectorInputs
from xllm.params import SamplingParams

MAX_INPUTS = 2048

# The prompt that Qwen3-Reranker was trained on.
_JUDGE = (
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
)
_JUDGE_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has
_MAX_EXPONENT = 700  # `math.exp` overflows soon after
_WHOLE = Truncation()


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
        prompt_name: str | None = None,
        *,
        cut: Truncation = _WHOLE,
        token_limit: int | None = None,
        **request_params: Any,
    ) -> None:
        input_processor.check_takes_text()
        inputs = input_processor.vectors
        if inputs is None:
            advice = "to embed with its last token, load it with --backend embedding"
            raise RequestError("model", f"declares no pooling; {advice}")
        if inputs.labels:
            advice = "to embed with its encoder, load it with --backend embedding"
            raise RequestError("model", f"is a classifier; {advice}")
        if problem := integer(1, inputs.width).or_none().problem(dimensions):
            raise RequestError("dimensions", problem)
        self._dimensions = dimensions or inputs.settings.dimensions
        self._normalize = inputs.pooling.normalize

        params = _reading_params(**request_params)
        named_prompt = inputs.named_prompt(prompt_name)

        def embed(prompt: Prompt) -> RequestState:
            return inputs.single(read_prompt(prompt), params, cut, named_prompt)

        self.states = process_list("prompt", prompts, embed, token_limit=token_limit)

    def vectors(self) -> list[NDArray[np.float32]]:
        """A vector for each prompt, once the requests have run."""
        vectors = (np.asarray(state.pooled)[: self._dimensions] for state in self.states)
        if self._normalize:
            vectors = (_unit(vector) for vector in vectors)
        return [vector.astype(np.float32) for vector in vectors]


class Classification:
    """The requests that classify some prompts, and then their scores.

    A pair of texts is a mapping with `text` and `text_pair`. The keywords are as for `Embedding`.
    """

    def __init__(
        self,
        input_processor: InputProcessor,
        prompts: Sequence[Prompt],
        *,
        cut: Truncation = _WHOLE,
        token_limit: int | None = None,
        **request_params: Any,
    ) -> None:
        inputs = input_processor.vectors
        if inputs is None or inputs.labels is None:
            raise RequestError("model", "is not a text encoder with a head that classifies")
        self.labels = inputs.labels
        params = _reading_params(**request_params)

        def classify(prompt: Prompt) -> RequestState:
            if not isinstance(prompt, Mapping) or prompt.keys() != {"text", "text_pair"}:
                return inputs.single(read_prompt(prompt), params, cut)
            texts = prompt["text"], prompt["text_pair"]
            if not all(isinstance(text, str) for text in texts):
                raise RequestError("prompt", "must have strings as text and text_pair")
            first, second = (inputs.pair_tokens(text, cut) for text in texts)
            return inputs.pair(first, second, params, cut)

        self.states = process_list("prompt", prompts, classify, token_limit=token_limit)

    def scores(self) -> list[list[float]]:
        """For each prompt the score of each label, once the requests have run."""
        return [_label_scores(self.labels, state) for state in self.states]


class Reranking:
    """The requests that score documents against a query, and then their scores.

    A cross-encoder reads the two together, and an embedding model compares their directions. Any
    other is asked whether the document answers the query. The keywords are as for `Embedding`.
    """

    def __init__(
        self,
        input_processor: InputProcessor,
        query: str,
        documents: Sequence[str],
        instruction: str | None,
        *,
        cut: Truncation = _WHOLE,
        token_limit: int | None = None,
        **request_params: Any,
    ) -> None:
        input_processor.check_takes_text()
        if not query:
            raise RequestError("query", "is empty")
        if isinstance(documents, str) or not all(isinstance(each, str) for each in documents):
            raise RequestError("documents", "must be a list of strings")

        self._input_processor = input_processor
        self._cut = cut
        self._token_limit = token_limit
        self._request_params = request_params

        inputs = input_processor.vectors
        if inputs is None:
            self.states = self._ask(query, documents, instruction)
        elif inputs.labels:
            self.states = self._pair(inputs, query, documents, instruction)
        else:
            self.states = self._embed(inputs, query, documents, instruction)

    def scores(self) -> list[float]:
        """Once the requests have run: the label's score, the cosine, or the chance of "yes"."""
        inputs = self._input_processor.vectors
        if inputs and inputs.labels:
            return [_label_scores(inputs.labels, state)[0] for state in self.states]
        if inputs:
            kept = slice(inputs.settings.dimensions)
            query, *documents = (_unit(np.asarray(state.pooled)[kept]) for state in self.states)
            return [float(query @ document) for document in documents]

        logprobs = [state.output.outputs[0].cumulative_logprob or 0.0 for state in self.states]
        pairs = zip(logprobs[::2], logprobs[1::2], strict=True)
        return [_sigmoid(yes - no) for yes, no in pairs]

    def _pair(
        self, inputs: VectorInputs, query: str, documents: Sequence[str], instruction: str | None
    ) -> list[RequestState]:
        """A request for each document, with the query before it."""
        assert inputs.labels
        if (count := len(inputs.labels.names)) > 1:
            raise RequestError("model", f"has {count} labels, and a reranker has one; use classify")
        if instruction:
            raise RequestError("instruction", "is not taken by a cross-encoder")

        params = _reading_params(**self._request_params)
        with list_item("prompt", "query"):
            asked = inputs.pair_tokens(inputs.named_prompt(None) + query, self._cut)
            inputs.pair(
                asked, [], params, self._cut
            )  # if this is too long, no document is to blame

        def pair(document: str) -> RequestState:
            return inputs.pair(asked, inputs.pair_tokens(document, self._cut), params, self._cut)

        return process_list("documents", documents, pair, token_limit=self._token_limit)

    def _embed(
        self, inputs: VectorInputs, query: str, documents: Sequence[str], instruction: str | None
    ) -> list[RequestState]:
        """A request for the query, then one for each document."""
        params = _reading_params(**self._request_params)
        prompt = f"Instruct: {instruction}\nQuery:" if instruction else inputs.named_prompt("query")
        with list_item("prompt", "query"):
            asked = inputs.single(
                query, params, Truncation(self._cut.truncate_prompt_tokens), prompt
            )

        prompt = inputs.named_prompt("document")
        embed = partial(inputs.single, params=params, cut=self._cut, prompt=prompt)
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

        question = partial(
            _JUDGE.format,
            instruction=escape(instruction or _INSTRUCTION, "instruction"),
            query=escape(query, "query"),
        )

        encode = partial(
            processor.tokenizer.encode_escaped,
            field="prompt",
            add_special_tokens=False,
            limit=evolve(processor.context_limit, truncates=self._cut.is_asked),
        )
        end = encode(_JUDGE_END)
        with list_item("prompt", "query"):
            start = encode(question(document="").rstrip(" "))  # the space may join the next word
            processor.completion(start + end, for_yes)  # if too long, no document is to blame
        room = self._room_for_document(fixed=len(start) + len(end))

        def ask(document: str) -> RequestState:
            tokens = encode(question(document=escape(document, "prompt")) + _JUDGE_END)
            if room is not None and len(tokens) > len(start) + room + len(end):
                tokens = tokens[: len(start) + room] + end
            return processor.completion(tokens, for_yes)

        states = []
        for state in process_list("documents", documents, ask, token_limit=self._token_limit):
            states += [state, processor.completion(state.request.prompt, for_no)]
        return states

    def _room_for_document(self, fixed: int) -> int | None:
        """In a prompt that has so many other tokens, and is followed by one."""
        if not self._cut.is_asked:
            return None
        room = self._cut.room(self._input_processor.admission.max_length - 1, fixed)
        return min(room, self._cut.max_tokens_per_doc or room)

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


@lru_cache(maxsize=64)
def _reading_params(**request_params: Any) -> SamplingParams:
    """Those of a request that generates nothing. Checking them anew would slow a short query."""
    return SamplingParams(max_tokens=0, **request_params).with_defaults({})


def _label_scores(labels: Labels, state: RequestState) -> list[float]:
    logits = np.asarray(state.pooled)
    if labels.activation == "sigmoid":
        return list(map(_sigmoid, logits))
    if labels.activation == "softmax":
        weights = np.exp(logits - logits.max())
        return list(map(float, weights / weights.sum()))
    return list(map(float, logits))


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, _MAX_EXPONENT)))


def _unit(vector: NDArray[np.float64]) -> NDArray[np.float64]:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
