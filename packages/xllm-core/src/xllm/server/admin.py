"""The routes that change what is served: sleep, pause, new weights and adapters."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from xllm.console import log
from xllm.errors import GenerationError, RequestError, XllmError, describe
from xllm.server import bodies
from xllm.server.errors import ApiError, json_response
from xllm.server.hosting import HostedModel, HostedModels
from xllm.server.protocols.fields import Fields
from xllm.server.service import Service


class Arguments(Fields):
    """From a request's query string and its JSON body, if it has one."""

    model: str | None = Field(None, validation_alias=AliasChoices("model", "model_id"))
    mode: Literal["wait", "abort", "keep"] = "wait"
    checkpoint_path: str | None = None
    lora_name: str | None = None
    lora_path: str | None = None

    def required(self, name: str) -> str:
        value: str | None = getattr(self, name)
        if not value:
            raise RequestError(name, "is required")
        return value


async def _pause(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    model.is_paused = True
    _freeze(model, arguments.mode == "keep")
    models.notify()
    if arguments.mode != "keep":
        _abort_if_asked(model, arguments)
        await models.drain(model)


async def _resume(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    model.is_paused = False
    _freeze(model, False)


async def _sleep(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    _abort_if_asked(model, arguments)
    await models.unload(model)
    model.stays_asleep = True


async def _wake_up(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    await models.load(model)
    model.stays_asleep = False


async def _update_weights(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    path = arguments.required("checkpoint_path")
    _abort_if_asked(model, arguments)
    await models.load(model, path)
    model.stays_asleep = False


async def _load_adapter(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    name = arguments.required("lora_name")
    if name in models.names and name not in model.llm.lora_paths:
        raise RequestError("lora_name", "is the name of a model, or of another model's adapter")
    path = arguments.required("lora_path")
    if not model.stays_asleep:
        await models.load(model)
    await asyncio.to_thread(model.llm.load_lora, name, path)


async def _unload_adapter(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    name = arguments.required("lora_name")
    await asyncio.to_thread(models.find(name).llm.unload_lora, name)


async def _report(models: HostedModels, model: HostedModel, arguments: Arguments) -> None:
    """Changes nothing."""


def _freeze(model: HostedModel, is_frozen: bool) -> None:
    model.is_frozen = is_frozen
    if model.requests or not is_frozen:
        model.llm.freeze(is_frozen)


def _abort_if_asked(model: HostedModel, arguments: Arguments) -> None:
    if arguments.mode == "abort":
        _freeze(model, False)
        for interrupt in model.requests:
            interrupt(ApiError(503, "the request was aborted by an admin"))


Action = Callable[[HostedModels, HostedModel, Arguments], Awaitable[None]]

ACTIONS: dict[str, Action] = {
    "/pause": _pause,
    "/resume": _resume,
    "/sleep": _sleep,
    "/wake_up": _wake_up,
    "/wakeup": _wake_up,
    "/update_weights": _update_weights,
    "/v1/load_lora_adapter": _load_adapter,
    "/v1/unload_lora_adapter": _unload_adapter,
    "/is_sleeping": _report,
    "/is_paused": _report,
}


def admin_routes(service: Service) -> list[Route]:
    """They do not count as concurrent requests, or those that a pause holds could keep them out."""
    return [
        Route(
            path,
            partial(_answer, service, action),
            methods=["GET" if action is _report else "POST"],
        )
        for path, action in ACTIONS.items()
    ]


async def _answer(service: Service, action: Action, request: Request) -> Response:
    if not service.config.admin_key:
        raise ApiError(404, "this route is off; start the server with --admin-key")

    models = service.models
    try:
        arguments = await _read_arguments(service, request)
        arguments.check_fields()
        model = models.find(arguments.model)
        await action(models, model, arguments)
    except RequestError as error:
        raise ApiError.refusing(error) from None
    except GenerationError as error:
        raise ApiError(503, str(error)) from None
    except (XllmError, OSError) as error:
        raise ApiError(400, describe(error)) from None
    finally:
        models.notify()

    if action is not _report:
        log.info("admin request", route=request.scope["path"], model=model.name)
    state = {"is_sleeping": not model.is_loaded, "is_paused": model.is_paused}
    return json_response({"model": model.name, **state})


async def _read_arguments(service: Service, request: Request) -> Arguments:
    headers = request.headers
    query = bodies.validate(Arguments, dict(request.query_params))
    if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
        return query

    reservation = bodies.Reservation(service.body_memory)
    try:
        document = await bodies.read_body(request, reservation)
    finally:
        reservation.resize(0)
    if len(document) > bodies.SMALL_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {bodies.SMALL_BODY_BYTES} bytes")
    body = bodies.parse_small_body(Arguments, document)
    return query.model_copy(update=body.model_dump(exclude_unset=True))
