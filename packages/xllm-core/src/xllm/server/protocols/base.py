"""What the protocols have in common: a body that starts generations, and a reply that reports them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from xllm.errors import RequestError
from xllm.frontend.input_processor import InputProcessor
from xllm.frontend.output_processor import RequestState
from xllm.outputs import Delta, Usage
from xllm.params import SamplingParams
from xllm.server.errors import ApiError, Json, to_json

MAX_MESSAGES = 10_000
MAX_SALT_LENGTH = 1024
REQUEST_ID = r"^[A-Za-z0-9_.:@/+=-]{1,128}$"

RequestId = Annotated[str, Field(pattern=REQUEST_ID)]


class Served(NamedTuple):
    input_processor: InputProcessor
    name: str
    strict: bool = False
    """Whether a request that names another model is refused, rather than answered by this one."""
    tenant: str = ""
    """Stands for the request's API key. Tenants share no cached page."""

    def cache_salt(self, chosen: str | None) -> str | None:
        """The tenant and the client's salt as one string, which no other pair gives."""
        if not self.tenant and not chosen:
            return None
        return to_json([self.tenant, chosen or ""])

    def check_name(self, name: str | None) -> None:
        if self.strict and name and name != self.name:
            raise ApiError(
                404, f"model: this server has {self.name!r} only", "model", "model_not_found"
            )


class Fields(BaseModel):
    """An unknown field is refused, never ignored. A null is the same as no field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Reply(ABC):
    """Turns deltas into a protocol's events. The whole reply is the sum of the same deltas."""

    def __init__(self, reply_id: str, model: str, states: list[RequestState]) -> None:
        self.id, self.model, self.states, self.created = reply_id, model, states, int(time.time())

    @property
    def usage(self) -> Usage:
        each = [state.output.usage for state in self.states]
        return Usage(
            sum(usage.num_prompt_tokens for usage in each),
            sum(usage.num_generated_tokens for usage in each),
            sum(usage.num_cached_tokens for usage in each),
        )

    @abstractmethod
    def events(self, place: int, delta: Delta) -> Iterable[Json]:
        """For a delta of `generations[place]`."""

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """Called once every delta has been through `events`."""

    def frames(self, events: Iterable[Json]) -> str:
        """As server-sent events."""
        return "".join(f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events)

    def last_frames(self) -> str:
        return self.frames(self.closing())

    def failure(self, error: ApiError, path: str) -> Json:
        """The event that ends a stream which has failed."""
        return error.body(path)


class Body(Fields, ABC):
    """A request to the engine. These fields mean the same in every protocol."""

    spellings: ClassVar[Mapping[str, str]] = {}
    """The protocol's name for each field that `SamplingParams` or `InputProcessor` names otherwise."""

    model: str | None = None
    stream: bool = False
    request_id: RequestId | None = None
    x_request_id: RequestId | None = None
    priority: str = "DEFAULT"
    offline: bool = False
    cache_salt: str | None = Field(None, max_length=MAX_SALT_LENGTH)
    # Accepted because they ask nothing of the output.
    user: str | None = None
    metadata: Json | None = None
    service_tier: str | None = None
    service_request_id: str | None = None
    x_request_time: str | int | None = None

    def start(self, served: Served, request_id: str) -> Reply:
        """Validate and tokenize, which may be slow. Nothing runs yet."""
        served.check_name(self.model)
        salted = self.model_copy(update={"cache_salt": served.cache_salt(self.cache_salt)})
        try:
            return salted.reply(served, request_id)
        except RequestError as error:
            raise ApiError.refusing(
                RequestError(self.spelling(error.field), error.problem, error.code)
            ) from None

    @abstractmethod
    def reply(self, served: Served, request_id: str) -> Reply: ...

    def spelling(self, field: str) -> str:
        return self.spellings.get(field, field)


class SamplingBody(Body):
    """A request to generate."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    thinking_token_budget: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: list[int] = []
    skip_special_tokens: bool = True
    beam_width: Literal[0, 1] = 0

    def params(self, **others: Any) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in _SAMPLING}, **others)


_SAMPLING = [name for name in SamplingBody.model_fields if hasattr(SamplingParams, name)]
