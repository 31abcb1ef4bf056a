"""Decoding a video piece by piece with a VAE that forgets its past at every call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

FeatureCache = list[Any]


class ContinuingDecoder:
    """Takes the decoder's place in a private VAE, and gives each run of frames the past that it had last time.

    A run is one output, or one tile of it. `earlier` stays as it is, so a decode that fails can be repeated.
    """

    def __init__(self, vae: Any, earlier: Sequence[FeatureCache]) -> None:
        self._decoder = vae.decoder
        self._earlier = earlier
        self.caches: list[FeatureCache] = []
        vars(vae)["decoder"] = self  # plain assignment would reach the table of modules, which all copies share

    def __call__(self, x: Tensor, feat_cache: FeatureCache, feat_idx: list[int], first_chunk: bool = False) -> Tensor:
        if first_chunk:
            if self._earlier:
                feat_cache[:] = self._earlier[len(self.caches)]
                first_chunk = False
            self.caches.append(feat_cache)
        return self._decoder(x, feat_cache=feat_cache, feat_idx=feat_idx, first_chunk=first_chunk)
