"""Turning a stage's exception into a request's error."""

from __future__ import annotations

import logging
from typing import NamedTuple

from calotype.errors import CalotypeError, describe, error_name
from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionSamplingParams
from calotype.runner.device import is_out_of_memory

logger = logging.getLogger(__name__)

_LONGEST_CAUSE = 1000  # a compiler's errors run to pages, and the log has them whole
_ADVICE = {
    "encode": "use fewer or smaller reference pictures",
    "denoise": "use a smaller size, fewer frames or outputs, a smaller kv_cache_pages, or sequence_parallel_size",
    "decode": "pass vae_tiling=True, or use a smaller size",
    "the pipeline": "pass vae_tiling=True, or use a smaller size or fewer outputs",
}


class Fault(NamedTuple):
    """Plain values, so that ranks can exchange it and the exception's tensors can be freed."""

    error_type: str
    message: str
    out_of_memory: bool

    @classmethod
    def of(cls, error: Exception, stage: str, rank: int) -> Fault:
        if isinstance(error, CalotypeError):
            return cls(error_name(error), describe(error), False)
        if not (out_of_memory := is_out_of_memory(error)):
            logger.error("%s failed", stage, exc_info=error)
        advice = f"; {_ADVICE[stage]}" if out_of_memory and stage in _ADVICE else ""
        what = "ran out of memory" if out_of_memory else "failed"
        return cls(
            "GenerationError",
            f"{stage} {what} on rank {rank} ({describe(error)[:_LONGEST_CAUSE]}){advice}",
            out_of_memory,
        )

    def output(self, sampling: DiffusionSamplingParams) -> DiffusionOutput:
        message = self.message
        if self.out_of_memory:
            size = "x".join(str(side) for side in (sampling.width, sampling.height, sampling.num_frames) if side)
            count = sampling.num_outputs_per_prompt or 1
            message = f"{count} output(s) of {size or 'the default size'} do not fit even alone: {message}"
        return DiffusionOutput(error=message, error_type=self.error_type)
