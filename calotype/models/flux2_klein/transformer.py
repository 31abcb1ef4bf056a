"""The FLUX.2 transformer: blocks with separate weights for text and pictures, then blocks that treat them alike."""

from torch.nn import functional as F

from calotype.errors import InvalidRequestError
from calotype.layers.attention import AttentionLayer
from calotype.layers.batch import ForwardBatch
from calotype.layers.blocks import JOINT, Block, Condition, ParallelBlock, split_modulation
from calotype.layers.mlp import Expansion
from calotype.layers.shards import Width
from calotype.layers.transformer import Transformer
from calotype.loader.blocks import BlockLoader
from calotype.loader.weights import Weights
from calotype.models.flux2_klein.plan import KleinConfig


class KleinTransformer(Transformer):
    """All blocks of a kind share their modulation."""

    def __init__(self, weights: Weights, config: KleinConfig) -> None:
        super().__init__()
        if config.patch_size != 1:
            raise InvalidRequestError("a klein transformer has patch_size 1; try family='diffusers'")
        attention = AttentionLayer(config.num_attention_heads, config.attention_head_dim)
        load = BlockLoader(weights, attention, config.inner, config.eps)
        self.dtype = weights.dtype
        self.rope_axes = config.axes_dims_rope
        self.rope_theta = config.rope_theta

        features = config.timestep_guidance_channels
        self.time_in = load.time_embedder("time_guidance_embed.timestep_embedder", features)
        self.guidance_in = None
        if config.guidance_embeds:
            self.guidance_in = load.time_embedder("time_guidance_embed.guidance_embedder", features)
        self.text_modulation = load.modulation("double_stream_modulation_txt.linear", 6)
        self.image_modulation = load.modulation("double_stream_modulation_img.linear", 6)
        self.joint_modulation = load.modulation("single_stream_modulation.linear", 3)
        self.embedders = load.text_and_image_inputs(config.joint_attention_dim, config.in_channels)

        blocks: list[Block] = []
        for index in range(config.num_layers):
            blocks.append(load.double_stream_block(f"transformer_blocks.{index}", gated=True, own_modulation=False))
        for index in range(config.num_single_layers):
            blocks.append(_parallel_block(load, f"single_transformer_blocks.{index}"))
        self.set_blocks(blocks)
        self.output = load.output_layer(config.out_channels or config.in_channels)

    def condition(self, batch: ForwardBatch) -> Condition:
        """After its time, a slot has a guidance scale only for dev: the klein pipelines never give one."""
        times = batch.times.to(self.dtype)
        time = self.time_in(times[:, 0] / 1000 * 1000)  # the round trip is part of how it was trained to read time
        if self.guidance_in is not None and times.shape[1] > 1:
            time = time + self.guidance_in(times[:, 1] * 1000)
        time = F.silu(time)
        shared = {
            "text": split_modulation(self.text_modulation(time), 2),
            "image": split_modulation(self.image_modulation(time), 2),
            JOINT: split_modulation(self.joint_modulation(time), 1),
        }
        return Condition(time, shared)


def _parallel_block(load: BlockLoader, name: str) -> ParallelBlock:
    """The checkpoint's one input layer is read as two, so that the last block can run the second on fewer tokens."""
    fused = f"{name}.attn.to_qkv_mlp_proj"
    widths: list[Width] = [*[load.attention.query_heads] * 3, load.inner, load.inner]
    qkv = load.weights.column_sections(fused, widths, slice(0, 3), load.width)
    mlp = Expansion(load.weights.column_sections(fused, widths, slice(3, 5), load.width), gated=True)
    return load.parallel_block(name, mlp, f"{name}.attn.to_out", qkv=qkv)
