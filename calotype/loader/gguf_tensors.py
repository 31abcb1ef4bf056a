"""The tensors of a GGUF file, with the interface of `StoredTensors`."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calotype.errors import InvalidRequestError
from calotype.inputs.weight_files import open_gguf
from calotype.layers.packing import Format, Packed
from calotype.loader.stored import Header, Where, whole_groups

_PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Text encoders are converted by llama.cpp, which gives them names of its own. Denoisers keep theirs.
_T5_NAMES = {
    r"^token_embd": "shared",
    r"^enc\.output_norm": "encoder.final_layer_norm",
    r"^enc\.blk": "encoder.block",
    r"attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    r"attn_norm": "layer.0.layer_norm",
    r"attn_([qkvo])\b": r"layer.0.SelfAttention.\1",
    r"ffn_norm": "layer.1.layer_norm",
    r"ffn_gate": "layer.1.DenseReluDense.wi_0",
    r"ffn_up": "layer.1.DenseReluDense.wi_1",
    r"ffn_down": "layer.1.DenseReluDense.wo",
}
_QWEN_NAMES = {
    r"^token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output\b": "lm_head",
    r"^blk": "model.layers",
    r"attn_norm": "input_layernorm",
    r"attn_([qk])_norm": r"self_attn.\1_norm",
    r"attn_([qkvo])(utput)?\b": r"self_attn.\1_proj",
    r"ffn_norm": "post_attention_layernorm",
    r"ffn_(gate|up|down)": r"mlp.\1_proj",
}
_NAMES = {"t5": _T5_NAMES, "t5encoder": _T5_NAMES, "qwen2": _QWEN_NAMES, "qwen3": _QWEN_NAMES}


class GGUFTensors:
    is_quantised = True
    input_scales: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self.headers, self._tensors = _list_tensors(path, path.stat().st_mtime_ns)  # which says what to install
        from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

        self._path = path
        self._widened_on_device = SUPPORTED_GGUF_QUANT_TYPES

    def unscaled_among_scaled(self) -> list[str]:
        return []

    def format_of(self, name: str) -> Format | None:
        """None for a tensor that has to be widened as it is read."""
        import gguf

        kind = self._tensors[name].tensor_type
        shape = self.headers[name].shape
        group, group_bytes = gguf.GGML_QUANT_SIZES[kind]
        if group == 1 or kind not in self._widened_on_device or len(shape) != 2 or shape[1] % group:
            return None
        return Format(torch.uint8, group, group_bytes, gguf_type=int(kind))

    def read_packed(self, name: str, where: Where) -> Packed:
        form = self.format_of(name)
        assert form is not None
        rows, columns = where
        codes = self._bytes(name).view(self.headers[name].shape[0], -1)
        codes = codes[rows, form.row_bytes(columns.start) : form.row_bytes(columns.stop)]
        return Packed(form, codes, torch.ones(len(codes), 1))

    def read(self, name: str, where: Where = ()) -> Tensor:
        """A quantised tensor comes as float32, and any other as it is stored."""
        import gguf

        header = self.headers[name]
        if header.dtype in _PLAIN:
            return self._bytes(name).view(_PLAIN[header.dtype]).view(header.shape)[where]
        if form := self.format_of(name):
            packed_where, wanted = whole_groups(where, header.shape, form.group)
            return self.read_packed(name, packed_where).widen(torch.float32)[:, wanted]
        kind = self._tensors[name].tensor_type
        blocks = self._bytes(name).view(-1, gguf.GGML_QUANT_SIZES[kind][1])
        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
        return values.view(header.shape)[where]

    def _bytes(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        return torch.from_numpy(np.memmap(self._path, np.uint8, "c", tensor.data_offset, tensor.n_bytes))


@functools.lru_cache(8)
def _list_tensors(path: Path, modified: int) -> tuple[dict[str, Header], dict[str, Any]]:
    """Kept between the plan and the load, because the vocabulary in an encoder's header takes seconds to pass."""
    reader = open_gguf(path)
    field = reader.get_field("general.architecture")
    architecture = field and field.contents()
    headers = {}
    tensors = {}
    for tensor in reader.tensors:
        name = _renamed(tensor.name, _NAMES.get(architecture, {}))
        # ComfyUI's converter reshapes a tensor whose rows are no whole number of blocks.
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = original.contents() if original else reversed(tensor.shape.tolist())
        headers[name] = Header(path, tuple(shape), tensor.tensor_type.name)
        tensors[name] = tensor._replace(data=None, field=None)  # or the whole file would stay mapped
    if "token_embd.weight" in headers:
        raise InvalidRequestError(
            f"{path} is llama.cpp's form of a {architecture!r} model, and of those only {', '.join(_NAMES)} are read; "
            "give an FP8 or int8 safetensors file, or pass quantization"
        )
    return headers, tensors


def _renamed(name: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
