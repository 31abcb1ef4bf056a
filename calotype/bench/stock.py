"""Opening a checkpoint with stock diffusers."""

import json
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from transformers.utils import is_torchvision_available

from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.components import pipeline_class
from calotype.loader.stand_ins import random_weight


class ImageOnlyQwen3VLProcessor(transformers.Qwen3VLProcessor):
    """Qwen3VLProcessor without its video part, the only one that needs torchvision.

    transformers reads a processor's parts from its constructor's signature, so
    leaving the argument out is enough to stop the part being loaded or checked.
    """

    def __init__(self, image_processor: Any = None, tokenizer: Any = None, chat_template: str | None = None) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def load_pipeline(path: str | Path, **kwargs: Any) -> DiffusionPipeline:
    """`DiffusionPipeline.from_pretrained` for a local directory, torchvision or not."""
    index = json.loads((Path(path) / "model_index.json").read_text())
    if "Qwen3VLProcessor" in index.get("processor", ()) and not is_torchvision_available():
        kwargs["processor"] = ImageOnlyQwen3VLProcessor.from_pretrained(Path(path) / "processor")
    return pipeline_class(str(index["_class_name"])).from_pretrained(path, **kwargs)


def random_transformer(checkpoint: Checkpoint, component: str, device: torch.device, dtype: torch.dtype) -> Any:
    """The stock class with the weights that `load_format="random"` gives Calotype on the same kind of device."""
    with accelerate.init_empty_weights():
        model = getattr(diffusers, checkpoint.index[component][1]).from_config(checkpoint.config(component))
    kept_exact = set(model._keep_in_fp32_modules or ())
    weights = {
        name: random_weight(name, empty.shape, device).to(torch.float32 if kept_exact & {*name.split(".")} else dtype)
        for name, empty in model.state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    return model.eval()


def component_dtypes(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """As `from_pretrained` takes them. Wan's VAE stays in float32, as its makers advise and as Calotype runs it."""
    if checkpoint.has("vae") and checkpoint.index["vae"][1] == "AutoencoderKLWan":
        return {"default": dtype, "vae": torch.float32}
    return {"default": dtype}
