"""The routes."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from xllm.errors import RequestError
from xllm.server.errors import ApiError, json_response
from xllm.server.handler import RequestHandler, Service
from xllm.server.middleware import GuardMiddleware
from xllm.server.protocols.anthropic import CountBody, MessagesBody
from xllm.server.protocols.base import Body
from xllm.server.protocols.chat import ChatBody
from xllm.server.protocols.completions import CompletionBody
from xllm.server.protocols.responses import ResponsesBody
from xllm.server.protocols.retrieval import EmbeddingsBody, RerankBody
from xllm.server.protocols.tokens import DetokenizeBody, TokenizeBody

PROTOCOLS: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
}


def create_app(service: Service) -> ASGIApp:
    app, served = FastAPI(title="xllm", docs_url=None, redoc_url=None), service.served
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "xllm"}
    card["max_model_len"] = served.input_processor.admission.max_length

    for path, kind in PROTOCOLS.items():
        app.post(path, name=kind.__name__)(_endpoint(service, kind))

    @app.post("/v1/messages/count_tokens")
    def count_tokens(body: CountBody) -> Response:
        return json_response(body.count(served))

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        return json_response(body.tokenize(served))

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        return json_response(body.detokenize(served))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        served.check_name(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        failed = service.llm.failure(service.config.step_timeout)
        return json_response({"status": "failed" if failed else "ok"}, 503 if failed else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if path in PROTOCOLS and request.method == "POST":
            service.metrics.requests.labels("invalid").inc()
        return _as_api_error(error).response(path, getattr(error, "headers", None))

    for failure in (ApiError, RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(failure, refuse)
    return GuardMiddleware(app, service.config.api_key)


def _endpoint(service: Service, kind: Any) -> Callable[..., Awaitable[Response]]:
    async def generate(body: kind) -> Response:
        return RequestHandler(service, body)

    return generate


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, RequestValidationError):
        return ApiError.invalid(error.errors())
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, RequestError):
        return ApiError.refusing(error)
    assert isinstance(error, ApiError)
    return error
