"""The routes. They run behind the `Middleware`."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from calotype import __version__
from calotype.errors import CalotypeError
from calotype.logs import get_logger
from calotype.serve import errors, replies
from calotype.serve.arguments import to_arguments
from calotype.serve.errors import ApiError
from calotype.serve.metrics import Metrics
from calotype.serve.middleware import EDITS, FILES, HEALTH, RequestContext
from calotype.serve.options import HttpOptions
from calotype.serve.schema import Edit, ErrorBody, Generation, Health, ImageRequest, Images, Model, Models
from calotype.serve.service import Service
from calotype.serve.store import Store

logger = get_logger(__name__)

_Documented = dict[int | str, dict[str, Any]]
_ERRORS: _Documented = {"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}}
_PICTURES: _Documented = {200: {"model": Images, "content": {"text/event-stream": {}}}}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_app(service: Service, options: HttpOptions, store: Store, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="Calotype", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    model = Model(id=options.model_name, created=int(time.time()), loras=list(options.loras))

    def explain(request: Request, error: Exception) -> ApiError:
        return errors.explain(error, _context(request).id, options.loras)

    async def refuse(request: Request, error: Exception) -> Response:
        return explain(request, error).as_response()

    for kind in (HTTPException, RequestValidationError, CalotypeError, Exception):
        app.add_exception_handler(kind, refuse)

    def check_model(name: str | None) -> None:
        if name not in (None, model.id):
            raise ApiError(404, f"this server's model is {model.id!r}", param="model", code="model_not_found")

    async def make_pictures(request: Request, body: ImageRequest) -> Response:
        def publish(contents: list[bytes]) -> list[str]:
            return [str(request.url_for("picture", name=name)) for name in store.put(contents, body.output_format)]

        check_model(body.model)
        state, _ = await service.look()
        if state not in ("ready", "restarting"):  # a request waits out a restart, as those before it do
            raise errors.unavailable(state)
        arguments = await asyncio.to_thread(to_arguments, body, service.client.info, options.loras)
        job = _context(request).job = await service.client.submit(body.prompt, **arguments)
        await request.close()  # the uploads need not stay while the job waits
        for label in filter(None, (body.user, body.safety_identifier)):
            logger.info("request %s is for user %r", job.id, label[:200])
        if body.stream:
            events = replies.events(job, body, options, lambda error: explain(request, error))
            return StreamingResponse(events, media_type="text/event-stream", headers=_STREAM_HEADERS)
        return Response(await replies.whole(job, body, options, publish), media_type="application/json")

    @app.post("/v1/images/generations", responses=_PICTURES)
    async def generate(request: Request, body: Generation) -> Response:
        return await make_pictures(request, body)

    @app.post(EDITS, responses=_PICTURES)
    async def edit(request: Request, body: Annotated[Edit, Form(media_type="multipart/form-data")]) -> Response:
        return await make_pictures(request, body)

    @app.get(FILES + "{name}", response_class=Response, responses={200: {"content": {"image/*": {}}}})
    async def picture(name: str) -> Response:
        media_type = f"image/{name.rpartition('.')[2]}"
        return Response(store.fetch(name), media_type=media_type, headers={"Cache-Control": "no-store"})

    @app.get("/v1/models")
    async def list_models() -> Models:
        return Models(data=[model])

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Model:
        check_model(name)
        return model

    @app.get(HEALTH, responses={503: {"model": Health}})
    async def health(response: Response) -> Health:
        state, _ = await service.look()
        response.status_code = 200 if state == "ready" else 503
        return Health(status=state)

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


def _context(request: Request) -> RequestContext:
    return request.scope["calotype.context"]
