"""Random LoRAs in every spelling, and stock pipelines with their changes merged in by hand."""

import contextlib
import functools
import itertools
import random

import numpy as np
import torch
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers

from tests.support import assert_close, checkpoint, load_stock, media, oracle
from tests.support.checkpoints import example_call
from tests.support.files import flux2_vae, in_makers_layout, in_makers_order, makers_names, quantised, saved

STRENGTH = 0.8
PREFIXES = (
    *("", "transformer.", "diffusion_model.", "model.diffusion_model.", "base_model.model."),
    *("lora_unet_", "lora_transformer_", "lycoris_"),
)
SPELLINGS = list(itertools.product(("diffusers", "makers"), "._"))


def draw(*shape, size=1.0):
    return size * torch.randn(shape) / shape[-1] ** 0.5


def low_rank(down_name, up_name, alpha=None):
    def part(weight):
        down, up = draw(4, weight.shape[1]), draw(len(weight), 4, size=0.15)
        tensors = {down_name: down, up_name: up}
        if alpha is None:
            return tensors, weight + STRENGTH * up @ down
        return tensors | {"alpha": torch.tensor(alpha)}, weight + STRENGTH * alpha / 4 * up @ down

    return part


def difference(weight):
    values = draw(*weight.shape, size=0.15)
    return {"diff": values}, weight + STRENGTH * values


def lokr(weight, factored=False):
    left, right = draw(4, 2), draw(len(weight) // 4, weight.shape[1] // 2, size=0.15)
    if not factored:  # then the alpha does not count
        tensors = {"lokr_w1": left, "lokr_w2": right, "alpha": torch.tensor(1e10)}
        return tensors, weight + STRENGTH * torch.kron(left, right)
    first, second = draw(len(right), 3, size=0.1), draw(3, right.shape[1])
    tensors = {"lokr_w1": left, "lokr_w2_a": first, "lokr_w2_b": second, "alpha": torch.tensor(6)}
    return tensors, weight + STRENGTH * 2 * torch.kron(left, first @ second)


def dora(weight, axis, as_peft=False):
    down, up = draw(4, weight.shape[1]), draw(len(weight), 4, size=0.15)
    lengths = weight.norm(dim=axis, keepdim=True)
    lengths *= 1 + 0.1 * torch.randn(lengths.shape)
    changed = weight + (STRENGTH if as_peft else 1) * up @ down
    changed *= lengths / changed.norm(dim=axis, keepdim=True)
    if as_peft:
        return {"lora_A.weight": down, "lora_B.weight": up, "lora_magnitude_vector": lengths.flatten()}, changed
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "dora_scale": lengths}
    return tensors, weight + STRENGTH * (changed - weight)


PARTS = {
    "PEFT": low_rank("lora_A.weight", "lora_B.weight"),
    "DiffSynth": low_rank("lora_A.default.weight", "lora_B.default.weight"),
    "PEFT with alpha": low_rank("lora_A.weight", "lora_B.weight", alpha=6.0),
    "kohya": low_rank("lora_down.weight", "lora_up.weight", alpha=2.0),
    "old diffusers": low_rank("lora.down.weight", "lora.up.weight"),
    "XLabs": low_rank("down.weight", "up.weight"),
    "difference": difference,
    "LoKr": lokr,
    "factored LoKr": functools.partial(lokr, factored=True),
    "DoRA of rows": functools.partial(dora, axis=1),
    "DoRA of columns": functools.partial(dora, axis=0),
    "PEFT's DoRA": functools.partial(dora, axis=1, as_peft=True),
}


@functools.cache
def _pipeline(model):
    return load_stock(model)


@contextlib.contextmanager
def by_hand(model):
    """A stock pipeline whose weights may be changed until the block ends."""
    pipeline = _pipeline(model)
    parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    originals = [(weight, weight.clone()) for part in parts for weight in part.requires_grad_(False).parameters()]
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            yield pipeline
    finally:
        for weight, original in originals:
            weight.copy_(original)


def add_layer(weights, stem, part, family="flux"):
    """Merges a random change into `weights`, which a file has as the one layer `stem`. Returns the file's tensors."""
    whole = in_makers_order(family, stem, torch.cat([weight.flatten(1) for weight in weights]))
    tensors, changed = PARTS[part](whole)
    by_weight = in_makers_order(family, stem, changed).split([len(own) for own in weights])
    for weight, rows in zip(weights, by_weight, strict=True):
        weight.copy_(rows.view(weight.shape))
    return {f"{stem}.{name}": tensor for name, tensor in tensors.items()}


def random_lora(family, transformer, combinations, rng):
    """Gives each layer the next of `combinations`, while they last. Vectors and tables get differences."""
    weights = dict(transformer.named_parameters())
    layers = list(makers_names(family, weights).items())
    rng.shuffle(layers)
    tensors = {}
    for theirs, ours in layers:
        if not combinations:
            break
        is_matrix = weights[ours[0]].ndim == 2 and ours[0].endswith(".weight")
        prefix, (names, separator), part = combinations.pop() if is_matrix else rng.choice(combinations)
        name = theirs
        if names == "diffusers":
            name = rng.choice(ours)
            ours = [name]
        layer, _, kind = name.rpartition(".")
        stem = prefix + (layer if kind in ("weight", "bias", "scale") else name).replace(".", separator)
        own = [weights[name] for name in ours]
        if is_matrix:
            tensors |= add_layer(own, stem, part, family)
            continue
        changes = [0.05 * torch.randn(weight.shape) for weight in own]
        for weight, change in zip(own, changes, strict=True):
            weight += STRENGTH * change
        key = f"{stem}.diff_b" if kind == "bias" else f"{stem}.diff"
        if kind == "modulation" and separator == ".":
            key = f"{prefix}{layer}.diff_m"
        tensors[key] = in_makers_order(family, name, torch.cat(changes))
    return tensors


def assert_random_loras_match(client, family, folder, files=None, **options):
    """As many files as it takes to use every combination of prefix, layer spelling and part, or the first `files`."""
    rng = random.Random(family)
    combinations = list(itertools.product(PREFIXES, SPELLINGS, PARTS))
    rng.shuffle(combinations)
    model = checkpoint(family)
    call = example_call(family) | {"seed": 0, "num_inference_steps": 2, "output_type": "np"} | options
    plain = oracle(model, **call)
    for number in itertools.count():
        if not combinations or number == files:
            break
        with by_hand(model) as pipeline:
            file = saved(random_lora(family, pipeline.transformer, combinations, rng), folder / f"{number}.safetensors")
            expected = oracle(pipeline, **call)
        result = client.generate(**call, lora={"path": file, "scale": STRENGTH, "target": "transformer"})
        assert np.abs(expected - plain).max() > 0.02
        assert_close(media(result), expected)
        assert result.warnings == []
    assert_close(media(client.generate(**call)), plain)


def assert_encoder_lora_matches(client, model, call, file, stems):
    """`stems` gives the file's name for each (component, layer). Cached encodings must serve only their own LoRA."""
    plain = oracle(model, **call)
    with by_hand(model) as pipeline:
        tensors = {}
        for (component, layer), stem in stems.items():
            weight = pipeline.components[component].get_submodule(layer).weight
            down, up = draw(4, weight.shape[1]), draw(len(weight), 4)
            weight += up @ down
            tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
        expected = oracle(pipeline, **call)
    assert np.abs(expected - plain).max() > 0.01
    for lora, reference in [(None, plain), (saved(tensors, file), expected), ((file, 0), plain), (None, plain)]:
        assert_close(media(client.generate(**call | {"output_type": "np"}, lora=lora)), reference)


def assembled_klein(pipeline, folder):
    """Options with single files and a merged LoRA for all of klein's models. `pipeline` gets their values."""
    transformer, values = quantised(in_makers_layout("flux2", pipeline.transformer.state_dict()), "BFL FP8", "blocks")
    pipeline.transformer.load_state_dict(convert_flux2_transformer_checkpoint_to_diffusers(values))
    encoder, values = quantised(pipeline.text_encoder.state_dict(), "ComfyUI int8", "mlp")
    pipeline.text_encoder.load_state_dict(values)
    pipeline.vae.decoder.conv_out.weight *= 0.5
    files = {"transformer": transformer, "text_encoder": encoder, "vae": flux2_vae(pipeline.vae.state_dict())}
    components = {name: saved(tensors, folder / f"{name}.safetensors") for name, tensors in files.items()}

    attention = pipeline.transformer.transformer_blocks[1].attn
    single = pipeline.transformer.single_transformer_blocks[0].attn
    qkv = [attention.to_q.weight, attention.to_k.weight, attention.to_v.weight]
    lora = add_layer(qkv, "double_blocks.1.img_attn.qkv", "DoRA of columns")
    lora |= add_layer([single.to_qkv_mlp_proj.weight], "single_blocks.0.linear1", "LoKr")
    lora |= add_layer([single.to_out.weight], "single_blocks.0.linear2", "DoRA of rows")
    lora |= add_layer(
        [pipeline.text_encoder.model.layers[0].mlp.up_proj.weight], "lora_te_layers_0_mlp_up_proj", "kohya"
    )
    return {"components": components, "merged_lora": (saved(lora, folder / "merged.safetensors"), STRENGTH)}
