"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from fastapi.responses import JSONResponse

from coppice import RequestError


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def from_request_error(cls, error: RequestError) -> "ApiError":
        return cls(400, str(error), error.field, error.code)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = self.message.encode(errors="replace").decode()  # it may quote a request's broken Unicode
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status)
