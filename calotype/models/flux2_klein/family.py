"""FLUX.2 klein around its transformer: the text encoder, the schedule's shift and the VAE's statistics."""

import functools
from typing import Any

from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor

from calotype.loader.components import Loader
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.encoders import ids_and_mask, joined_states, keep_layers, run_encoder
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.flux2_klein.plan import TEXT_LAYERS, KleinConfig, stride_of
from calotype.models.flux2_klein.transformer import KleinTransformer
from calotype.segments import Prompt
from calotype.vae import specialise


class Klein(SegmentFamily):
    """Both variants. They differ only in where their planners put the references."""

    solvers_space_flow_sigmas = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        # The encoder comes first, so that the transformer can reuse the memory of the parts that are dropped.
        if loader.wants("text_encoder"):
            self.load_encoder(loader)
        if loader.is_leader:
            self.autoencoder = load_autoencoder(loader)
        self.channels = self.load_transformer(loader, KleinTransformer, KleinConfig).in_channels

    def load_encoder(self, loader: Loader) -> None:
        self.text_encoder = keep_layers(loader.model("text_encoder").model, max(TEXT_LAYERS))

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """Padding is encoded too, because the transformer attends to it."""
        encode = functools.partial(joined_states, self.text_encoder, prompt.layers)
        return run_encoder(self, prompt.layers, encode, *ids_and_mask(prompt))

    def shift(self, state: DiffusionRequestState, solver: Any) -> float:
        steps = state.plan.details["num_inference_steps"]  # the pipelines go by it even when given sigmas
        return compute_empirical_mu(state.first_branch.target.length, steps)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return self.autoencoder.latents(latents, state.first_branch.target.shape)


def load_autoencoder(loader: Loader) -> Autoencoder:
    """FLUX.2's VAE, which keeps the statistics of its latents in a batch norm."""
    vae = specialise(loader.model("vae"))
    std = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    return Autoencoder(vae, (2, 2), stride_of(loader.checkpoint), (vae.bn.running_mean, std))
