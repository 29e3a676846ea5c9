"""Errors in OpenAI's shape."""

import logging
from typing import Any

from pydantic import ValidationError

from moot.core.errors import InputError, MootError, describe

MAX_MESSAGE_CHARS = 1000

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

logger = logging.getLogger("moot.server")


class ApiError(MootError):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARS])
        self.status = status
        self.param = param and param[:MAX_MESSAGE_CHARS]
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    """What the client is told. The details of an unexpected failure go only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        place = error.errors()[0]["loc"]
        return ApiError(400, describe(error), param=str(place[0]) if place else None)
    if isinstance(error, MootError):
        return ApiError(400 if isinstance(error, InputError) else 500, describe(error))
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "the request failed inside the server; its log says why")
