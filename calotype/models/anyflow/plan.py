"""Plans AnyFlow FAR requests: Wan's text contexts, and a history that is rebuilt for every chunk."""

from __future__ import annotations

import itertools
from typing import Any

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.models import arguments as checks
from calotype.models.arguments import Parameter
from calotype.models.checkpoint import Checkpoint
from calotype.models.planner import Call, Layout
from calotype.models.wan.plan import WanPlanner
from calotype.request import Chunk


def far_chunks(chunk: int, full_chunk_limit: int) -> int:
    """How many of the chunks before `chunk` it sees in coarse patches. The limit counts the chunk itself."""
    return max(0, chunk + 1 - full_chunk_limit)


class AnyFlowPlanner(WanPlanner):
    family = "calotype.models.anyflow.family.AnyFlow"
    input_names = WanPlanner.input_names | {"video", "video_latents"}

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        self._partition = list(self._transformer.get("chunk_partition", (1, 3, 3, 3, 3, 3, 3, 2)))
        self._far_patch = self._transformer.get("compressed_patch_size", (1, 4, 4))
        self._full_chunk_limit = self._transformer.get("full_chunk_limit", 3)
        self._last_timestep = checkpoint.config("scheduler").get("num_train_timesteps", 1000)

    def parameters(self) -> dict[str, Parameter]:
        config = self.config
        return {
            **self._video_parameters(),
            **self.schedule_parameters(steps=50),
            "timesteps": Parameter(checks.list_of(checks.number(0, self._last_timestep), config.max_steps)),
            "guidance_scale": Parameter(checks.number(), 1.0),
            "chunk_partition": Parameter(checks.list_of(checks.integer(1, 2**20), config.max_frames), self._partition),
            "use_mean_velocity": Parameter(checks.boolean, True),
            "use_kv_cache": Parameter(checks.choice(True), True),
        }

    def warmup_arguments(self) -> dict[str, Any]:
        partition = [1] * (self._full_chunk_limit + 1)  # the last of them has a coarse history
        return super().warmup_arguments() | self._frames_of(partition) | {"height": 32, "width": 32}

    def heavy_arguments(self) -> dict[str, Any]:
        return self._frames_of(self._partition)

    def _frames_of(self, partition: list[int]) -> dict[str, Any]:
        return {"chunk_partition": partition, "num_frames": self._pixel_frames(sum(partition))}

    def _pixel_frames(self, latent_frames: int) -> int:
        return 1 + self._frame_stride * (latent_frames - 1)

    def lay_out(self, call: Call) -> Layout:
        values = call.values
        if values["sigmas"] is not None and values["timesteps"] is not None:
            raise InvalidRequestError("give sigmas or timesteps, not both")
        shape = _, frames, height, width = self._latent_shape(call)
        edges = [0, *itertools.accumulate(values["chunk_partition"])]
        if edges[-1] != frames:
            raise InvalidRequestError(
                f"num_frames={values['num_frames']} is {frames} latent frames, and chunk_partition adds up to "
                f"{edges[-1]}; pass num_frames={self._pixel_frames(edges[-1])} or another chunk_partition"
            )
        near, far = ((height // patch[1]) * (width // patch[2]) for patch in (self._patch, self._far_patch))
        if not far and far_chunks(len(edges) - 2, self._full_chunk_limit):
            raise InvalidRequestError(f"height and width must be at least {self._stride * max(self._far_patch)}")
        first, chunks = self._context_chunks(call, shape, edges), []
        for chunk in range(first, len(edges) - 1):
            start, far_frames = edges[chunk], edges[far_chunks(chunk, self._full_chunk_limit)]
            chunks.append(Chunk(far_frames * far + (start - far_frames) * near, (edges[chunk + 1] - start) * near))
        layout = self._with_text(call, shape, max(c.history_len for c in chunks), max(c.target_len for c in chunks))
        layout.chunks = tuple(chunks)
        layout.details |= {"edges": edges, "first_chunk": first}
        return layout

    def _context_chunks(self, call: Call, shape: tuple[int, int, int, int], edges: list[int]) -> int:
        """How many chunks the caller's own frames take up."""
        inputs = call.request.inputs
        if "video" in inputs and "video_latents" in inputs:
            raise InvalidRequestError("give video or video_latents, not both")
        if "video" in inputs:
            count = checks.size(self._frame_stride, offset=1)("the frame count of video", self._video_frames(call))
            frames = (count - 1) // self._frame_stride + 1
        elif latents := call.tensor("video_latents", None, None, shape[0], *shape[2:]):
            _check_batch(call, "video_latents", latents.shape[0])
            frames = latents.shape[1]
        else:
            return 0
        if frames > edges[-2]:
            raise InvalidRequestError(
                f"the context is {frames} latent frames and the last chunk starts at {edges[-2]}, so nothing is left "
                "to generate; raise num_frames and extend chunk_partition"
            )
        if frames not in edges:
            call.warn("the context ends inside a chunk of chunk_partition, so the rest of that chunk stays blank")
        return sum(edge < frames for edge in edges)

    def _video_frames(self, call: Call) -> int:
        handles = call.request.handles("video")
        if isinstance(call.request.inputs["video"], list) and all(handle.kind == "picture" for handle in handles):
            return len(handles)
        frame = (3, None, None) if handles[0].kind == "torch" else (None, None, 3)
        video = call.tensor("video", None, None, *frame)
        assert video is not None
        if "float" not in video.dtype:
            raise InvalidRequestError(f"video must hold floats from 0 to 1, not {video.dtype}")
        _check_batch(call, "video", video.shape[0])
        return video.shape[1]


def _check_batch(call: Call, name: str, count: int) -> None:
    if count not in (1, call.values["num_outputs_per_prompt"]):
        raise InvalidRequestError(f"{name} holds {count} videos; give one, or one for each output")
