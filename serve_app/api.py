"""The HTTP routes. They check a request fully before replying, so that a stream never opens on a bad one."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from coppice import Delta, Request, RequestError
from coppice.config import ServerConfig
from coppice.pair import default_sampling
from coppice.request import RequestLimits
from coppice.text import Tokenizer

from .errors import ApiError
from .replies import ChatReply, Reply
from .resume import resuming
from .schemas import MOST_CHOICES, ChatRequest, CompletionRequest, Generation

MOST_BODY_BYTES = 32 * 2**20
_HEALTH_SECONDS = 10


class Backend(Protocol):
    """A running engine."""

    async def limits(self) -> RequestLimits: ...

    async def status(self) -> dict[str, Any]: ...

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]: ...


async def _body(http: HttpRequest) -> bytes:
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise ApiError(413, f"the body is over {MOST_BODY_BYTES} bytes; shorten it")
    return bytes(body)


class _Routes:
    def __init__(self, config: ServerConfig, backend: Backend) -> None:
        self._backend, self._config, self._key, self._open = backend, config, config.api_key, 0
        self._name, self._created = config.served_model_name or config.model, int(time.time())
        self._tokenizer, self._defaults = Tokenizer(config.model, config.chat_template), default_sampling(config)

    async def authorise(self, http: HttpRequest) -> None:
        scheme, _, sent = http.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(sent.encode("latin-1"), self._key.encode())
        ):
            raise ApiError(401, "send the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def health(self) -> Response:
        try:
            return JSONResponse({"status": "ok", **await asyncio.wait_for(self._backend.status(), _HEALTH_SECONDS)})
        except Exception as error:
            raise ApiError(503, f"the engine is not answering ({type(error).__name__}); see `serve status`") from error

    async def models(self) -> Response:
        limits = await self._backend.limits()
        model = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "coppice",
            "max_model_len": limits.max_model_len,
        }
        return JSONResponse({"object": "list", "data": [model]})

    async def chat(self, http: HttpRequest) -> Response:
        body = ChatRequest.parse(await _body(http))
        messages = [message.for_template() for message in body.messages]
        prompt = await asyncio.to_thread(self._tokenizer.encode_chat, messages, body.chat_template_kwargs)
        return await self._answer(ChatReply, body, [prompt])

    async def completions(self, http: HttpRequest) -> Response:
        body = CompletionRequest.parse(await _body(http))
        if len(body.prompt) * (body.n or 1) > MOST_CHOICES:
            raise RequestError("prompt", f"prompts times n may be at most {MOST_CHOICES}; send several requests")
        prompts = await asyncio.to_thread(
            lambda: [self._tokenizer.encode(p) if isinstance(p, str) else p for p in body.prompt]
        )
        return await self._answer(Reply, body, prompts)

    async def _generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        self._open += 1
        try:
            async with aclosing(resuming(self._backend.generate, request, self._config.recovery_timeout)) as deltas:
                async for delta in deltas:
                    yield delta
        finally:
            self._open -= 1

    async def _answer(self, kind: type[Reply], body: Generation, prompts: list[list[int]]) -> Response:
        if body.model and body.model != self._name:
            raise ApiError(
                404, f"model: {body.model!r} is not served here; use {self._name!r}", "model", "model_not_found"
            )
        samplings = [body.sampling(self._defaults, choice) for choice in range(body.n or 1)]
        reply, limits = (
            kind(self._name, self._tokenizer, prompts, samplings, body.stop or ()),
            await self._backend.limits(),
        )
        for request in reply.requests:
            try:
                limits.check(request)
            except RequestError as error:
                field = "messages" if kind is ChatReply and error.field == "prompt" else error.field
                raise RequestError(field, error.message, error.code) from None
        if self._open and self._open + len(reply.requests) > self._config.max_open_requests:
            raise ApiError(
                429,
                f"{self._open} requests are open and max_open_requests is {self._config.max_open_requests}; retry soon",
                code="rate_limit_exceeded",
            )
        if not body.stream:
            return JSONResponse(await reply.whole(self._generate))
        events = reply.events(self._generate, bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


async def _explain(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, RequestError):
        error = ApiError.from_request_error(error)
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{http.method} {http.url.path}: {error.detail}")
    assert isinstance(error, ApiError)
    return error.response()


def create_app(config: ServerConfig, backend: Backend) -> FastAPI:
    routes = _Routes(config, backend)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(routes.authorise)])
    v1.get("/models")(routes.models)
    v1.post("/chat/completions")(routes.chat)
    v1.post("/completions")(routes.completions)
    app = FastAPI(openapi_url=None)  # FastAPI's own pages load scripts from other hosts
    app.get("/health")(routes.health)
    app.include_router(v1)
    for kind in (ApiError, RequestError, HTTPException):
        app.add_exception_handler(kind, _explain)
    return app
