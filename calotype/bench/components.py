"""Random-weight encoders, VAEs and tokenizers that need no network."""

import math
import re
import string
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

from calotype.bench.published import MODELS, PICTURE_VAE

M = TypeVar("M", bound=nn.Module)

TEXT_WIDTH = 32  # hidden size of the text encoders


def randomize(module: M, seed: int, label: str, gains: Mapping[str, float] | None = None) -> M:
    """Overwrite every parameter so that signals keep roughly unit scale.

    Library initialisers suit training: they zero or shrink the very paths that
    carry the conditioning. Here no parameter keeps a neutral value, so code that
    skips a bias or a norm weight gets a different answer. Each tensor has its own
    random stream, keyed by `seed`, `label` and its name. `gains` maps a regular
    expression over parameter names to an extra factor.
    """
    tables = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    with torch.no_grad():
        for name, param in module.named_parameters():
            stream = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{label}/{name}".encode()))
            value = torch.randn(param.shape, generator=stream)
            leaf = name.rpartition(".")[2]
            if leaf in ("bias", "alpha", "beta"):  # alpha and beta are log-scales
                value *= 0.05
            elif leaf == "scale_shift_table" or name.endswith("txt_in.text_norm.weight"):
                value *= 0.1  # offsets that the model adds to one
            elif leaf in ("gamma", "weight_g") or param.ndim == 1:
                value = 1 + 0.1 * value
            elif id(param) not in tables:
                value /= math.sqrt(param[0].numel())
            for pattern, gain in (gains or {}).items():
                if re.search(pattern, name):
                    value *= gain
            param.copy_(value)
    return module.eval()


# Keeps decoded pixels inside [-1, 1], where clamping cannot hide a difference.
VAE_GAINS = {r"decoder\.conv_out\.weight": 0.6}
# Conditioning arrives only through attention. Make it sharp (a flat softmax averages
# away content and position) and loud, and let the prediction outweigh the initial noise.
DIT_GAINS = {r"norm_(added_)?q\.weight": 2.0, r"to_v\.|add_v_proj": 4.0, r"^proj_out\.weight": 2.0}
# T5 does not divide its attention logits by sqrt(head_dim).
T5_GAINS = {r"SelfAttention\.q\.weight": 0.25}


def latent_statistics(channels: int) -> tuple[list[float], list[float]]:
    """Per-channel mean and deviation: near a random encoder's, but not neutral."""
    mean = [round(0.2 * math.sin(1.0 + c), 4) for c in range(channels)]
    std = [round(0.6 + 0.15 * math.cos(2.0 * c), 4) for c in range(channels)]
    return mean, std


QWEN_SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]

# ChatML. A message's content is either a string or a list of typed parts.
QWEN_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def qwen_tokenizer() -> transformers.Qwen2Tokenizer:
    """Byte-level BPE without merges: one token per UTF-8 byte."""
    symbols = sorted(ByteLevel.alphabet()) + QWEN_SPECIAL_TOKENS
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={symbol: i for i, symbol in enumerate(symbols)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=QWEN_SPECIAL_TOKENS,
        chat_template=QWEN_CHAT_TEMPLATE,
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def t5_tokenizer(max_length: int) -> transformers.T5Tokenizer:
    """One token per printable ASCII character; anything else is unknown."""
    characters = "\u2581" + string.ascii_letters + string.digits + string.punctuation
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)] + [(c, -1.0) for c in characters]
    return transformers.T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=max_length)


def clip_tokenizer() -> transformers.CLIPTokenizer:
    """One token per byte, with CLIP's separate end-of-word forms."""
    alphabet = sorted(ByteLevel.alphabet())
    symbols = alphabet + [c + "</w>" for c in alphabet] + ["<|startoftext|>", "<|endoftext|>"]
    vocab = {symbol: i for i, symbol in enumerate(symbols)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


def clip_encoder(seed: int, label: str, tokenizer: Any, projection: bool, width: int = TEXT_WIDTH) -> nn.Module:
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=64,
        projection_dim=width,
        num_hidden_layers=3,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    cls = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    return randomize(cls(config), seed, label)


def text_width(size: str, published: str) -> int:
    return MODELS[published].text_width if size == "real" else TEXT_WIDTH


def heads(size: str) -> dict[str, int]:
    """A tiny model has five, which no parallel layout divides evenly. The others have heads of the published width."""
    if size == "tiny":
        return {"num_attention_heads": 5, "attention_head_dim": 16}
    return {"num_attention_heads": 4, "attention_head_dim": 128}


def qwen_text_config(vocab_size: int, layers: int, width: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": 2 * TEXT_WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }


def vision_tokens(tokenizer: Any) -> dict[str, int]:
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}


def qwen3_vl_config(tokenizer: Any, layers: int, width: int) -> transformers.Qwen3VLConfig:
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": [0]}
    return transformers.Qwen3VLConfig(
        text_config=qwen_text_config(len(tokenizer), layers, width) | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": width},
        **vision_tokens(tokenizer),
    )


def t5_encoder(seed: int, vocab_size: int, width: int = TEXT_WIDTH, umt5: bool = False) -> nn.Module:
    shape = {"vocab_size": vocab_size, "d_model": width, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    if umt5:
        model = transformers.UMT5EncoderModel(transformers.UMT5Config(**shape))
    else:
        model = transformers.T5EncoderModel(transformers.T5Config(**shape))
    return randomize(model, seed, "t5", T5_GAINS)


# Four levels give the usual stride of 8.
IMAGE_VAE_SHAPE: dict[str, Any] = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (8, 16, 32, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def sixteen_channel_vae(seed: int, size: str) -> nn.Module:
    shape = IMAGE_VAE_SHAPE | PICTURE_VAE if size == "real" else IMAGE_VAE_SHAPE
    statistics = {"latent_channels": 16, "scaling_factor": 1.5, "shift_factor": 0.06}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return randomize(diffusers.AutoencoderKL(**shape, **statistics, **plain, sample_size=64), seed, "vae", VAE_GAINS)


def causal_vae(kind: Any, seed: int, size: str, channels: int = 16, **small: Any) -> nn.Module:
    """Wan's or Qwen-Image 1's. `small` changes every size but "real", whose dimensions are the class's defaults."""
    mean, std = latent_statistics(channels)
    shape = {} if size == "real" else {"base_dim": 8, "z_dim": channels, "num_res_blocks": 1} | small
    return randomize(kind(**shape, latents_mean=mean, latents_std=std), seed, "vae", VAE_GAINS)


WAN_TRANSFORMER_SHAPE: dict[str, Any] = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 32,
    "ffn_dim": 128,
    "text_dim": TEXT_WIDTH,
}
# A short prompt competes with hundreds of unmasked padding keys in cross-attention.
WAN_GAINS = {r"attn1\.norm_q\.weight": 2.0, r"attn2\.norm_q\.weight": 3.0}


def wan_components(seed: int, size: str = "tiny") -> dict[str, Any]:
    """The tokenizer, text encoder and VAE common to Wan and its descendants."""
    tokenizer = t5_tokenizer(512)
    return {
        "tokenizer": tokenizer,
        "text_encoder": t5_encoder(seed, len(tokenizer), text_width(size, "wan-1.3b"), umt5=True),
        "vae": causal_vae(diffusers.AutoencoderKLWan, seed, size),
    }
