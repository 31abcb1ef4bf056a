"""Picture VAEs that run channels last, with fused norms. Their weights, tiling and patching stay diffusers'."""

from typing import Any

from calotype.vae import kl, qwen

__all__ = ["specialise"]


def specialise(vae: Any) -> Any:
    """`vae` with an equivalent encoder and decoder that do less work, or unchanged if its architecture is unknown."""
    if kl.recognises(vae):
        kl.replace_halves(vae)
    elif qwen.recognises(vae):
        qwen.replace_halves(vae)
    return vae
