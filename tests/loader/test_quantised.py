"""Quantised layers and files against plain references, without an engine."""

import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
from torch.nn import functional as F

import calotype
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import Linear
from calotype.layers.quant import FP8Linear, PackedLinear
from calotype.loader.component_files import ComponentFiles
from calotype.loader.quantiser import Quantiser
from calotype.loader.stand_ins import BlankWeights
from calotype.loader.weights import Weights
from calotype.memory.movable import bytes_of
from tests.loader.test_single_files import loader_of, replaced
from tests.loader.test_weights import CPU, build, open_weights, widened_state
from tests.simgpu.published import MODELS, write_published
from tests.support import QWEN, checkpoint
from tests.support.files import in_makers_layout, quantised, renamed, saved, weights_of
from tests.support.quantising import rounded, saved_as_gguf

ALONE = SimpleNamespace(rank=0, size=1)
KLEIN = "flux2-klein"


def built(family, folder, quantiser, kind=Weights, device=CPU, dtype=torch.float32):
    return build(family, kind(folder, "transformer", device, dtype, ALONE, quantiser), folder)


def layers_of(model):
    return [layer for layer in model.modules() if isinstance(layer, Linear)]


@pytest.mark.parametrize(("method", "has_fp8_products"), [("fp8", True), ("fp8", False), ("int8", False)])
def test_every_layer_computes_as_the_plain_reference(method, has_fp8_products):
    folder = Checkpoint(checkpoint("flux1"))
    exact = built("flux1", folder, Quantiser())
    small = built("flux1", folder, Quantiser(method, has_fp8_products))
    kinds = set()
    for wide, layer in zip(layers_of(exact), layers_of(small), strict=True):
        x = torch.randn(5, layer.in_features, generator=torch.Generator().manual_seed(0))
        name = layer.parts[0].name
        if "blocks" not in name:
            expected = wide(x)
        elif ".norm" in name:
            expected = F.linear(x, rounded(wide.weight, "int8"), wide.bias)
        else:
            expected = F.linear(rounded(x, "fp8") if has_fp8_products else x, rounded(wide.weight, method), wide.bias)
        torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-5)
        assert layer(x[:0]).shape == (0, layer.out_features)
        kinds.add(type(layer))
    assert kinds == {Linear, PackedLinear, FP8Linear if has_fp8_products else PackedLinear}


@pytest.mark.parametrize(
    ("name", "family"), [("qwen-image-2.1", QWEN), ("flux1-dev", "flux1"), ("klein-4b", KLEIN), ("wan-1.3b", "wan")]
)
def test_at_published_dimensions_a_transformer_takes_at_most_55_percent(name, family, tmp_path):
    assert MODELS[name].family == family
    folder = Checkpoint(write_published(name, tmp_path / name))
    wide, *small = (
        bytes_of(built(family, folder, quantiser, BlankWeights, torch.device("meta"), torch.bfloat16))
        for quantiser in (Quantiser(), Quantiser("fp8", True), Quantiser("int8"))
    )
    assert all(0.5 * wide < size <= 0.55 * wide for size in small)


def test_an_fp8_file_keeps_its_codes_with_or_without_the_option(tmp_path):
    stored, _ = quantised(in_makers_layout(KLEIN, weights_of(checkpoint(KLEIN), "transformer")), "BFL FP8", "blocks")
    folder = replaced(KLEIN, "transformer", saved(stored, tmp_path / "a.safetensors"))
    for quantiser, kind in ((Quantiser(), PackedLinear), (Quantiser("fp8", True), FP8Linear)):
        layer = built(KLEIN, folder, quantiser).blocks[0].streams["image"].heads.qkv
        assert type(layer) is kind
        assert torch.equal(layer.codes, stored["double_blocks.0.img_attn.qkv.weight"].view(torch.uint8).flatten())
        assert layer.scales.unique() == stored["double_blocks.0.img_attn.qkv.weight_scale"]


KINDS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS")


@pytest.mark.parametrize("kind", [*KINDS, "BF16", "F16", "TQ2_0"])
def test_gguf_values_are_those_of_the_gguf_package(kind, tmp_path):
    tensors = {"a.weight": torch.randn(8, 512), "b.weight": torch.randn(32, 40)}
    file, values = saved_as_gguf(tensors, tmp_path / "a.gguf", lambda name: kind, reshaped=["b.weight"])
    files = ComponentFiles(replaced(KLEIN, "transformer", file), "transformer")
    assert (files.format_of("a.weight") is not None, files.format_of("b.weight")) == (kind in KINDS, None)
    for name, where in [("a.weight", ()), ("a.weight", (slice(2, 5), slice(100, 300))), ("b.weight", (slice(3, 9),))]:
        assert torch.equal(files.read(name, where).float(), values[name][where])


@pytest.mark.parametrize("kind", KINDS)
def test_widening_gguf_again_makes_no_tensor_from_the_hosts_values(kind, tmp_path):
    file, _ = saved_as_gguf({"a.weight": torch.randn(8, 512)}, tmp_path / "a.gguf", lambda name: kind)
    files = ComponentFiles(replaced(KLEIN, "transformer", file), "transformer")
    packed = files.read_packed("a.weight", (slice(0, 8), slice(0, 512)))
    packed.widen(torch.float32)
    with torch.profiler.profile() as profile:
        packed.widen(torch.float32)
    operators = {event.name for event in profile.events()}
    assert "aten::mul" in operators and "aten::lift_fresh" not in operators


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_gguf_transformer_of_mixed_types_stays_small_on_every_rank(size, tmp_path):
    heads = {"num_attention_heads": 4, "attention_head_dim": 16}  # so that a rank's share is half a GGUF block
    tensors = in_makers_layout("wan", weights_of(checkpoint("wan", **heads), "transformer"))
    file, values = saved_as_gguf(tensors, tmp_path / "a.gguf", lambda name: "Q8_0" if ".v." in name else "Q4_0")
    folder = replaced("wan", "transformer", file, **heads)
    wide = replaced("wan", "transformer", saved(values, tmp_path / "wide.safetensors"), **heads)
    for rank in range(size):
        weights = open_weights(folder, rank, size)
        small = build("wan", weights, folder)
        weights.finish()
        wanted = build("wan", open_weights(wide, rank, size), wide)
        torch.testing.assert_close(widened_state(small), wanted.state_dict(), rtol=0, atol=0)
        assert len(set(small.blocks[0].qkv.formats)) == 2
        assert bytes_of(small.blocks) < 0.4 * bytes_of(wanted.blocks)


LLAMA_CPP = {
    "wan": {
        r"^shared": "token_embd",
        r"^encoder\.final_layer_norm": "enc.output_norm",
        r"^encoder\.block": "enc.blk",
        r"layer\.0\.SelfAttention\.relative_attention_bias": "attn_rel_b",
        r"layer\.0\.SelfAttention\.": "attn_",
        r"layer\.0\.layer_norm": "attn_norm",
        r"layer\.1\.layer_norm": "ffn_norm",
        r"layer\.1\.DenseReluDense\.(\w+)": lambda match: {"wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}[
            match[1]
        ],
    },
    KLEIN: {
        r"^model\.embed_tokens": "token_embd",
        r"^model\.norm": "output_norm",
        r"^lm_head": "output",
        r"^model\.layers": "blk",
        r"self_attn\.o_proj": "attn_output",
        r"self_attn\.(\w)_proj": r"attn_\1",
        r"self_attn\.": "attn_",
        r"input_layernorm": "attn_norm",
        r"post_attention_layernorm": "ffn_norm",
        r"mlp\.(\w+)_proj": r"ffn_\1",
    },
}


@pytest.mark.parametrize(("family", "architecture"), [("wan", "t5encoder"), (KLEIN, "qwen3")])
def test_an_encoder_as_llama_cpp_converts_it(family, architecture, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("calotype.loader.weights._ROWS_WIDENED_AT_ONCE", 7)
    own = weights_of(checkpoint(family), "text_encoder")
    names = {name: renamed(name, LLAMA_CPP[family]) for name in own}
    theirs = {names[name]: tensor for name, tensor in own.items()}
    file, values = saved_as_gguf(theirs, tmp_path / "a.gguf", lambda name: "Q8_0", architecture)
    small = loader_of(replaced(family, "text_encoder", file)).model("text_encoder")
    wide = saved({name: values[names[name]] for name in own}, tmp_path / "wide.safetensors")
    wanted = loader_of(replaced(family, "text_encoder", wide)).model("text_encoder")
    ids = torch.arange(12)[None]
    assert torch.equal(small(ids)[0], wanted(ids)[0])
    assert any(isinstance(layer, PackedLinear) for layer in small.modules())
    assert not caplog.text


def test_what_is_wrong_with_a_gguf_file_is_named(tmp_path, monkeypatch):
    file, _ = saved_as_gguf({"a.weight": torch.randn(8, 512)}, tmp_path / "Q8_0.gguf", lambda name: "Q8_0")
    assert replaced(KLEIN, "transformer", tmp_path).single_file("transformer").name == "Q8_0.gguf"
    (tmp_path / "short.gguf").write_bytes((tmp_path / "Q8_0.gguf").read_bytes()[:-99])
    (tmp_path / "empty.gguf").touch()
    for name in ("short.gguf", "empty.gguf"):
        with pytest.raises(calotype.InvalidRequestError, match=f"{name} is damaged"):
            replaced(KLEIN, "transformer", tmp_path / name)
    with pytest.raises(calotype.InvalidRequestError, match=r"several GGUF files; add the name of one: Q8_0\.gguf, "):
        replaced(KLEIN, "transformer", tmp_path)
    swapped = gguf.GGUFWriter(tmp_path / "swapped.gguf", "flux", endianess=gguf.GGUFEndian.BIG)
    swapped.write_header_to_file()
    swapped.write_kv_data_to_file()
    swapped.close()
    with pytest.raises(calotype.InvalidRequestError, match="machines of the other byte order"):
        replaced(KLEIN, "transformer", tmp_path / "swapped.gguf")
    other, _ = saved_as_gguf(
        {"token_embd.weight": torch.ones(8, 32)}, tmp_path / "b.gguf", lambda name: "F16", "qwen3vl"
    )
    with pytest.raises(calotype.InvalidRequestError, match="form of a 'qwen3vl' model, and of those only t5, "):
        loader_of(replaced(KLEIN, "text_encoder", other)).model("text_encoder")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(calotype.InvalidRequestError, match=r"pip install 'calotype\[gguf\]'"):
        replaced(KLEIN, "transformer", file)
