"""The routes. They run behind the `Middleware`."""

import secrets
import time
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Form, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from calotype import __version__
from calotype.errors import CalotypeError
from calotype.serve import errors, replies, schema
from calotype.serve.arguments import frame_rate, image_arguments, video_arguments
from calotype.serve.errors import UPLOAD_ONLY, ApiError
from calotype.serve.metrics import Metrics
from calotype.serve.middleware import EDITS, FILES, HEALTH, LIVE, METRICS, PAGE, VIDEOS, context_of
from calotype.serve.models import ServedModel, size_of
from calotype.serve.options import HttpOptions
from calotype.serve.service import Service
from calotype.serve.store import PICTURE, Store, TooLargeError
from calotype.serve.videos import VARIANTS, Videos, seconds_of

_Documented = dict[int | str, dict[str, Any]]
_ERRORS: _Documented = {"4XX": {"model": schema.ErrorBody}, "5XX": {"model": schema.ErrorBody}}
_PICTURES: _Documented = {200: {"model": schema.Images, "content": {"text/event-stream": {}}}}
_MULTIPART = Form(media_type="multipart/form-data")
_NO_STORE = {"Cache-Control": "no-store"}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_POLL_HEADERS = _NO_STORE | {"openai-poll-after-ms": "500"}
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(service: Service, options: HttpOptions, store: Store, metrics: Metrics) -> FastAPI:
    """Its `state.videos` has the running videos, for which a server waits before it stops."""
    app = FastAPI(title="Calotype", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)

    async def refuse(request: Request, error: Exception) -> Response:
        return errors.explain(error, context_of(request.scope).id, options.loras).as_response()

    for kind in (HTTPException, RequestValidationError, CalotypeError, OSError, Exception):
        app.add_exception_handler(kind, refuse)

    model = ServedModel(service, options)
    app.state.videos = Videos(store, options)
    _add_images(app.router, model, options, store)
    _add_videos(app.router, model, app.state.videos)
    _add_status(app.router, model, service, metrics)
    _add_page(app.router)
    return app


def _add_images(router: APIRouter, model: ServedModel, options: HttpOptions, store: Store) -> None:
    async def make_pictures(request: Request, body: schema.ImageRequest) -> Response:
        async def publish(contents: list[bytes]) -> list[str]:
            named = {f"{secrets.token_urlsafe(24)}.{body.output_format}": content for content in contents}
            try:
                await store.add({PICTURE + name: {"picture": content} for name, content in named.items()})
            except TooLargeError as error:
                raise ApiError(400, f"the pictures take {error}; ask for b64_json", param="response_format") from None
            return [str(request.url_for("picture", name=name)) for name in named]

        context = context_of(request.scope)
        job, _ = await model.submit(body, image_arguments)
        context.own(job)
        await request.close()  # the uploads need not stay while the job waits
        if body.stream:
            events = replies.events(job, body, options, lambda error: errors.explain(error, context.id, options.loras))
            return StreamingResponse(events, media_type="text/event-stream", headers=_STREAM_HEADERS)
        return Response(await replies.whole(job, body, options, publish), media_type="application/json")

    @router.post("/v1/images/generations", responses=_PICTURES)
    async def generate(request: Request, body: schema.Generation) -> Response:
        return await make_pictures(request, body)

    @router.post(EDITS, responses=_PICTURES, dependencies=[Depends(_require_form)])
    async def edit(request: Request, body: Annotated[schema.Edit, _MULTIPART]) -> Response:
        return await make_pictures(request, body)

    @router.get(FILES + "{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    async def picture(name: str) -> Response:
        with errors.as_not_found("picture"):
            stored = await store.read(PICTURE + name, "picture")
        store.mark_fetched(PICTURE + name)
        return Response(stored.content, media_type=f"image/{name.rpartition('.')[2]}", headers=_NO_STORE)


def _add_videos(router: APIRouter, model: ServedModel, videos: Videos) -> None:
    @router.post(VIDEOS, dependencies=[Depends(_require_form), Depends(_refuse_repeats)])
    async def create_video(request: Request, body: Annotated[schema.VideoRequest, _MULTIPART]) -> schema.Video:
        job, given = await model.submit(body, video_arguments)
        context = context_of(request.scope)
        context.own(job)
        arguments = model.info.defaults | given
        frames = arguments.get("num_frames")
        video = schema.Video(
            id=videos.new_id(),
            model=model.name,
            prompt=body.prompt,
            size=size_of(arguments),
            seconds=seconds_of(frames, frame_rate(arguments, model.info)) if frames else "auto",
            created_at=int(time.time()),
            seed=arguments.get("seed"),
        )
        context.job = None  # from here on it outlives the request
        await videos.start(video, job)
        return video

    @router.get(VIDEOS)
    async def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> schema.VideoPage:
        return await videos.page(after, limit, order)

    @router.get(VIDEOS + "/{video_id}")
    async def retrieve_video(video_id: str, response: Response) -> schema.Video:
        response.headers.update(_POLL_HEADERS)
        return await videos.retrieve(video_id)

    @router.delete(VIDEOS + "/{video_id}")
    async def delete_video(video_id: str) -> schema.DeletedVideo:
        await videos.delete(video_id)
        return schema.DeletedVideo(id=video_id)

    documented: _Documented = {200: {"content": {media_type: {} for _, media_type in VARIANTS.values()}}}

    @router.get(VIDEOS + "/{video_id}/content", response_class=Response, responses=documented)
    async def video_content(video_id: str, variant: Literal["video", "thumbnail"] = "video") -> Response:
        _, media_type = VARIANTS[variant]
        return Response(await videos.content(video_id, variant), media_type=media_type, headers=_NO_STORE)


def _add_status(router: APIRouter, model: ServedModel, service: Service, metrics: Metrics) -> None:
    @router.get("/v1/models")
    async def list_models() -> schema.Models:
        return schema.Models(data=[model.describe()])

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> schema.Model:
        model.check_name(name)
        return model.describe()

    @router.get(HEALTH, responses={503: {"model": schema.Health}})
    async def health(response: Response) -> schema.Health:
        state, _ = await service.look()
        response.status_code = 200 if state == "ready" else 503
        return schema.Health(status=state)

    @router.get(LIVE, responses={503: {"model": schema.Health}})
    async def live(response: Response) -> schema.Health:
        state, _ = await service.look()
        response.status_code = 200 if service.is_live(state) else 503
        return schema.Health(status=state)

    @router.get(METRICS, response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _add_page(router: APIRouter) -> None:
    paths = Path(__file__).with_name("page").glob("*")
    files = {path.name: (path.read_bytes(), _PAGE_TYPES[path.suffix]) for path in paths if path.suffix in _PAGE_TYPES}

    @router.get(PAGE + "{name}", include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise ApiError(404, "the page has no such file", code="not_found")
        content, media_type = files[name]
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return await page_file("index.html")


async def _require_form(request: Request) -> None:
    if "json" in request.headers.get("content-type", "").partition(";")[0]:
        raise ApiError(400, f"this route takes a form, as curl -F sends it, and not JSON: {UPLOAD_ONLY}")


async def _refuse_repeats(request: Request) -> None:
    """FastAPI would keep the last value, and drop the others in silence."""
    form = await request.form()
    for name in schema.VideoRequest.model_fields.keys() - {"lora", "lora_scale"}:
        if len(form.getlist(name)) > 1:
            raise ApiError(400, f"{name} takes one value, not a list", param=name)
