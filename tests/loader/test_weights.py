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
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import weight_slices
from calotype.layers.quant import PackedLinear
from calotype.layers.shards import Alone
from calotype.loader.blank import BlankLoader
from calotype.loader.weights import Weights
from calotype.models.anyflow.plan import AnyFlowConfig
from calotype.models.anyflow.transformer import AnyFlowTransformer
from calotype.models.base.family import NativeFamily
from calotype.models.flux.plan import FluxConfig
from calotype.models.flux.transformer import FluxTransformer
from calotype.models.flux2_klein.plan import KleinConfig
from calotype.models.flux2_klein.transformer import KleinTransformer
from calotype.models.flux3.plan import Flux3Config
from calotype.models.flux3.transformer import Flux3Transformer
from calotype.models.krea2.plan import KreaConfig
from calotype.models.krea2.transformer import KreaTransformer
from calotype.models.qwen_image.plan import QwenConfig
from calotype.models.qwen_image.transformer import QwenImageTransformer
from calotype.models.qwen_image_1.plan import Qwen1Config
from calotype.models.qwen_image_1.transformer import QwenImage1Transformer
from calotype.models.registry import planner_class
from calotype.models.wan.plan import WanConfig
from calotype.models.wan.transformer import WanTransformer
from calotype.models.wan_i2v.plan import PictureConfig
from calotype.models.wan_i2v.transformer import build_transformer
from calotype.models.z_image.plan import ZImageConfig
from calotype.models.z_image.transformer import ZImageTransformer
from calotype.plugins import import_class
from tests.simgpu.published import MODELS, write_published
from tests.support import QWEN, checkpoint
from tests.support.checkpoints import randomize
from tests.support.families import each_family
from tests.support.files import saved, weights_of

CPU = torch.device("cpu")
FAMILIES = {
    QWEN: (QwenImageTransformer, QwenConfig),
    "flux1": (FluxTransformer, FluxConfig),
    "flux2-klein": (KleinTransformer, KleinConfig),
    "wan": (functools.partial(WanTransformer, expert="transformer"), WanConfig),
    "wan-flf2v": (functools.partial(build_transformer, expert="transformer"), PictureConfig),
    "z-image": (ZImageTransformer, ZImageConfig),
    "qwen-image": (QwenImage1Transformer, Qwen1Config),
    "flux3": (Flux3Transformer, Flux3Config),
    "krea2": (KreaTransformer, KreaConfig),
    "anyflow-far": (functools.partial(AnyFlowTransformer, expert="transformer"), AnyFlowConfig),
}


def open_weights(folder, rank=0, size=1):
    return Weights(folder, "transformer", CPU, torch.float32, SimpleNamespace(rank=rank, size=size))


def build(family, weights, folder):
    transformer_class, config_class = FAMILIES[family]
    return transformer_class(weights, folder.settings(config_class, "transformer"))


def widened_state(model):
    """The model's state, as it would be if no layer were packed."""
    state = model.state_dict()
    for path, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            del state[f"{path}.codes"], state[f"{path}.scales"]
            state[f"{path}.weight"] = layer.matrix_on(CPU)
    return state


def stock_class(folder):
    return getattr(diffusers, folder.index["transformer"][1])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ranks_together_hold_every_tensor_under_its_name(family):
    folder = Checkpoint(checkpoint(family))
    in_file = load_file(folder.weight_files("transformer")[0])
    rebuilt = {name: torch.full_like(tensor, torch.nan) for name, tensor in in_file.items()}
    ranks = min(4, planner_class(folder.pipeline)(folder, DiffusionConfig(str(folder.path))).heads)
    for rank in range(ranks):
        for name, _, where, held, offset in weight_slices(build(family, open_weights(folder, rank, ranks), folder)):
            rebuilt[name][where] = (held - offset).reshape(rebuilt[name][where].shape)
    torch.testing.assert_close(rebuilt, in_file)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_transformer_takes_the_weights_of_a_replaced_component(family, tmp_path):
    own = Checkpoint(checkpoint(family))
    stock = stock_class(own).from_config(own.config("transformer"))
    randomize(stock, 1, "other").save_pretrained(tmp_path)
    replaced = Checkpoint(own.path, {"transformer": tmp_path})

    transformer = build(family, open_weights(own), own)
    wanted = build(family, open_weights(replaced), replaced).state_dict()
    assert not any(torch.equal(tensor, wanted[name]) for name, tensor in transformer.state_dict().items())
    weights = open_weights(replaced)
    weights.load_into(transformer)
    weights.finish()
    torch.testing.assert_close(transformer.state_dict(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("wan-flf2v", "blocks.0.attn2.norm_added_q.weight"),
        ("z-image", "norm_final.weight"),
        ("qwen-image", "__index_timestep_zero__"),
        ("flux3", "repa_projectors.0.weight"),
    ],
)
def test_a_leftover_of_published_files_is_named_and_any_other_spare_tensor_refused(family, name, tmp_path):
    def load(spare):
        tensors = weights_of(checkpoint(family), "transformer") | {spare: torch.ones(0)}
        folder = Checkpoint(checkpoint(family), {"transformer": saved(tensors, tmp_path / "a.safetensors")})
        weights = open_weights(folder)
        build(family, weights, folder)
        weights.finish()
        return weights

    warnings = []
    load(name).warn_of_unused(warnings.append)
    assert len(warnings) == 1 and f"has no use for {name}" in warnings[0]
    with pytest.raises(calotype.InvalidRequestError, match="stray"):
        load("stray.weight")


BILLIONS = {"flux1-dev": 11.9, "flux2-dev": 32.2, "z-image": 6.2, "qwen-image": 20.4, "krea2": 12.8}


@pytest.mark.parametrize("name", each_family(*BILLIONS, "flux3", "wan-flf2v-14b", among=MODELS))
def test_at_published_dimensions_a_family_reads_exactly_the_stock_models_tensors(name, tmp_path):
    folder = Checkpoint(write_published(name, tmp_path / name))
    with accelerate.init_empty_weights():
        stock = stock_class(folder).from_config(folder.config("transformer"))
    config = DiffusionConfig(str(folder.path))
    loader = BlankLoader(folder, config, torch.device("meta"), torch.bfloat16, Alone(), True, print)
    family = import_class(planner_class(folder.pipeline).family, NativeFamily)(loader)
    shapes = {piece.name: piece.shape for piece in weight_slices(family["transformer"])}
    assert shapes == {name: tuple(tensor.shape) for name, tensor in stock.state_dict().items()}
    if name in BILLIONS:  # as their makers say
        assert round(stock.num_parameters() / 1e9, 1) == BILLIONS[name]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_configs_defaults_are_those_of_the_stock_class(family):
    stock = inspect.signature(stock_class(Checkpoint(checkpoint(family))).__init__).parameters
    defaults = msgspec.structs.asdict(FAMILIES[family][1]())
    assert defaults == {name: msgspec.convert(stock[name].default, type(own)) for name, own in defaults.items()}


def test_a_config_of_the_wrong_type_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"num_layers": "many"}')
    with pytest.raises(calotype.InvalidRequestError, match=r"config\.json: Expected `int`.*num_layers"):
        Checkpoint(checkpoint(), {"transformer": tmp_path}).settings(QwenConfig, "transformer")
