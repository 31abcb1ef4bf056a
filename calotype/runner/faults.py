"""Turning a stage's exception into a request's error."""

from __future__ import annotations

from typing import NamedTuple

from calotype.errors import CalotypeError, describe, error_name
from calotype.logs import get_logger
from calotype.memory.shortage import is_out_of_memory
from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionSamplingParams

logger = get_logger(__name__)

_LONGEST_CAUSE = 1000  # a compiler's errors run to pages, and the log has them whole
_ADVICE = {
    "encode": "use fewer or smaller reference pictures",
    "denoise": "use a smaller size, fewer frames or outputs, or sequence_parallel_size",
    "decode": "use a smaller size, or fewer frames or outputs",
    "the pipeline": "use a smaller size or fewer outputs",
    "allocating K/V pages": "use fewer or smaller reference pictures, or free the GPU of other programs",
}
_STAGES_THAT_DECODE = ("decode", "the pipeline")


class Fault(NamedTuple):
    """Plain values, so that ranks can exchange it and the exception's tensors can be freed."""

    error_type: str
    message: str
    out_of_memory: bool = False
    stage: str = ""

    @classmethod
    def of(cls, error: Exception, stage: str, rank: int) -> Fault:
        if isinstance(error, CalotypeError):
            return cls(error_name(error), describe(error))
        if not (out_of_memory := is_out_of_memory(error)):
            logger.error("%s failed", stage, exc_info=error)
        what = "ran out of memory" if out_of_memory else "failed"
        message = f"{stage} {what} on rank {rank} ({describe(error)[:_LONGEST_CAUSE]})"
        return cls("GenerationError", message, out_of_memory, stage)

    def output(self, sampling: DiffusionSamplingParams, about_weights: str = "") -> DiffusionOutput:
        """`about_weights` ends the message if memory ran out."""
        message = self.message
        if self.out_of_memory:
            advice = _ADVICE[self.stage]
            encodes_video = self.stage == "encode" and (sampling.num_frames or 1) > 1
            if encodes_video:
                advice = _ADVICE["decode"]
            if (encodes_video or self.stage in _STAGES_THAT_DECODE) and not sampling.vae_tiling:
                advice = f"pass vae_tiling=True, or {advice}"
            message = sentences(
                f"{describe_outputs(sampling)} do not fit even alone: {message}; {advice}", about_weights
            )
        return DiffusionOutput(error=message, error_type=self.error_type, out_of_memory=self.out_of_memory)


def sentences(*parts: str) -> str:
    return ". ".join(filter(None, parts))


def describe_outputs(sampling: DiffusionSamplingParams) -> str:
    size = "x".join(str(side) for side in (sampling.width, sampling.height, sampling.num_frames) if side)
    return f"{sampling.num_outputs_per_prompt or 1} output(s) of {size or 'the default size'}"
