"""Components from single files: the makers' layouts, quantised weights, and files that cannot be used."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import calotype
from calotype.config import DiffusionConfig
from calotype.inputs.checkpoint import Checkpoint
from calotype.layers.linear import weight_slices
from calotype.loader.components import Loader
from calotype.loader.stored import StoredTensors
from calotype.memory.movable import bytes_of
from tests.loader.test_weights import CPU, build, open_weights, widened_state
from tests.support import QWEN, checkpoint
from tests.support.files import (
    as_bytes,
    flux2_vae,
    in_ldm_layout,
    in_makers_layout,
    prefixed,
    quantised,
    renamed,
    saved,
    weights_of,
)


def replaced(family, component, file, **options):
    return Checkpoint.find(str(checkpoint(family, **options)), components={component: str(file)})


def loader_of(folder, dtype=torch.float32, **options):
    config = DiffusionConfig(str(folder.path), **options)
    return Loader(folder, config, CPU, dtype, SimpleNamespace(rank=0, size=1), True, lambda phase: None)


@pytest.mark.parametrize(
    ("family", "kind", "prefix"),
    [
        ("flux1", "plain FP8", "model.diffusion_model."),
        ("flux2-klein", "BFL FP8", ""),
        ("flux2-klein", "ComfyUI int8", ""),
        ("wan", "ComfyUI FP8", "diffusion_model."),
        (QWEN, "ComfyUI int8", "model.diffusion_model."),
    ],
)
def test_each_rank_reads_its_slices_to_their_exact_values(family, kind, prefix, tmp_path, monkeypatch):
    stored, values = quantised(in_makers_layout(family, weights_of(checkpoint(family), "transformer")), kind)
    folder = replaced(family, "transformer", saved(prefixed(prefix, stored), tmp_path / "narrow.safetensors"))
    wide = replaced(family, "transformer", saved(values, tmp_path / "wide.safetensors"))
    read = []
    read_stored = StoredTensors._read_stored

    def counted(self, name, where):
        tensor = read_stored(self, name, where)
        if name.endswith(".weight"):
            read.append(tensor.numel())
        return tensor

    for rank in range(2):
        wanted = build(family, open_weights(wide, rank, 2), wide)
        read.clear()
        with monkeypatch.context() as patch:
            patch.setattr(StoredTensors, "_read_stored", counted)
            weights = open_weights(folder, rank, 2)
            transformer = build(family, weights, folder)
        weights.finish()
        torch.testing.assert_close(widened_state(transformer), wanted.state_dict(), rtol=0, atol=1e-6)
        held = sum(piece.held.numel() for piece in weight_slices(wanted) if piece.name.endswith(".weight"))
        assert bytes_of(transformer.blocks) < 0.6 * bytes_of(wanted.blocks)
        assert sum(read) <= (1.2 * held if "int8" in kind else held)  # a rotation is read in whole groups


def test_a_rotation_that_only_the_metadata_describes(tmp_path):
    stored, values = quantised({"a.weight": torch.randn(8, 64)}, "ComfyUI int8")
    layers = {"a": json.loads(bytes(stored.pop("a.comfy_quant").tolist()))}
    file = saved(stored, tmp_path / "a.safetensors", {"_quantization_metadata": json.dumps({"layers": layers})})
    torch.testing.assert_close(StoredTensors([Path(file)]).read("a.weight"), values["a.weight"])


def test_a_scale_that_one_weight_lacks_is_warned_of(tmp_path):
    stored, _ = quantised(weights_of(checkpoint("wan"), "transformer"), "BFL FP8")
    del stored["proj_out.weight_scale"]
    warnings = []
    open_weights(replaced("wan", "transformer", saved(stored, tmp_path / "a.safetensors"))).warn_of_unused(
        warnings.append
    )
    assert "but none for proj_out.weight," in warnings[-1]


BYTES = torch.zeros(4, 4, dtype=torch.uint8)
CODES = {"a.weight": BYTES.to(torch.int8), "a.weight_scale": torch.ones(4, 1)}
UNREADABLE = {
    "bitsandbytes": {"a.weight": BYTES, "a.weight.quant_state.bitsandbytes__nf4": BYTES},
    "NVFP4": {"a.weight": BYTES, "a.weight_scale": BYTES, "a.weight_scale_2": torch.ones(())},
    "ComfyUI's format 'mxfp8'": CODES | {"a.comfy_quant": as_bytes({"format": "mxfp8"})},
    "integers that nothing in the file describes": CODES,
    r"scales of shape \(2, 2\)": {"a.weight": BYTES.to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(2, 2)},
    "groups of 256": CODES | {"a.comfy_quant": as_bytes({"format": "int8_tensorwise", "convrot": True})},
    "description is damaged": CODES | {"a.comfy_quant": BYTES[0]},
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_other_quantisations_are_refused_by_name(kind, tmp_path):
    with pytest.raises(calotype.InvalidRequestError, match=rf"a\.safetensors is quantised with .*{kind}.*use a bf16"):
        StoredTensors([Path(saved(UNREADABLE[kind], tmp_path / "a.safetensors"))])


UMT5 = {
    r"^shared": "token_embedding",
    r"^encoder\.final_layer_norm": "norm",
    r"^encoder\.block\.(\d)\.layer\.(\d)\.layer_norm": lambda match: f"blocks.{match[1]}.norm{int(match[2]) + 1}",
    r"^encoder\.block\.(\d)\.layer\.\d": r"blocks.\1",
    r"SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"SelfAttention": "attn",
    r"DenseReluDense\.wi_0": "ffn.gate.0",
    r"DenseReluDense\.wi_1": "ffn.fc1",
    r"DenseReluDense\.wo": "ffn.fc2",
}


def with_rules(rules):
    return lambda tensors: {renamed(name, rules): tensor for name, tensor in tensors.items()}


def without_head(tensors):
    return {name.replace("language_model.", ""): own for name, own in tensors.items() if "lm_head" not in name}


STOCK_MODELS = {
    "FLUX.1's VAE": ("flux1", "vae", in_ldm_layout),
    "FLUX.2's VAE": ("flux2-klein", "vae", flux2_vae),
    "Wan's own UMT5": ("wan", "text_encoder", with_rules(UMT5)),
    "Qwen3": ("flux2-klein", "text_encoder", without_head),
    "Qwen3-VL": (QWEN, "text_encoder", without_head),
    "CLIP": ("flux1", "text_encoder", lambda own: prefixed("text_encoders.clip_l.transformer.text_model.", own)),
    "a transformer for the adapter": ("wan", "transformer", lambda tensors: in_makers_layout("wan", tensors)),
}


@pytest.mark.parametrize(("family", "component", "rename"), STOCK_MODELS.values(), ids=STOCK_MODELS)
def test_a_stock_model_from_a_quantised_file(family, component, rename, tmp_path):
    stock = loader_of(Checkpoint(checkpoint(family))).model(component).state_dict()
    stock.pop("encoder.embed_tokens.weight", None)  # which is tied
    _, values = quantised(stock, "BFL FP8", r"to_v|v_proj|Attention\.v" if component != "vae" else "nothing")
    stored, _ = quantised(rename(stock), "BFL FP8", r"v_proj|attn\.v\." if component != "vae" else "nothing")
    model = loader_of(replaced(family, component, saved(stored, tmp_path / "a.safetensors"))).model(component)
    values.pop("lm_head.weight", None)
    torch.testing.assert_close({name: widened_state(model)[name] for name in values}, values, rtol=0, atol=0)


def test_a_model_without_a_table_goes_through_diffusers_converter(tmp_path, caplog):
    stock = weights_of(checkpoint("sdxl"), "unet")
    rules = {
        r"^time_embedding\.linear_(\d)": lambda match: f"time_embed.{2 * int(match[1]) - 2}",
        r"^add_embedding\.linear_(\d)": lambda match: f"label_emb.0.{2 * int(match[1]) - 2}",
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
        r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
        r"(resnets\.\d)\.conv1": r"\1.in_layers.2",
        r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
        r"(resnets\.\d)\.conv2": r"\1.out_layers.3",
        r"time_emb_proj": "emb_layers.1",
        r"conv_shortcut": "skip_connection",
        r"^down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
        r"^down_blocks\.(\d)\.(\w)\w+\.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] == 'a')}",
        r"^mid_block\.resnets\.(\d)": lambda match: f"middle_block.{2 * int(match[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
        r"^up_blocks\.0\.upsamplers\.0": "output_blocks.1.2",
        r"^up_blocks\.(\d)\.(\w)\w+\.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] == 'a')}",
    }
    theirs = prefixed("model.diffusion_model.", with_rules(rules)(stock) | {"spare.weight": torch.ones(3)})
    file = saved(theirs | {"first_stage_model.quant_conv.bias": torch.ones(8)}, tmp_path / "all.safetensors")
    with caplog.at_level(logging.WARNING, "calotype"):
        model = loader_of(replaced("sdxl", "unet", file)).model("unet")
    torch.testing.assert_close(model.state_dict(), stock, rtol=0, atol=0)
    assert "spare.weight" in caplog.text and "first_stage_model.quant_conv.bias" in caplog.text


@pytest.mark.parametrize("as_folder", [False, True])
def test_an_encoders_spare_tensors_are_named(as_folder, tmp_path, caplog):
    own = checkpoint("wan") / "text_encoder"
    spare = {"spiece_model": BYTES, "decoder.block.0.layer.0.layer_norm.weight": torch.ones(32)}
    file = saved(weights_of(own.parent, own.name) | spare, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((own / "config.json").read_text())
    with caplog.at_level(logging.WARNING, "calotype"):
        loader_of(replaced("wan", "text_encoder", tmp_path if as_folder else file)).model("text_encoder")
    assert all(name in caplog.text for name in spare)


@pytest.mark.parametrize("component", ["transformer", "vae", "text_encoder"])
def test_a_file_that_cannot_be_used_is_named(component, tmp_path):
    def load(file):
        folder = replaced("flux2-klein", component, file)
        if component == "transformer":
            return build("flux2-klein", open_weights(folder), folder)
        return loader_of(folder).model(component)

    foreign = saved(in_makers_layout("wan", weights_of(checkpoint("wan"), "transformer")), tmp_path / "a.safetensors")
    contents = {
        "short.safetensors": Path(foreign).read_bytes()[:-9],
        "empty.safetensors": b"",
        "a.ckpt": b"PK",
        "a.gguf": b"GGUF",
    }
    contents["config.json"] = b"{}"
    saved({"a.lora_A.weight": torch.ones(1)}, tmp_path / "lora.safetensors")
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    for name, message in {
        "a.safetensors": f"lacks the tensor .* cannot be this checkpoint's {component}; .* the file is for Wan",
        "lora.safetensors": "it is a LoRA",
        "config.json": "is a config; give the folder",
        "short.safetensors": "is damaged",
        "empty.safetensors": "is damaged",
        "a.ckpt": "holds pickled weights",
        "a.gguf": "is damaged, cut short or no GGUF file",
        "absent.safetensors": "does not exist",
    }.items():
        with pytest.raises(calotype.InvalidRequestError, match=f"{tmp_path / name}.* {message}"):
            load(tmp_path / name)


MEASURE = """
import sys, torch, psutil, resource
from tests.loader.test_single_files import build, loader_of, open_weights, replaced
from calotype.inputs.checkpoint import Checkpoint
folder = Checkpoint(sys.argv[1], {"transformer": sys.argv[2]})
loader_of(Checkpoint(sys.argv[1])).stock_class("transformer")
open("/proc/self/clear_refs", "w").write("5")
before = psutil.Process().memory_info().rss
if sys.argv[3] == "stock":
    model = loader_of(folder).model("transformer")
else:
    model = build("flux2-klein", open_weights(folder, 0, int(sys.argv[3])), folder)
peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
print((peak - before) / sum(tensor.nbytes for tensor in model.state_dict().values()))
"""


@pytest.mark.full
def test_loading_takes_no_second_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # as at published sizes, no freed tensor stays in the heap
    model = checkpoint("flux2-klein", num_attention_heads=16, num_layers=16, num_single_layers=24)
    stored, _ = quantised(in_makers_layout("flux2", weights_of(model, "transformer")), "BFL FP8", "blocks")
    file = saved(stored, tmp_path / "large.safetensors")
    for way in ("1", "2", "stock"):
        assert 0.9 < float(subprocess.check_output([sys.executable, "-c", MEASURE, model, file, way])) < 1.1, way


def test_a_folders_own_names_may_begin_like_a_prefix(tmp_path):
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    stock.save_pretrained(tmp_path / "language_model")
    index = {"_class_name": "AnyPipeline", "language_model": ["transformers", "GPT2LMHeadModel"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    torch.testing.assert_close(loader_of(Checkpoint(tmp_path)).model("language_model").state_dict(), stock.state_dict())
