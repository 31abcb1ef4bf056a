"""A native family from outside the package: DiT, which draws an ImageNet class.

    python examples/custom_family.py facebook/DiT-XL-2-256 "white shark" shark.png

This file is the planner, which the engine process imports and which therefore loads no torch.
custom_family_model.py is the mathematics.
"""

import sys

from msgspec import Struct

import calotype
from calotype.models import Branch, Call, Parameter, Prompt, SegmentPlanner, Target

NO_CLASS = 1000


class DiTConfig(Struct):
    """What this family reads of transformer/config.json."""

    num_attention_heads: int
    attention_head_dim: int
    in_channels: int
    out_channels: int | None
    num_layers: int
    sample_size: int
    patch_size: int
    num_embeds_ada_norm: int
    norm_eps: float


class DiTIndex(Struct):
    id2label: dict[int, str] = {}


class DiTArguments(Struct):
    num_inference_steps: int = 50
    guidance_scale: float = 4.0


class DiTPlanner(SegmentPlanner[DiTArguments]):
    family = "custom_family_model.DiT"
    arguments = DiTArguments
    input_names = frozenset()
    stores_kv = False

    def read_checkpoint(self) -> None:
        config = self.checkpoint.settings(DiTConfig, "transformer")
        self.heads = config.num_attention_heads
        self.side = config.sample_size // config.patch_size
        self.classes = {"warm-up": NO_CLASS}
        for label, names in self.checkpoint.settings(DiTIndex).id2label.items():
            self.classes |= {name.strip(): label for name in names.split(",")}

    def all_parameters(self) -> dict[str, Parameter]:
        """Without what this family cannot honour, which then counts as an unknown argument."""
        return {name: p for name, p in super().all_parameters().items() if name not in ("lora", "preview_every")}

    def describe(self, call: Call, arguments: DiTArguments) -> list[Branch]:
        name = call.request.prompt
        if name not in self.classes:
            raise calotype.InvalidRequestError(f"the prompt must name one of the model's classes, not {name!r}")
        labels = [self.classes[name]]
        if arguments.guidance_scale > 1:
            labels.append(NO_CLASS)
        # A row is only the picture. Its class is a pooled prompt: one vector that modulates all its tokens.
        row = (Target(shape=(self.side, self.side)),)
        return [Branch(None, row, pooled=Prompt(length=1, ids=(label,))) for label in labels]


if __name__ == "__main__":
    model, label, output = sys.argv[1:]
    with calotype.Client(model, family="custom_family.DiTPlanner") as client:
        client.generate(label, num_inference_steps=25, seed=0).save(output)
