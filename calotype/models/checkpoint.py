"""`Checkpoint`, for planners outside the package."""

from calotype.inputs.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
