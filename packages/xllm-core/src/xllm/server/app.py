"""The routes."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from xllm.server.errors import ApiError, Json, json_response
from xllm.server.handler import GenerationHandler, TokenizerHandler
from xllm.server.middleware import ApiKeyMiddleware
from xllm.server.protocols.anthropic import CountBody, MessagesBody
from xllm.server.protocols.base import Body, Served
from xllm.server.protocols.chat import ChatBody
from xllm.server.protocols.completions import CompletionBody
from xllm.server.protocols.responses import ResponsesBody
from xllm.server.protocols.retrieval import EmbeddingsBody, RerankBody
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
}
_TOKENIZER_ROUTES: dict[str, tuple[Any, Callable[[Any, Served], Json]]] = {
    "/v1/messages/count_tokens": (CountBody, CountBody.count),
    "/tokenize": (TokenizeBody, TokenizeBody.tokenize),
    "/detokenize": (DetokenizeBody, DetokenizeBody.detokenize),
}


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(title="xllm", docs_url=None, redoc_url=None)
    for path, kind in PROTOCOLS.items():
        _add_post_route(app, path, kind, partial(GenerationHandler, service, kind))
    for path, (kind, method) in _TOKENIZER_ROUTES.items():
        _add_post_route(app, path, kind, partial(TokenizerHandler, service, kind, method=method))
    _add_get_routes(app, service)

    app.add_exception_handler(ApiError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    return ApiKeyMiddleware(app, service.config.api_key)


def _add_post_route(
    app: FastAPI, path: str, kind: Any, handler: Callable[[Request], Response]
) -> None:
    """FastAPI would parse the body on the event loop, so it only routes and writes the schema."""

    def signature(body: kind) -> Response:
        raise AssertionError("read for /openapi.json, and never called")

    async def handle(request: Request) -> Response:
        return handler(request)

    class UnparsedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            return handle

    app.router.add_api_route(
        path, signature, methods=["POST"], name=kind.__name__, route_class_override=UnparsedRoute
    )


def _add_get_routes(app: FastAPI, service: Service) -> None:
    served = service.served
    card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "xllm",
        "max_model_len": served.input_processor.admission.max_length,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        served.check_name(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        if service.llm.failure(service.config.step_timeout):
            return json_response({"status": "failed"}, 503)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        # On a thread, since it asks the engine.
        text = await asyncio.to_thread(generate_latest, service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)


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
