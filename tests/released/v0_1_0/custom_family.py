"""A native family from outside the package: DiT, which draws an ImageNet class.

    python examples/custom_family.py facebook/DiT-XL-2-256 "white shark" shark.png

This file is the planner, which the engine process imports and which therefore loads no torch.
custom_family_model.py is the mathematics.
"""

import sys
from typing import Any

import calotype
from calotype.config import DiffusionConfig
from calotype.models import Call, DiffusionKVRequest, Layout, Parameter, Planner, arguments
from calotype.models.checkpoint import Checkpoint

NO_CLASS = 1000


class DiTPlanner(Planner):
    family = "custom_family_model.DiT"
    stores_kv = False

    def __init__(self, checkpoint: Checkpoint, config: DiffusionConfig) -> None:
        super().__init__(checkpoint, config)
        self.transformer = checkpoint.config("transformer")
        labels = checkpoint.index.get("id2label") or {}
        self.classes = {name.strip(): int(number) for number, names in labels.items() for name in names.split(",")}

    def parameters(self) -> dict[str, Parameter]:
        return {
            "num_inference_steps": self.schedule_parameters(steps=50)["num_inference_steps"],
            "guidance_scale": Parameter(arguments.number(), 4.0),
        }

    def all_parameters(self) -> dict[str, Parameter]:
        """Without what this family cannot honour, which then counts as an unknown argument."""
        return {name: p for name, p in super().all_parameters().items() if name not in ("lora", "preview_every")}

    def lay_out(self, call: Call) -> Layout:
        prompt = call.request.prompt
        label = NO_CLASS if prompt == "warm-up" else self.classes.get(prompt or "")
        if label is None:
            raise calotype.InvalidRequestError(f"the prompt must name one of the model's classes, not {prompt!r}")
        labels = [label, NO_CLASS] if call.values["guidance_scale"] > 1 else [label]
        tokens = (self.transformer["sample_size"] // self.transformer["patch_size"]) ** 2
        # One sequence for each guidance branch. No K/V outlives a step, so none has a prefix.
        sequences = [DiffusionKVRequest(branch, prefix_len=0, target_len=tokens) for branch in range(len(labels))]
        return Layout(sequences, details={"labels": labels})

    def sharded_counts(self) -> tuple[int, tuple[int, ...]]:
        return self.transformer["num_attention_heads"], ()

    def warmup_arguments(self) -> dict[str, Any]:
        return {}  # the model has one size


if __name__ == "__main__":
    model, label, output = sys.argv[1:]
    with calotype.Client(model, family="custom_family.DiTPlanner") as client:
        client.generate(label, num_inference_steps=25, seed=0).save(output)
