"""The served model as HTTP callers see it: its names, what it takes, and the way from a body to a job."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from calotype.client import AsyncJob, ModelInfo
from calotype.errors import InvalidRequestError
from calotype.logs import get_logger
from calotype.serve import errors, fields
from calotype.serve.errors import ApiError
from calotype.serve.options import HttpOptions
from calotype.serve.schema import Model, ModelRequest
from calotype.serve.service import Service

logger = get_logger(__name__)

Body = TypeVar("Body", bound=ModelRequest)

_OPENAI_MODEL = re.compile(r"(gpt-image|chatgpt-image|dall-e|sora)-[\w.-]+")  # which front ends hard-code
_OUTPUTS = {"images": "image", "frames": "video", "audios": "audio"}


class ServedModel:
    def __init__(self, service: Service, options: HttpOptions) -> None:
        self.name = options.model_name
        self._service = service
        self._loras = options.loras
        self._created = int(time.time())

    @property
    def info(self) -> ModelInfo:
        return self._service.client.info

    def check_name(self, name: str | None) -> None:
        if name and name != self.name and not _OPENAI_MODEL.fullmatch(name):
            raise ApiError(404, f"this server's model is {self.name!r}", param="model", code="model_not_found")

    def describe(self) -> Model:
        model = Model(id=self.name, created=self._created, loras=list(self._loras))
        if not self._service.has_loaded:
            return model
        info = self.info
        plain = fields.plain_fields(info)
        defaults = {name: value for name in plain if (value := info.defaults.get(name)) is not None}
        if (size := size_of(info.defaults)) != "auto":
            defaults["size"] = size
        offer = {
            "output": _OUTPUTS[info.output_kind],
            "fields": plain,
            "uploads": fields.upload_fields(info),
            "defaults": defaults,
            "known_words": list(info.known_words),
        }
        return model.model_copy(update=offer)

    async def submit(
        self, body: Body, to_arguments: Callable[[Body, ModelInfo, Mapping[str, str]], dict[str, Any]]
    ) -> tuple[AsyncJob, dict[str, Any]]:
        """The job, and the arguments that the client was given."""
        self.check_name(body.model)
        state, _ = await self._service.look()
        if state not in ("ready", "restarting"):  # a request waits out a restart, as those before it do
            raise errors.unavailable(state)
        arguments = await asyncio.to_thread(to_arguments, body, self.info, self._loras)
        try:
            job = await self._service.client.submit(body.prompt, **arguments)
        except InvalidRequestError as error:
            message = errors.without_paths(str(error), self._loras)
            raise ApiError(400, fields.with_field_names(message, self.info)) from None
        for label in filter(None, (body.user, body.safety_identifier)):
            logger.info("request %s is for user %r", job.id, label[:200])
        return job, arguments


def size_of(arguments: Mapping[str, Any]) -> str:
    if arguments.get("width") and arguments.get("height"):
        return f"{arguments['width']}x{arguments['height']}"
    return "auto"
