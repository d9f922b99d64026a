"""The HTTP routes. They check a request fully before replying, so that a stream never opens on a bad one."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from importlib import metadata, resources
from typing import Any, Protocol, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from coppice import Delta, Request, RequestError
from coppice.config import ServerConfig
from coppice.pair import default_sampling
from coppice.request import RequestLimits
from coppice.text.conversation_log import ConversationLog

from ..resume import Resumer
from .chat.template import Template
from .dialects.bodies import Body, Generation
from .dialects.chat_completions import ChatBody
from .dialects.completions import CompletionBody
from .dialects.messages import MessageBody
from .dialects.replies import StreamedRefusal
from .dialects.responses import ResponseBody
from .dialects.tokens import DetokenizeBody, TokenizeBody
from .door import SOCKET_BYTES, HeldReply, Intake, Places, while_connected
from .errors import ApiError
from .keys import Keys
from .limits import MOST_BODY_BYTES, BoundedTokenizer
from .metrics import Metrics

_HEALTH_SECONDS = 10
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
B = TypeVar("B", bound=Body)
T = TypeVar("T")


class Backend(Protocol):
    """A running engine."""

    async def limits(self) -> RequestLimits: ...

    async def status(self) -> dict[str, Any]: ...

    async def reset_prefix_cache(self) -> None: ...

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]: ...


def _json(data: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(data), status, headers, media_type="application/json")


@contextmanager
def _in_terms_of(body: Body) -> Iterator[None]:
    """Errors raised within name the body's own fields."""
    try:
        yield
    except RequestError as error:
        raise RequestError(body.field_name(error.field), error.message, error.code) from None
    except RecursionError:  # the limits on depth leave room, but a template can nest things further
        raise ApiError(400, "the body: nests too deeply; flatten it", code="request_too_complex") from None


class _Routes:
    def __init__(self, config: ServerConfig, backend: Backend) -> None:
        self._backend = backend
        self._config = config
        self._keys = Keys(config.api_keys)
        self._intake = Intake()
        self._places = Places(config.max_open_requests)
        self._resumer = Resumer(backend.generate, config.recovery_timeout)
        self._name = config.served_model_name or config.model
        self._names = list(dict.fromkeys([self._name, *(config.served_model_aliases or ())]))
        self._created = int(time.time())
        self._tokenizer = BoundedTokenizer(config.tokenizer_source, config.chat_template, config.allow_control_tokens)
        self._template = Template(
            self._tokenizer, config.default_chat_template_kwargs, config.allowed_media_domains or ()
        )
        self._defaults = default_sampling(config)
        self._metrics = Metrics(self._name)
        self._log = ConversationLog(config.log_conversations) if config.log_conversations else None

    async def authorise(self, http: HttpRequest) -> None:
        http.state.tenant = self._keys.tenant(http.headers)

    async def page(self) -> Response:
        page = resources.files(__package__).joinpath("page.html").read_bytes()
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    async def version(self) -> Response:
        return _json({"version": metadata.version("coppice")})

    async def health(self) -> Response:
        try:
            return _json({"status": "ok", **await asyncio.wait_for(self._backend.status(), _HEALTH_SECONDS)})
        except Exception as error:
            raise _down(error) from error

    async def metrics(self) -> Response:
        try:
            status = await asyncio.wait_for(self._backend.status(), _HEALTH_SECONDS)
        except Exception:
            status = None
        body, content_type = self._metrics.render(status)
        return Response(body, headers={"Content-Type": content_type})

    async def reset_prefix_cache(self) -> Response:
        try:
            await self._backend.reset_prefix_cache()
        except Exception as error:
            raise _down(error) from error
        return _json({"success": True})

    async def _limits(self) -> RequestLimits:
        try:
            return await self._backend.limits()
        except Exception as error:
            raise _down(error) from error

    def _check_name(self, name: str) -> None:
        if name not in self._names and not self._config.accept_any_model:
            message = f"model: {name!r:.300} is not served here; use {self._name!r}, or set accept_any_model"
            raise ApiError(404, message, "model", "model_not_found")

    async def _described(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "coppice",
            "max_model_len": (await self._limits()).max_model_len,
        }

    async def models(self) -> Response:
        return _json({"object": "list", "data": [await self._described(name) for name in self._names]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return _json(await self._described(name))

    async def _read(self, http: HttpRequest, kind: type[B], work: Callable[[B, RequestLimits], T]) -> tuple[B, T]:
        """The body and what `work` makes of it, both off the event loop."""

        def read(raw: bytes, limits: RequestLimits) -> tuple[B, T | None]:
            """The work is left undone if it has images to open."""
            body = kind.parse(raw, http.state.tenant)
            self._check_name(body.model or self._name)
            with _in_terms_of(body):
                must_wait = limits.vision and body.shows_images(self._template)
                return body, None if must_wait else work(body, limits)

        async with self._intake.body(http, MOST_BODY_BYTES) as raw:
            limits = await self._limits()
            self._tokenizer.max_model_len = limits.max_model_len
            self._template.images.limits = limits
            body, made = await self._intake.parse(raw, lambda: read(raw, limits))
            if made is None:
                with _in_terms_of(body):
                    made = await self._intake.open_images(lambda: work(body, limits))
            return body, made

    def _of_any_size(self, http: HttpRequest, reply: dict[str, Any]) -> Response:
        """A large reply takes a place until it has been read."""
        text = json.dumps(reply)
        until_sent = AsyncExitStack()
        if len(text) > SOCKET_BYTES:
            until_sent.callback(self._places.take(http.scope, 1))
        return HeldReply.whole(text, until_sent.aclose, self._places.unread(http.scope, 1))

    async def tokenize(self, http: HttpRequest) -> Response:
        _, reply = await self._read(
            http, TokenizeBody, lambda body, limits: body.tokenize(self._template, limits.max_model_len)
        )
        return self._of_any_size(http, reply)

    async def detokenize(self, http: HttpRequest) -> Response:
        _, reply = await self._read(
            http, DetokenizeBody, lambda body, limits: body.detokenize(self._template, limits.vocab_size)
        )
        return self._of_any_size(http, reply)

    async def count_tokens(self, http: HttpRequest) -> Response:
        _, (prompt,) = await self._read(http, MessageBody, lambda body, _: body.prompts(self._template))
        return _json({"input_tokens": len(prompt.token_ids)})

    def answering(self, kind: type[Generation]) -> Callable[[HttpRequest], Any]:
        async def answer(http: HttpRequest) -> Response:
            self._places.check(http.scope, 1)  # a full server does not even parse
            body, run = await self._read(
                http, kind, lambda body, limits: body.prepare(self._name, self._template, self._defaults, limits)
            )
            async with AsyncExitStack() as until_answered:
                until_answered.callback(self._places.take(http.scope, len(run.choices)))
                unread = self._places.unread(http.scope, len(run.choices))
                await run.try_grammar(await self._limits())
                reply = body.reply(run)
                updates = run.updates(self._resumer.generate, self._metrics, self._log)
                if not body.stream:
                    whole = await while_connected(http.receive, reply.whole(updates))
                    return HeldReply.whole(json.dumps(whole), until_answered.pop_all().aclose, unread)
                events = await until_answered.enter_async_context(aclosing(reply.events(updates)))
                return HeldReply.events(events, until_answered.pop_all().aclose, unread)

        return answer

    async def refuse(self, http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestError):
            error = ApiError.from_request_error(error)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{http.method} {http.url.path}: {error.detail}")
        assert isinstance(error, ApiError)
        route = getattr(http.scope.get("route"), "path", "-")  # a path that is no route is the client's own text
        self._metrics.refused(route, error)
        if isinstance(error, StreamedRefusal):
            return Response(error.events, media_type="text/event-stream")
        body = error.anthropic_body() if "/v1/messages" in http.url.path else error.body()
        return _json(body, error.status, error.headers())


def _down(error: Exception) -> ApiError:
    return ApiError(503, f"the engine is not answering ({type(error).__name__}); see `serve status`")


def create_app(config: ServerConfig, backend: Backend) -> FastAPI:
    routes = _Routes(config, backend)
    keyed = APIRouter(dependencies=[Depends(routes.authorise)])
    keyed.post("/v1/chat/completions")(routes.answering(ChatBody))
    keyed.post("/v1/completions")(routes.answering(CompletionBody))
    keyed.post("/v1/responses")(routes.answering(ResponseBody))
    keyed.post("/v1/messages")(routes.answering(MessageBody))
    keyed.post("/v1/messages/count_tokens")(routes.count_tokens)
    keyed.get("/v1/models")(routes.models)
    keyed.get("/v1/models/{name:path}")(routes.model)
    keyed.post("/tokenize")(routes.tokenize)
    keyed.post("/detokenize")(routes.detokenize)
    for path in ("/reset_prefix_cache", "/flush_cache"):  # vLLM's name, and SGLang's
        keyed.post(path)(routes.reset_prefix_cache)
    app = FastAPI(openapi_url=None)  # FastAPI's own pages load scripts from other hosts
    app.get("/")(routes.page)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/version")(routes.version)
    app.include_router(keyed)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=config.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    for kind in (ApiError, RequestError, HTTPException):
        app.add_exception_handler(kind, routes.refuse)
    return app
