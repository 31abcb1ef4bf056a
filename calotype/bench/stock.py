"""Opening a checkpoint with stock diffusers."""

from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from transformers.utils import is_torchvision_available

from calotype.inputs.checkpoint import Checkpoint
from calotype.loader.components import pipeline_class
from calotype.loader.processors import takes_video, without_video
from calotype.loader.stand_ins import random_weight


class ModularAsPlain:
    """A modular pipeline that is called as a plain one, for a model that has none. It reads prompts as given."""

    def __init__(self, class_name: str, **components: Any) -> None:
        kind = getattr(diffusers, class_name)
        blocks = getattr(diffusers, kind.default_blocks_name)()
        blocks.sub_blocks.pop("prompt_upsampler")
        self.modular = kind(blocks)
        self.modular.update_components(**components)
        self.components = components

    def __getattr__(self, name: str) -> Any:
        return getattr(self.modular, name)

    def to(self, *args: Any, **kwargs: Any) -> "ModularAsPlain":
        self.modular.to(*args, **kwargs)
        return self

    def __call__(self, guidance_scale: float | None = None, **arguments: Any) -> tuple[Any]:
        guider = self.modular.components.get("guider")
        if guidance_scale is not None:
            self.modular.update_components(guider=guider.new(guidance_scale=guidance_scale))
        wants_latents = arguments.get("output_type") == "latent"
        try:
            if wants_latents:
                return (self.modular(**arguments | {"output_type": "pt"}, output="latents"),)
            return (self.modular(**arguments, output="images"),)
        finally:
            if guidance_scale is not None:
                self.modular.update_components(guider=guider)


def load_pipeline(path: str | Path, **kwargs: Any) -> Any:
    """`DiffusionPipeline.from_pretrained` for a local directory, torchvision or not."""
    checkpoint = Checkpoint(path)
    classes = {name: _class_of(checkpoint, name) for name in checkpoint.component_names() if name not in kwargs}
    for name, stock in classes.items():
        if takes_video(stock):
            kwargs[name] = without_video(stock).from_pretrained(checkpoint.locate(name))
    if checkpoint.pipeline.startswith("Flux3"):
        return ModularAsPlain(
            checkpoint.pipeline.replace("Pipeline", "ModularPipeline"), **_parts(checkpoint, classes, kwargs)
        )
    if checkpoint.pipeline == "Flux2Pipeline" and not _opens_pixtral(checkpoint):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.locate("tokenizer"))
        tokenizer.tokenizer = tokenizer  # so that it stands in for Pixtral's processor, as far as text goes
        return pipeline_class(checkpoint.pipeline)(**_parts(checkpoint, classes, kwargs | {"tokenizer": tokenizer}))
    return pipeline_class(checkpoint.pipeline).from_pretrained(path, **kwargs)


def _opens_pixtral(checkpoint: Checkpoint) -> bool:
    return is_torchvision_available() and checkpoint.index["tokenizer"][1] == "PixtralProcessor"


def _parts(checkpoint: Checkpoint, classes: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Every component, for a pipeline that cannot load its own. `given` may have some, and the dtype."""
    dtype = given.get("dtype")
    options = {"dtype": dtype["default"] if isinstance(dtype, dict) else dtype}
    parts = {name: given[name] for name in checkpoint.component_names() if name in given}
    for name in classes.keys() - parts.keys():
        is_model = issubclass(classes[name], torch.nn.Module)
        parts[name] = classes[name].from_pretrained(checkpoint.locate(name), **options if is_model else {})
    return parts


def _class_of(checkpoint: Checkpoint, component: str) -> Any:
    library, name = checkpoint.index[component]
    return getattr({"diffusers": diffusers, "transformers": transformers}.get(library), name, object)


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
