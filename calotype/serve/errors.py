"""Every failure as OpenAI's error object, with its status and without the server's paths."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from calotype.client import Result
from calotype.errors import CalotypeError, EngineDeadError, InvalidRequestError, QueueFullError, describe
from calotype.logs import get_logger

logger = get_logger(__name__)

_ABSOLUTE_PATH = re.compile(r"(?<![\w/:])/[^\s'\"/]+/[^\s'\",;:]*")
_MAX_MESSAGE = 1000  # messages quote what the caller sent
UPLOAD_ONLY = "upload pictures as files in multipart/form-data; paths, URLs and file ids are not read"
_ONLY_NEUTRAL = {
    "moderation": "can only be 'auto' or 'low': this server has no content filter",
    "style": "can only be 'natural': describe a style in the prompt",
    "input_fidelity": "can only be 'low': input pictures are always read in the same way",
}


class ApiError(HTTPException):
    """An `HTTPException`, because FastAPI lets only those out of the reading of a body."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:_MAX_MESSAGE], headers)
        self.param = param and param[:_MAX_MESSAGE]
        self.code = code

    @property
    def kind(self) -> str:
        if self.status_code >= 500:
            return "server_error"
        return "rate_limit_error" if self.status_code == 429 else "invalid_request_error"

    def as_json(self) -> str:
        error = {"message": self.detail, "type": self.kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})  # which, unlike pydantic, escapes lone surrogates

    def as_response(self) -> Response:
        return Response(self.as_json(), self.status_code, self.headers, "application/json")


def unavailable(state: str) -> ApiError:
    """The refusal of a server that is not ready."""
    if state == "loading":
        return ApiError(503, "the model is still loading", code="loading", headers={"Retry-After": "5"})
    return ApiError(503, f"the engine has stopped taking requests, as its state is {state}", code="unavailable")


def too_busy(message: str) -> ApiError:
    return ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})


@contextlib.contextmanager
def as_not_found(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ApiError(404, f"there is no such {what}; it may have expired", code="not_found") from None


def explain(error: Exception, request_id: str, loras: Mapping[str, str]) -> ApiError:
    """What a caller is told. The causes of the server's own failures go to the log alone."""
    match error:
        case ApiError():
            return error
        case HTTPException() | QueueFullError() if isinstance(error.__cause__, OSError | MemoryError):
            # The host is short of something, though FastAPI blames the body for any failure to read it.
            return _no_room(request_id, f"cannot keep its body: {describe(error.__cause__)}")
        case OSError():
            return _no_room(request_id, f"cannot use the store: {describe(error)}")
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _first_complaint(error)
        case InvalidRequestError():
            return ApiError(400, without_paths(str(error), loras))
        case QueueFullError():
            return too_busy(without_paths(str(error), loras))
        case EngineDeadError():
            return unavailable("failed")
    logger.error("request %s: %s", request_id, error, exc_info=None if isinstance(error, CalotypeError) else error)
    return ApiError(500, f"request {request_id} failed; the server's log has the cause")


def _no_room(request_id: str, cause: str) -> ApiError:
    logger.error("request %s: %s", request_id, cause)
    message = f"the server has no room for request {request_id}; its log has the cause"
    return ApiError(503, message, code="no_room", headers={"Retry-After": "5"})


def _first_complaint(error: RequestValidationError) -> ApiError:
    complaint = error.errors()[0]
    name = next((part for part in complaint["loc"][1:] if isinstance(part, str)), None)
    if name is None:
        return ApiError(400, f"the body must be a JSON object, sent as application/json: {complaint['msg']}")
    if name.removesuffix("[]") in ("image", "mask", "input_reference"):
        return ApiError(400, f"{name}: {UPLOAD_ONLY}", param=name)
    if name == "size":
        return ApiError(400, "size must match the pattern WIDTHxHEIGHT, as 1280x704 does, or be auto", param=name)
    if name in _ONLY_NEUTRAL:
        return ApiError(400, f"{name} {_ONLY_NEUTRAL[name]}", param=name, code="unsupported_parameter")
    return ApiError(400, f"{name}: {complaint['msg']}", param=name)


def warnings_of(result: Result, loras: Mapping[str, str]) -> list[str]:
    return [without_paths(warning, loras) for warning in result.warnings]


def without_paths(message: str, loras: Mapping[str, str]) -> str:
    # The longest first, and by name rather than by pattern, because a path may have spaces.
    for name, path in sorted(loras.items(), key=lambda item: -len(item[1])):
        message = message.replace(path, name)
    return _ABSOLUTE_PATH.sub("(a file on the server)", message)
