"""The most that one request can make the server hold or send."""

from attrs import evolve

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.params import SamplingParams

MAX_MESSAGES = 10_000
"""Also the parts of one message."""
MAX_SALT_LENGTH = 1024
MAX_SEQUENCES = 4096
"""Prompts times choices, or times beams."""
MAX_TOTAL_TOKENS = 8_000_000
"""Of prompt and output, summed over the choices."""
MAX_TOTAL_LOGPROBS = 1_000_000
"""A token counts once, and once more for each alternative to it."""
MAX_TOTAL_BIASES = 250_000
"""The entries of `logit_bias` and `bad_words`, times the choices."""


def check_total(field: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(field, f"brings the request to {count} {what}; the limit is {limit}")


class RequestBudget:
    """Adds up what the prompts of one request may come to, and refuses too much."""

    def __init__(self, params: SamplingParams, num_prompts: int = 1) -> None:
        sequences = num_prompts * params.num_sequences
        biases = sequences * (len(params.logit_bias or ()) + len(params.bad_words))
        check_total("prompt", "choices", sequences, MAX_SEQUENCES)
        check_total("logit_bias", "biases over its choices", biases, MAX_TOTAL_BIASES)

        self._params = params
        self._tokens = 0
        self._logprobs = 0

    def add(self, state: RequestState) -> None:
        """A request without `max_tokens` is not refused for its output, which ends at the limit."""
        params = self._params
        prompt_length = len(state.request.prompt)
        if params.max_tokens is None:
            room = max(self._longest_output(prompt_length), params.min_tokens, 1)
            state.request = evolve(state.request, max_tokens=min(state.request.max_tokens, room))

        output_length = state.request.max_tokens
        prompt_logprobs = prompt_length * _entries(params.prompt_logprobs)
        output_logprobs = output_length * _entries(params.logprobs)
        self._tokens += params.num_sequences * (prompt_length + output_length)
        self._logprobs += params.num_sequences * (prompt_logprobs + output_logprobs)

        field = "n" if params.n > 1 else "max_tokens"
        check_total(field, "tokens over its choices", self._tokens, MAX_TOTAL_TOKENS)
        check_total("logprobs", "logprobs", self._logprobs, MAX_TOTAL_LOGPROBS)

    def _longest_output(self, prompt_length: int) -> int:
        params = self._params
        longest = MAX_TOTAL_TOKENS // params.num_sequences - prompt_length
        if params.logprobs is None:
            return longest
        each_token = params.num_sequences * _entries(params.logprobs)
        return min(longest, MAX_TOTAL_LOGPROBS // each_token)


def _entries(logprobs: int | None) -> int:
    """How many logprobs each token has."""
    return 0 if logprobs is None else logprobs + 1
