"""Plain references for quantised models, and GGUF files. Nothing here uses the package's own code."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.support import load_stock

BLOCK_LAYER = r"(blocks?|layers|merger_list|refiner|image|image_cond)\.\d+\.(?!adaLN)"
MODULATION = r"\.norm(1|1_context)?\.linear$|_mod\.1$"


def rounded(values, method):
    """What is left of each row once its largest magnitude has been scaled to the largest code."""
    largest = {"fp8": 448, "int8": 127}[method]
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
    codes = (values / scales).to(torch.float8_e4m3fn).float() if method == "fp8" else (values / scales).round()
    return codes * scales


def quantise_by_hand(pipeline, method, activations=False):
    """Round the layers in the blocks of a stock pipeline, and with `activations` the inputs of its transformer's."""
    for component, model in pipeline.components.items():
        if not component.startswith(("text_encoder", "transformer")) or model is None:
            continue
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and re.search(BLOCK_LAYER, name):
                is_modulation = re.search(MODULATION, name)
                layer.weight.data = rounded(layer.weight.data, "int8" if is_modulation else method)
                if activations and component.startswith("transformer") and not is_modulation:
                    layer.register_forward_pre_hook(lambda layer, inputs: rounded(inputs[0], method))
    return pipeline


def quantised_stock(model, method, activations=False):
    return quantise_by_hand(load_stock(model), method, activations)


def psnr(first, second):
    """Of pictures in [0, 1]."""
    return -10 * np.log10(np.maximum(1e-20, np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)))


def gguf_blocks(weight, kind):
    """The bytes of `weight`. The gguf package cannot write K-quants, so those get random codes of about its size."""
    import gguf

    kind = gguf.GGMLQuantizationType[kind]
    try:
        return gguf.quantize(weight.numpy(), kind)
    except NotImplementedError:
        size = gguf.GGML_QUANT_SIZES[kind][1]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        blocks = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8).reshape(-1, size)
        scales = {"Q2_K": (-4, -2), "Q3_K": (-2,), "Q6_K": (-2,), "Q4_K": (0, 2), "Q5_K": (0, 2)}.get(kind.name, (0,))
        for start in scales:
            blocks[:, start % size : start % size + 2] = np.array([1e-4], np.float16).view(np.uint8)
        return blocks.reshape(shape)


def saved_as_gguf(tensors, file, kind_of, architecture="flux", reshaped=()):
    """`kind_of(name)` is a matrix's type. Returns the file, and the values that it stands for by the gguf package.

    The tensors in `reshaped` are stored in rows of 256, as ComfyUI's converter does with some.
    """
    import gguf

    writer = gguf.GGUFWriter(file, architecture)
    values = {}
    for name, tensor in tensors.items():
        shape = tensor.shape
        if name in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
            tensor = tensor.reshape(-1, 256)
        kind = gguf.GGMLQuantizationType[kind_of(name) if tensor.ndim == 2 else "F32"]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F32
        data = gguf_blocks(tensor.detach().contiguous(), kind.name)
        writer.add_tensor(name, data, raw_dtype=kind)
        values[name] = torch.from_numpy(gguf.dequantize(data, kind).copy()).reshape(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(Path(file)), values
