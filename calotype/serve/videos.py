"""Video jobs. They outlive their connections, and all that a caller can learn of one is in the store."""

import asyncio
import contextlib
import io
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from PIL import Image
from pydantic import BaseModel, ValidationError

from calotype.client import AsyncJob, Result
from calotype.client.result import as_mp4
from calotype.errors import EngineDeadError, describe
from calotype.logs import Throttle, get_logger
from calotype.outputs import USUAL_FPS
from calotype.serve import errors
from calotype.serve.errors import ApiError
from calotype.serve.options import HttpOptions
from calotype.serve.schema import Video, VideoError, VideoPage
from calotype.serve.store import VIDEO, Files, Store, TooLargeError

logger = get_logger(__name__)
logger.addFilter(Throttle())

RECORD = "record.json"
VARIANTS = {"video": ("video.mp4", "video/mp4"), "thumbnail": ("thumbnail.webp", "image/webp")}
_RENEWAL_SECONDS = 2  # which is also how soon a job ends that another server has deleted
_LEAST_PAUSE_SECONDS = 0.2
_INTERRUPTED = VideoError(code="interrupted", message="the server stopped before this video was finished")

_Following = asyncio.Task[tuple[Video, Files]]


class Record(BaseModel):
    """The stored form of a video. docs/serving.md describes it, and every later release must read it."""

    version: Literal[1]
    video: Video


@dataclass
class _Making:
    """A video that this server is making. `video` is ahead of the store by at most one pause."""

    video: Video
    job: AsyncJob
    preview: Image.Image | None = None  # one that is not stored yet


class Videos:
    def __init__(self, store: Store, options: HttpOptions) -> None:
        self._store = store
        self._loras = options.loras
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @staticmethod
    def new_id() -> str:
        """Ids sort by age, so that a page of the list reads only its own records."""
        return f"{VIDEO}{time.time_ns():016x}{secrets.token_hex(8)}"

    async def start(self, video: Video, job: AsyncJob) -> None:
        """Returns once every server that shares the store can see it."""
        begun = asyncio.create_task(self._store.begin(video.id, _record(video)))
        task = self._tasks[video.id] = asyncio.create_task(self._make(_Making(video.model_copy(), job), begun))
        task.add_done_callback(lambda _: self._tasks.pop(video.id))
        await asyncio.shield(begun)  # the job goes on if the caller leaves now

    async def retrieve(self, video_id: str) -> Video:
        with errors.as_not_found("video"):
            stored = await self._store.read(_key(video_id), RECORD)
        try:
            video = Record.model_validate_json(stored.content).video
        except ValidationError as error:
            logger.error("the record of %s is damaged, or of a later release: %s", video_id, error.errors()[0]["msg"])
            raise ApiError(500, "this server cannot read the video's record; its log has the cause") from None
        if video.status in ("queued", "in_progress"):
            if stored.is_leased:
                return video
            _fail(video, _INTERRUPTED)
        video.expires_at = int(stored.expires_at)
        return video

    async def page(self, after: str | None, limit: int, order: str) -> VideoPage:
        """`after` may name a video that has gone since."""
        ids = await self._store.keys(VIDEO)
        if order == "desc":
            ids = [key for key in reversed(ids) if after is None or key < after]
        elif after is not None:
            ids = [key for key in ids if key > after]
        videos: list[Video] = []
        for video_id in ids:
            if len(videos) > limit:
                break
            with contextlib.suppress(ApiError):  # it has just gone, or cannot be read
                videos.append(await self.retrieve(video_id))
        page = VideoPage(data=videos[:limit], has_more=len(videos) > limit)
        if page.data:
            page.first_id = page.data[0].id
            page.last_id = page.data[-1].id
        return page

    async def content(self, video_id: str, variant: str) -> bytes:
        video = await self.retrieve(video_id)
        has_preview = variant == "thumbnail" and video.preview_step is not None
        if video.status != "completed" and not has_preview:
            raise ApiError(409, f"the video has no content, as its status is {video.status}", code="not_completed")
        name, _ = VARIANTS[variant]
        with errors.as_not_found("video"):
            stored = await self._store.read(video_id, name)
        if variant == "video":
            self._store.mark_fetched(video_id)
        return stored.content

    async def delete(self, video_id: str) -> None:
        with errors.as_not_found("video"):
            await self._store.delete(_key(video_id))
        if task := self._tasks.get(video_id):
            task.cancel()

    async def until_stored(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _make(self, making: _Making, begun: asyncio.Task[None]) -> None:
        following = asyncio.create_task(self._follow(making))
        try:
            with contextlib.suppress(FileNotFoundError):  # another server has deleted it, or its lease has run out
                await begun
                await self._report_progress(making, following)
                await self._store_outcome(making, following)
        except (OSError, TooLargeError) as error:  # its lease runs out, and then it counts as interrupted
            logger.error("request %s: cannot store %s: %s", making.job.id, making.video.id, describe(error))
        finally:
            following.cancel()
            making.job.abort()

    async def _follow(self, making: _Making) -> tuple[Video, Files]:
        """The completed video with its files. Until then `making` shows how far it is."""
        video = making.video
        async for event in making.job:
            video.status = "in_progress"
            video.progress = min(99, 100 * event.step // max(1, event.total_steps))
            if event.preview is not None or event.frames is not None:
                making.preview = event.preview or event.frames[0][-1]
                video.preview_step = event.step
        result = await making.job.result()
        files = await asyncio.to_thread(_files, result)
        frames = result.frames[0]
        facts = {
            "status": "completed",
            "progress": 100,
            "completed_at": int(time.time()),
            "size": f"{frames[0].width}x{frames[0].height}",
            "seconds": seconds_of(len(frames), result.rate),
            "seed": result.seeds[0],
            "preview_step": None,
            "warnings": errors.warnings_of(result, self._loras),
        }
        return video.model_copy(update=facts), files

    async def _report_progress(self, making: _Making, following: _Following) -> None:
        reported = making.video.model_copy()
        renew_at = time.monotonic() + _RENEWAL_SECONDS
        while True:
            await asyncio.wait([following], timeout=_LEAST_PAUSE_SECONDS)
            if following.done():
                return
            if making.video == reported and time.monotonic() < renew_at:
                continue
            reported = making.video.model_copy()
            renew_at = time.monotonic() + _RENEWAL_SECONDS
            preview = making.preview
            making.preview = None
            files = {} if preview is None else await asyncio.to_thread(_thumbnail, preview)
            try:
                await self._store.renew(reported.id, {**files, **_record(reported)})
            except FileNotFoundError:
                raise
            except OSError as error:  # the disk may have room again by the end
                logger.warning("cannot store the progress of %s: %s", reported.id, describe(error))

    async def _store_outcome(self, making: _Making, following: _Following) -> None:
        """The record is written last, so whoever reads `completed` finds the files."""
        try:
            video, files = following.result()
            await self._store.finish(video.id, {**files, **_record(video)})
        except FileNotFoundError:
            raise
        except Exception as error:
            video = making.video
            _fail(video, self._explain(error, making.job.id))
            await self._store.finish(video.id, _record(video))
        logger.info("request %s: %s has %s", making.job.id, video.id, video.status)

    def _explain(self, error: Exception, request_id: str) -> VideoError:
        if isinstance(error, TooLargeError):
            return VideoError(code="too_large", message=f"the video takes {error}")
        if isinstance(error, EngineDeadError):
            return _INTERRUPTED
        refusal = errors.explain(error, request_id, self._loras)
        return VideoError(code=refusal.code or refusal.kind, message=refusal.detail)


def seconds_of(num_frames: int, frame_rate: float | None) -> str:
    return f"{round(num_frames / (frame_rate or USUAL_FPS), 3):g}"


def _key(video_id: str) -> str:
    if not video_id.startswith(VIDEO):
        raise FileNotFoundError(video_id)
    return video_id


def _fail(video: Video, error: VideoError) -> None:
    video.status = "failed"
    video.error = error


def _record(video: Video) -> Files:
    return {RECORD: Record(version=1, video=video).model_dump_json(exclude={"video": {"expires_at"}}).encode()}


def _files(result: Result) -> Files:
    name, _ = VARIANTS["video"]
    return {name: as_mp4(result, 0), **_thumbnail(result.frames[0][0])}


def _thumbnail(frame: Image.Image) -> Files:
    name, _ = VARIANTS["thumbnail"]
    content = io.BytesIO()
    frame.save(content, "WEBP")
    return {name: content.getvalue()}
