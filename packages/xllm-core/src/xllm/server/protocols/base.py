"""What the protocols share: a body that starts generations, and a reply that reports them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, field_validator

from xllm.errors import GenerationError, RequestError, renaming_fields
from xllm.frontend.input_processor import InputProcessor
from xllm.frontend.output_processor import RequestState
from xllm.outputs import Delta, Usage
from xllm.params import MAX_BAD_WORDS, MAX_STOP_TOKENS, SamplingParams
from xllm.server.errors import ApiError, Json, to_json
from xllm.server.protocols.fields import Fields, at_most
from xllm.server.protocols.limits import MAX_SALT_LENGTH
from xllm.server.protocols.unsupported import GENERATION

REQUEST_ID = r"^[A-Za-z0-9_.:@/+=-]{1,128}$"

RequestId = Annotated[str, Field(pattern=REQUEST_ID)]


class Served(NamedTuple):
    """The model, as one client sees it."""

    input_processor: InputProcessor
    name: str
    tenant: str = ""
    """Stands for the request's API key. Tenants share no cached page."""

    def cache_salt(self, chosen: str | None) -> str | None:
        """The tenant and the client's salt as one string, which no other pair gives."""
        if not self.tenant and not chosen:
            return None
        return to_json([self.tenant, chosen or ""])

    def named(self, name: str | None) -> "Served":
        """What a request with this `model` field is served by: the model, or an adapter of it."""
        processor = self.input_processor
        if not name or name == self.name:
            return self
        if adapter := processor.adapters.get(name):
            return self._replace(input_processor=processor.with_adapter(adapter), name=name)

        # A misspelt adapter must not get the base model's answer.
        if processor.adapters.is_enabled:
            raise unknown_model([self.name, *sorted(processor.adapters.paths)])
        return self


def unknown_model(known: list[str]) -> ApiError:
    message = f"model: is not served; this server has {', '.join(map(repr, known))} only"
    return ApiError(404, message, "model", "model_not_found")


class Reply(ABC):
    """Turns deltas into a protocol's events. The whole reply is the sum of the same deltas."""

    keep_alive: ClassVar[str] = ": keep-alive\n\n"
    """What a stream sends while it has nothing to say."""

    def __init__(self, reply_id: str, model: str, states: list[RequestState]) -> None:
        self.id = reply_id
        self.model = model
        self.states = states
        self.created = int(time.time())

    @property
    def usage(self) -> Usage:
        each = [state.output.usage for state in self.states]
        return Usage(
            sum(usage.num_prompt_tokens for usage in each),
            sum(usage.num_generated_tokens for usage in each),
            sum(usage.num_cached_tokens for usage in each),
        )

    @abstractmethod
    def events(self, prompt_index: int, delta: Delta) -> Iterable[Json]:
        """The events for a delta of `states[prompt_index]`."""

    @abstractmethod
    def closing(self) -> Iterable[Json]:
        """The events that end a stream."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply in one piece, once every delta has been through `events`. May be slow."""

    def frames(self, events: Iterable[Json]) -> str:
        """The events as server-sent events."""
        return "".join(f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events)

    def delta_frames(self, prompt_index: int, delta: Delta) -> str:
        """The frames of a delta's events."""
        return self.frames(self.events(prompt_index, delta))

    def last_frames(self) -> str:
        return self.frames(self.closing())

    def failure(self, error: ApiError, path: str) -> Json:
        """The event that ends a stream which has failed."""
        return error.body(path)


class ModelBody(Fields):
    """The body of a request about the model."""

    model: str | None = None

    def check(self, served: Served) -> None:
        served.named(self.model)
        self.check_fields()


class Body(ModelBody, ABC):
    """A request to the engine. These fields mean the same in every protocol."""

    spellings: ClassVar[Mapping[str, str]] = {}
    """The protocol's name for each field that the frontend names otherwise."""

    stream: bool = False
    request_id: RequestId | None = None
    x_request_id: RequestId | None = None
    priority: str = "DEFAULT"
    offline: bool = False
    ttft_slo_ms: float | None = None
    tpot_slo_ms: float | None = None
    ttlt_slo_ms: float | None = None
    cache_salt: str | None = Field(None, max_length=MAX_SALT_LENGTH)

    @field_validator("priority", mode="before")
    @classmethod
    def _from_a_number(cls, priority: object) -> object:
        """vLLM's priorities are integers, and lower ones come first."""
        if type(priority) is not int:
            return priority
        return "HIGH" if priority < 0 else "LOW" if priority > 0 else "DEFAULT"

    @property
    def starts_quickly(self) -> bool:
        """Whether `start` takes less time than handing it to a thread would."""
        return False

    def start(self, served: Served, request_id: str) -> Reply:
        """Validate and tokenize, which may be slow. Nothing runs yet."""
        salted = self.model_copy(update={"cache_salt": served.cache_salt(self.cache_salt)})
        try:
            served = served.named(self.model)
            self.check(served)
            with renaming_fields(self._spell_path):
                return salted.reply(served, request_id)
        except RequestError as error:
            raise ApiError.refusing(error) from None

    @contextmanager
    def taking_blame(self) -> Iterator[None]:
        """Turn a failure that one of these fields causes while generating into a refusal."""
        try:
            yield
        except GenerationError as error:
            if error.field is None:
                raise
            problem = str(error).removeprefix(f"{error.field}: ")
            raise ApiError.refusing(RequestError(self._spell_path(error.field), problem)) from None

    @abstractmethod
    def reply(self, served: Served, request_id: str) -> Reply: ...

    def spelling(self, field: str) -> str:
        return self.spellings.get(field, field)

    def _spell_path(self, path: str) -> str:
        field, bracket, rest = path.partition("[")
        return self.spelling(field) + bracket + rest


class SamplingBody(Body):
    """A request to generate."""

    unsupported = GENERATION

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], at_most(MAX_STOP_TOKENS)] = []
    bad_words: Annotated[list[str], at_most(MAX_BAD_WORDS)] = []
    skip_special_tokens: bool = True
    thinking_token_budget: int | None = None

    def params(self, **others: Any) -> SamplingParams:
        """`max_tokens` is clamped: clients choose it for other models, and count no tokens."""
        shared = {name: getattr(self, name) for name in _SAMPLING}
        return SamplingParams(**shared | others, clamp_max_tokens=True)


_SAMPLING = [name for name in SamplingBody.model_fields if hasattr(SamplingParams, name)]
