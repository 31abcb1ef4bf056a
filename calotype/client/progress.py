"""What has arrived for one request. The connection's thread writes it, and the request's job reads it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from calotype.client.result import Result, Trajectory, to_pictures
from calotype.errors import rebuild_error
from calotype.ipc import read
from calotype.ipc.messages import Failure, Submit
from calotype.ipc.stream import Stream
from calotype.outputs import Media, RequestOutput
from calotype.request import all_handles

_UNREAD_PREVIEWS = 16


@dataclass
class Event:
    """A step has finished. `preview` is a PIL picture if one was due; `frames` is a video's newly decoded chunk."""

    step: int
    total_steps: int
    preview: Any = None
    frames: Any = None


class Progress:
    """`events` closes when the request ends."""

    def __init__(self, submit: Submit) -> None:
        self.request_id = submit.request_id
        self.events: Stream[Event] = Stream(_UNREAD_PREVIEWS)
        self._prompt = submit.prompt
        self._keeps_events = submit.emit_progress
        self._inputs = all_handles(submit.inputs)  # which keeps their memory alive
        self._last_step = 0
        self._chunks: list[Any] = []
        self._sounds: list[Any] = []
        self._extras: dict[str, Any] = {}
        self._trajectory: dict[str, Any] = {}
        self._ending: RequestOutput | Failure | None = None

    def on_accepted(self) -> None:
        """The engine now holds the inputs in host memory itself. Those on a GPU must last until the request's end."""
        self._inputs = [handle for handle in self._inputs if handle.cuda]

    def add(self, output: RequestOutput) -> None:
        """Copy an output out of the engine's memory."""
        event = Event(output.step, output.total_steps, output.preview and read(output.preview))
        if output.media is not None:
            self._chunks.append(read(output.media.data))
            if output.media.sound is not None:
                self._sounds.append(read(output.media.sound))
            for name, value in output.media.extras.items():
                self._extras[name] = value if isinstance(value, list) else read(value)
            self._trajectory = {name: read(handle) for name, handle in output.media.trajectory.items()}
            if output.chunk_index is not None and self._keeps_events:
                event.frames = _present(self._chunks[-1], output.media.output_type)
        if self._keeps_events and (event.step > self._last_step or event.frames is not None):
            self._last_step = event.step
            self.events.put(event)
        if output.finished:
            self.end(output)

    def end(self, ending: RequestOutput | Failure) -> None:
        self._ending = ending
        self._inputs = []
        if isinstance(ending, Failure):
            self._chunks.clear()
            self._sounds.clear()
        self.events.close()

    @functools.cached_property
    def result(self) -> Result:
        """Of a request that has ended. Raises its error, if it failed."""
        last = self._ending
        assert last is not None
        if isinstance(last, Failure):
            raise rebuild_error(last.error_type, last.error)
        fields: dict[str, Any] = {}
        if last.media:
            fields = self._media_fields(last.media, on_gpu=last.settings.get("output_device") == "cuda")
        return Result(
            prompt=self._prompt,
            seeds=last.seeds,
            timings=last.metrics,
            settings=last.settings,
            peak_memory_mb=last.peak_memory_mb,
            warnings=last.warnings,
            extras=self._extras,
            weights_version=last.weights_version,
            **fields,
        )

    def _media_fields(self, media: Media, *, on_gpu: bool) -> dict[str, Any]:
        data = _join(self._chunks, axis=2 if media.output_type == "latent" else 1)
        if on_gpu and media.output_type in ("pt", "latent"):
            data = _to_gpu(data)
        fields = {media.kind: _present(data, media.output_type), "rate": media.rate}
        if self._sounds:
            sound = _join(self._sounds, axis=2)
            fields["audios"] = _to_gpu(sound) if on_gpu else sound
        sampling_rate = media.rate if media.kind == "audios" else media.sound_rate
        if sampling_rate:
            fields["sampling_rate"] = round(sampling_rate)
        if self._trajectory:
            tensors = {name: _to_gpu(tensor) if on_gpu else tensor for name, tensor in self._trajectory.items()}
            fields["trajectory"] = Trajectory(**tensors)
        return fields


def _to_gpu(data: Any) -> Any:
    """Does nothing, unless the data had to come through host memory."""
    import torch

    return torch.as_tensor(data).cuda()


def _present(data: Any, output_type: str) -> Any:
    return to_pictures(data) if output_type == "pil" else data


def _join(chunks: list[Any], axis: int) -> Any:
    if len(chunks) == 1:
        return chunks[0]
    if isinstance(chunks[0], np.ndarray):
        return np.concatenate(chunks, axis)
    import torch

    return torch.cat(chunks, axis)
