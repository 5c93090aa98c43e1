"""The routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from xllm.errors import GenerationError
from xllm.server.admin import ACTIONS, admin_routes
from xllm.server.audio_handler import TranscriptionHandler
from xllm.server.errors import ApiError, Json, json_response
from xllm.server.handler import GenerationHandler, TokenizerHandler
from xllm.server.middleware import ApiKeyMiddleware
from xllm.server.protocols.anthropic import CountBody, MessagesBody
from xllm.server.protocols.audio import TranscriptionBody, TranslationBody
from xllm.server.protocols.base import Body, Served
from xllm.server.protocols.chat import ChatBody
from xllm.server.protocols.completions import CompletionBody
from xllm.server.protocols.responses import ResponsesBody
from xllm.server.protocols.retrieval import ClassifyBody, EmbeddingsBody, RerankBody, RerankV2Body
from xllm.server.protocols.tokens import DetokenizeBody, TokenizeBody
from xllm.server.refusals import log_refusal
from xllm.server.service import Service

PROTOCOLS: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/rerank": RerankBody,
    "/v2/rerank": RerankV2Body,
    "/classify": ClassifyBody,
}
_AUDIO_ROUTES: dict[str, type[Body]] = {
    "/v1/audio/transcriptions": TranscriptionBody,
    "/v1/audio/translations": TranslationBody,
}
_TOKENIZER_ROUTES: dict[str, tuple[Any, Callable[[Any, Served], Json]]] = {
    "/v1/messages/count_tokens": (CountBody, CountBody.count),
    "/tokenize": (TokenizeBody, TokenizeBody.tokenize),
    "/detokenize": (DetokenizeBody, DetokenizeBody.detokenize),
}


def create_app(service: Service) -> ASGIApp:
    routes = [*_get_routes(service), *admin_routes(service)]
    for path, kind in PROTOCOLS.items():
        routes.append(_post_route(path, partial(GenerationHandler, service, kind)))
    for path, kind in _AUDIO_ROUTES.items():
        routes.append(_post_route(path, partial(TranscriptionHandler, service, kind)))
    for path, (kind, method) in _TOKENIZER_ROUTES.items():
        routes.append(_post_route(path, partial(TokenizerHandler, service, kind, method=method)))

    app = Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    guarded = ApiKeyMiddleware(app, service.config, admin_paths=ACTIONS)
    if not service.config.allowed_origins:
        return guarded
    return CORSMiddleware(  # outermost, since a browser's preflight request has no key
        guarded,
        allow_origins=service.config.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )


def _post_route(path: str, handler: Callable[[Request], Response]) -> Route:
    async def handle(request: Request) -> Response:
        return handler(request)

    return Route(path, handle, methods=["POST"])


@cache
def _openapi_schema() -> Json:
    """FastAPI only writes this. It is slow to import, and would parse bodies on the event loop."""
    from fastapi import FastAPI

    def with_body(kind: Any) -> Callable[..., None]:
        def signature(body: kind) -> None: ...

        return signature

    app = FastAPI(title="xllm")
    bodies = {**PROTOCOLS, **{path: kind for path, (kind, _) in _TOKENIZER_ROUTES.items()}}
    for path, kind in bodies.items():
        app.post(path, name=kind.__name__)(with_body(kind))
    for path, kind in _AUDIO_ROUTES.items():
        form = {"multipart/form-data": {"schema": kind.model_json_schema()}}
        described = {"requestBody": {"required": True, "content": form}}
        app.post(path, name=kind.__name__, openapi_extra=described)(lambda: None)
    for path in ("/v1/models", "/health", "/metrics"):
        app.get(path, name=path.rpartition("/")[2])(lambda: None)

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> None: ...

    return app.openapi()


def _get_routes(service: Service) -> list[Route]:
    started = int(time.time())

    def card(name: str) -> Json:
        model = service.models.find(name)
        is_adapter = name in model.llm.lora_paths
        facts: Json = {"parent": model.name} if is_adapter else {}
        with suppress(GenerationError):  # it is not loaded
            facts["max_model_len"] = model.llm.input_processor.admission.max_length
        return {
            "id": name if name in model.names else model.name,
            "object": "model",
            "created": started,
            "owned_by": "xllm",
            **facts,
        }

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, service.models.names))})

    async def model(request: Request) -> Response:
        return json_response(card(request.path_params["name"]))

    async def health(request: Request) -> Response:
        if service.models.failure(service.config.step_timeout):
            return json_response({"status": "failed"}, 503)
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        # On a thread, since it asks the engine.
        text = await asyncio.to_thread(generate_latest, service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def openapi(request: Request) -> Response:
        return json_response(await asyncio.to_thread(_openapi_schema))

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/openapi.json", openapi),
    ]


async def _refuse(request: Request, error: Exception) -> Response:
    """For an unknown path, method or model."""
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, error.detail)
    assert isinstance(error, ApiError)

    path = request.scope["path"]
    log_refusal(path, error)
    return error.response(path, headers)
