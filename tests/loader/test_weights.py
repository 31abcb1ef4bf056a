"""Transformers hold their weights by the checkpoint's own names, and families read their configs as diffusers does."""

import functools
import inspect
from types import SimpleNamespace

import accelerate
import diffusers
import msgspec
import pytest
import torch
from safetensors.torch import load_file

import calotype
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import weight_slices
from calotype.layers.quant import PackedLinear
from calotype.loader.stand_ins import BlankWeights
from calotype.loader.weights import Weights
from calotype.models.anyflow.plan import AnyFlowConfig
from calotype.models.anyflow.transformer import AnyFlowTransformer
from calotype.models.flux.plan import FluxConfig
from calotype.models.flux.transformer import FluxTransformer
from calotype.models.flux2_klein.plan import KleinConfig
from calotype.models.flux2_klein.transformer import KleinTransformer
from calotype.models.qwen_image.plan import QwenConfig
from calotype.models.qwen_image.transformer import QwenImageTransformer
from calotype.models.wan.plan import WanConfig
from calotype.models.wan.transformer import WanTransformer
from tests.simgpu.published import MODELS, write_published
from tests.support import QWEN, checkpoint

CPU = torch.device("cpu")
FAMILIES = {
    QWEN: (QwenImageTransformer, QwenConfig),
    "flux1": (FluxTransformer, FluxConfig),
    "flux2-klein": (KleinTransformer, KleinConfig),
    "wan": (functools.partial(WanTransformer, expert="transformer"), WanConfig),
    "anyflow-far": (functools.partial(AnyFlowTransformer, expert="transformer"), AnyFlowConfig),
}


def open_weights(folder, rank=0, size=1, kind=Weights, device=CPU):
    return kind(folder, "transformer", device, torch.float32, SimpleNamespace(rank=rank, size=size))


def build(family, weights, folder):
    transformer_class, config_class = FAMILIES[family]
    return transformer_class(weights, folder.settings(config_class, "transformer"))


def widened_state(model):
    """The model's state, as it would be if no layer were packed."""
    state = model.state_dict()
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            del state[f"{path}.codes"], state[f"{path}.scales"]
            state[f"{path}.weight"] = layer.widen(CPU)
    return state


def stock_class(folder):
    return getattr(diffusers, folder.index["transformer"][1])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ranks_together_hold_every_tensor_under_its_name(family):
    folder = Checkpoint(checkpoint(family))
    in_file = load_file(folder.weight_files("transformer")[0])
    rebuilt = {name: torch.full_like(tensor, torch.nan) for name, tensor in in_file.items()}
    for rank in range(2):
        for name, _, where, held, offset in weight_slices(build(family, open_weights(folder, rank, 2), folder)):
            rebuilt[name][where] = (held - offset).reshape(rebuilt[name][where].shape)
    torch.testing.assert_close(rebuilt, in_file)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_transformer_takes_the_weights_of_a_replaced_component(family, tmp_path):
    own = Checkpoint(checkpoint(family))
    stock = stock_class(own).from_config(own.config("transformer"))
    stock.save_pretrained(tmp_path)
    replaced = Checkpoint(own.path, {"transformer": tmp_path})

    transformer = build(family, open_weights(own), own)
    wanted = build(family, open_weights(replaced), replaced).state_dict()
    assert not any(torch.equal(tensor, wanted[name]) for name, tensor in transformer.state_dict().items())
    weights = open_weights(replaced)
    weights.load_into(transformer)
    weights.finish()
    torch.testing.assert_close(transformer.state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flux1-dev", "flux1-schnell", "flux1-fill"])
def test_at_published_dimensions_flux1_reads_exactly_the_stock_models_tensors(name, tmp_path):
    folder = Checkpoint(write_published(name, tmp_path / name))
    with accelerate.init_empty_weights():
        stock = stock_class(folder).from_config(folder.config("transformer"))
    ours = build("flux1", open_weights(folder, kind=BlankWeights, device=torch.device("meta")), folder)
    shapes = {piece.name: piece.shape for piece in weight_slices(ours)}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in stock.state_dict().items()}
    assert len(shapes) == (1156 if MODELS[name].family == "flux1-schnell" else 1160)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_configs_defaults_are_those_of_the_stock_class(family):
    stock = inspect.signature(stock_class(Checkpoint(checkpoint(family))).__init__).parameters
    defaults = msgspec.structs.asdict(FAMILIES[family][1]())
    assert defaults == {name: stock[name].default for name in defaults}


def test_a_config_of_the_wrong_type_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"num_layers": "many"}')
    with pytest.raises(calotype.InvalidRequestError, match=r"config\.json: Expected `int`.*num_layers"):
        Checkpoint(checkpoint(), {"transformer": tmp_path}).settings(QwenConfig, "transformer")
