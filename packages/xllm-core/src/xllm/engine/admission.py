"""Everything that can be wrong with a request is found here, before it enters the engine."""

import random
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from attrs import frozen

from xllm.engine.messages import LoadedAdapter, Request
from xllm.errors import TOO_LONG, RequestError
from xllm.params import SamplingParams


@frozen(kw_only=True)
class Admission:
    """Checks a prompt and its parameters against the model, and makes them a request."""

    vocab_size: int
    context: int
    """The most tokens in a sequence, prompt and output together."""
    pool_tokens: int
    eos_tokens: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    seeds: random.Random
    adapter: LoadedAdapter | None = None
    """For all the requests that it admits."""

    @property
    def max_length(self) -> int:
        """The longest sequence that can run: the context, or the KV cache if that is smaller."""
        return min(self.context, self.pool_tokens)

    def admit(
        self, prompt: list[int], params: SamplingParams, prompt_field: str = "prompt"
    ) -> Request:
        if not prompt:
            raise RequestError(prompt_field, "is empty")
        max_tokens = self._max_tokens(len(prompt), params, prompt_field)
        self.check_tokens(prompt_field, prompt)
        self._check_params(params, max_tokens)

        eos_tokens = () if params.ignore_eos else self.eos_tokens
        return Request(
            id=uuid.uuid4().hex,
            prompt=prompt,
            params=params.with_defaults(self.sampling_defaults),
            seed=self.seeds.getrandbits(64) if params.seed is None else int(params.seed),
            max_tokens=max_tokens,
            stop_tokens=frozenset((*params.stop_token_ids, *eos_tokens)),
            adapter=self.adapter,
        )

    def check_tokens(self, field: str, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                problem = f"token id {token} is outside the vocabulary of {self.vocab_size}"
                raise RequestError(field, problem)

    def _check_params(self, params: SamplingParams, max_tokens: int) -> None:
        self.check_tokens("stop_token_ids", params.stop_token_ids)
        self.check_tokens("logit_bias", params.logit_bias or ())
        if params.min_tokens > max_tokens:
            problem = f"is {params.min_tokens}, but at most {max_tokens} can be generated"
            raise RequestError("min_tokens", problem)
        for field in ("logprobs", "prompt_logprobs"):
            if (getattr(params, field) or 0) > self.vocab_size:
                problem = f"is more than the {self.vocab_size} tokens of the vocabulary"
                raise RequestError(field, problem)

    def _max_tokens(self, length: int, params: SamplingParams, prompt_field: str) -> int:
        """How many tokens the request may generate after a prompt of this length."""
        holder = "context" if self.max_length == self.context else "KV cache"
        bound = f"the {holder} holds {self.max_length} tokens"

        room = self.max_length - length
        needed = 0 if params.max_tokens == 0 else 1
        if room < needed:
            problem = f"has {length} tokens, which leaves no room: {bound}"
            raise RequestError(prompt_field, problem, TOO_LONG)

        if params.max_tokens is None:
            return room
        if params.max_tokens > room and not params.clamp_max_tokens:
            problem = f"is {params.max_tokens} and the prompt has {length} tokens, but {bound}"
            raise RequestError("max_tokens", problem, TOO_LONG)
        return min(int(params.max_tokens), room)
