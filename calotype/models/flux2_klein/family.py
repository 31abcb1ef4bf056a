"""FLUX.2 klein around its transformer: the text encoder, the schedule's shift and the VAE's statistics."""

from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor, nn

from calotype.layers.upsampling import speed_up_vae
from calotype.loader.components import Loader
from calotype.models.base.autoencoder import Autoencoder
from calotype.models.base.segment_family import SegmentFamily
from calotype.models.base.state import DiffusionRequestState
from calotype.models.flux2_klein.plan import TEXT_LAYERS, KleinArguments, KleinConfig, stride_of
from calotype.models.flux2_klein.transformer import KleinTransformer
from calotype.segments import Prompt


class Klein(SegmentFamily):
    """Both variants. They differ only in where their planners put the references."""

    solvers_space_flow_sigmas = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        # The encoder comes first, so that the transformer can reuse the memory of the parts that are dropped.
        if loader.wants("text_encoder"):
            self.text_encoder = loader.model("text_encoder").model  # without its language-model head
            if len(self.text_encoder.layers) > max(TEXT_LAYERS):
                del self.text_encoder.layers[max(TEXT_LAYERS) :]
                self.text_encoder.norm = nn.Identity()  # it belongs to the last layer's state alone
        if loader.is_leader:
            vae = speed_up_vae(loader.model("vae"), self.device)
            std = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
            self.autoencoder = Autoencoder(vae, (2, 2), stride_of(loader.checkpoint), (vae.bn.running_mean, std))
        self.channels = self.load_transformer(loader, KleinTransformer, KleinConfig).in_channels

    def encode_text(self, prompt: Prompt, pictures: list[Any]) -> Tensor:
        """Padding is encoded too, because the transformer attends to it."""
        ids = torch.tensor([prompt.ids], device=self.device)
        mask = torch.zeros_like(ids)
        mask[:, slice(*prompt.kept)] = 1
        output = self.text_encoder(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        return torch.cat([output.hidden_states[layer][0] for layer in prompt.layers], dim=1)

    def shift(self, state: DiffusionRequestState, solver: Any) -> float:
        steps = state.arguments(KleinArguments).num_inference_steps  # the pipelines go by it even when given sigmas
        return compute_empirical_mu(state.first_branch.target.length, steps)

    def unpack_latents(self, state: DiffusionRequestState, latents: Tensor) -> Tensor:
        return self.autoencoder.latents(latents, state.first_branch.target.shape)
