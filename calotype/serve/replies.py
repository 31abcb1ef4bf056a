"""A job's pictures as OpenAI's responses and stream events. All encoding runs off the event loop."""

import asyncio
import base64
import io
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from PIL import Image

from calotype.client import AsyncJob, Result
from calotype.client.files import FAST_PNG, over_white
from calotype.serve.errors import ApiError, warnings_of
from calotype.serve.options import HttpOptions
from calotype.serve.schema import Edit, ImageRequest, Images, Look, Picture

# OpenAI's completed events must have this. Nothing is metered here.
_NO_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
}


async def whole(
    job: AsyncJob, body: ImageRequest, options: HttpOptions, publish: Callable[[list[bytes]], Awaitable[list[str]]]
) -> str:
    """The JSON of a finished job. `publish` gives the URLs of encoded pictures."""
    result = await job.result()
    contents = await asyncio.to_thread(lambda: [_encode(picture, body) for picture in result.images])
    urls = await publish(contents) if body.response_format == "url" else None

    def render() -> str:
        if urls:
            data = [Picture(url=url, seed=seed) for url, seed in zip(urls, result.seeds, strict=True)]
        else:
            data = [Picture(b64_json=_base64(contents[index]), seed=seed) for index, seed in enumerate(result.seeds)]
        images = Images(
            created=int(time.time()),
            model=options.model_name,
            data=data,
            warnings=_warnings(result, body, options) or None,
            **_look(result.images, body),
        )
        return images.model_dump_json(exclude_none=True)

    return await asyncio.to_thread(render)


async def events(
    job: AsyncJob, body: ImageRequest, options: HttpOptions, explain: Callable[[Exception], ApiError]
) -> AsyncIterator[str]:
    """Server-sent events: partial images of the first output, then one `completed` for each output."""
    previews = 0
    try:
        async for event in job:
            if body.stream_progress:
                yield _server_sent("progress", body, step=event.step, total_steps=event.total_steps)
            if event.preview is not None and (body.preview_every or previews < body.partial_images):
                yield await asyncio.to_thread(
                    _event, "partial_image", event.preview, body, partial_image_index=previews
                )
                previews += 1
        result = await job.result()
        shared: dict[str, Any] = {"model": options.model_name, "usage": _NO_USAGE}
        if warnings := _warnings(result, body, options):
            shared["warnings"] = warnings
        for picture, seed in zip(result.images, result.seeds, strict=True):
            yield await asyncio.to_thread(_event, "completed", picture, body, seed=seed, **shared)
    except Exception as error:  # the status has been sent
        yield f"event: error\ndata: {explain(error).as_json()}\n\n"


def _warnings(result: Result, body: ImageRequest, options: HttpOptions) -> list[str]:
    warnings = warnings_of(result, options.loras)
    if body.background == "transparent" and not all(map(_is_see_through, result.images)):
        warnings.append("the model left nothing transparent; ask for a transparent background in the prompt too")
    return warnings


def _event(stage: str, picture: Image.Image, body: ImageRequest, **fields: Any) -> str:
    fields |= {"created_at": int(time.time()), **_look([picture], body), "b64_json": _base64(_encode(picture, body))}
    return _server_sent(stage, body, **fields)


def _server_sent(stage: str, body: ImageRequest, **fields: Any) -> str:
    name = f"image_edit.{stage}" if isinstance(body, Edit) else f"image_generation.{stage}"
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n"


def _look(pictures: list[Image.Image], body: ImageRequest) -> dict[str, Any]:
    return Look(
        size=f"{pictures[0].width}x{pictures[0].height}",
        quality="low" if body.quality == "low" else "high",
        background="transparent" if _keeps_alpha(body) and any(map(_is_see_through, pictures)) else "opaque",
        output_format=body.output_format,
    ).model_dump()


def _keeps_alpha(body: ImageRequest) -> bool:
    return body.background != "opaque" and body.output_format != "jpeg"


def _is_see_through(picture: Image.Image) -> bool:
    return picture.mode == "RGBA" and picture.getchannel("A").getextrema() != (255, 255)


def _encode(picture: Image.Image, body: ImageRequest) -> bytes:
    """With no metadata, unlike `Result.save`: the settings name the files of LoRAs."""
    if picture.mode == "RGBA" and not _keeps_alpha(body):
        picture = over_white(picture)
    options: dict[str, Any] = {"quality": body.output_compression}
    if body.output_format == "png":
        options = FAST_PNG
    elif body.output_format == "webp" and body.output_compression == 100:
        options = {"lossless": True, "exact": True}
    content = io.BytesIO()
    picture.save(content, body.output_format, **options)
    return content.getvalue()


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
