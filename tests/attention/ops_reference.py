"""Seeded comparisons of the fused chains with their formulas in float64."""

import random

import torch

from calotype.attention import fp8_ops, ops

# Relative to 1 + |expected|: a few roundings in each dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EPS = 1e-2  # large enough that a chain which forgot it would fail


def exact_rms_norm(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def exact_norm_modulate(x, scale, shift, index, eps, rms_weight):
    slots = torch.zeros(len(x), dtype=torch.int64) if index is None else index
    if rms_weight is None:
        normed = exact_rms_norm(x - x.mean(-1, keepdim=True), eps)
    else:
        normed = exact_rms_norm(x, eps) * rms_weight
    return normed * (1 + scale[slots]) + (0 if shift is None else shift[slots])


def exact_gated_residual(x, update, gate, index):
    return x + (gate if index is None else gate[index]) * update


def exact_normed_residual(x, update, gate, index, eps, rms_weight):
    return exact_gated_residual(x, exact_rms_norm(update, eps) * rms_weight, gate, index)


def exact_swiglu(x):
    gate, value = x.chunk(2, dim=1)
    return gate / (1 + (-gate).exp()) * value


def exact_norm_rope(x, weight, rope, eps):
    if weight is not None:
        x = exact_rms_norm(x, eps) * weight
    cos, sin, result = rope[:, None, :, 0], rope[:, None, :, 1], torch.empty_like(x)
    result[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    result[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return result


EXACT = {
    "norm_modulate": exact_norm_modulate,
    "gated_residual": exact_gated_residual,
    "normed_residual": exact_normed_residual,
    "swiglu": exact_swiglu,
    "norm_rope": exact_norm_rope,
}


def random_arguments(seed, dtype, device="cpu"):
    """Arguments for each chain. Every tensor is a view into a wider one whose other elements are NaN."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def view(rows, width, dtype=dtype):
        before, after = rng.choice([(0, 0), (16, 32), (3, 2)])
        wide = torch.full((rows, before + width + after), torch.nan, dtype=dtype, device=device)
        return wide[:, before : before + width].copy_(torch.randn(rows, width, generator=generator))

    tokens, width = 0 if seed % 7 == 6 else rng.choice([1, 5, 37, 130]), rng.choice([8, 48, 200, 1536, 5120])
    slots, modulation = rng.choice([1, 1, 2, 5]), rng.choice([dtype, torch.float32])
    index = torch.randint(slots, (tokens,), generator=generator).to(device) if slots > 1 else None
    scale, shift, gate = (view(slots, width, modulation) for _ in range(3))
    heads, head_size = rng.choice([1, 3, 24, 40]), rng.choice([2, 16, 24, 128])
    angles = 7 * torch.rand(tokens, head_size // 2, generator=generator)
    rope = torch.stack([angles.cos(), angles.sin()], dim=-1).to(device)
    weight = rng.choice([None, view(1, head_size)[0], view(1, head_size)[0]])
    shift, gain = rng.choice([None, shift, shift]), view(1, width, modulation)[0]
    return {
        "norm_modulate": (view(tokens, width).add_(3), scale, shift, index, EPS, gain if seed % 2 else None),
        "normed_residual": (view(tokens, width), view(tokens, width).mul_(3), gate, index, EPS, gain),
        "gated_residual": (view(tokens, width), view(tokens, width), gate, index),
        "swiglu": (view(tokens, 2 * width),),
        "norm_rope": (view(tokens, heads * head_size).unflatten(1, (heads, head_size)), weight, rope, EPS),
    }


def widened(argument):
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.to("cpu", torch.float64 if argument.is_floating_point() else None, copy=True)


def check_ops(seed, dtype, device="cpu", wrap=lambda function: function):
    for name, arguments in random_arguments(seed, dtype, device).items():
        before = [widened(argument) for argument in arguments]
        actual, tolerance = wrap(getattr(ops, name))(*arguments), TOLERANCE[dtype]
        assert actual.dtype == dtype, name
        torch.testing.assert_close(widened(actual), EXACT[name](*before), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close([widened(argument) for argument in arguments], before, rtol=0, atol=0)
        if name == "norm_rope":
            wider = actual.new_zeros(2 * len(actual), *actual.shape[1:])
            wrap(ops.norm_rope_into)(wider, 2 * torch.arange(len(actual), device=device).flip(0), *arguments)
            torch.testing.assert_close(wider[::2].flip(0), actual, rtol=tolerance, atol=tolerance)
            assert not wider[1::2].any()


def fp8_arguments(seed, dtype, width=None):
    """A call of each form of the FP8 chains, on strided views with a token of zeros and one with an outlier."""
    generator = torch.Generator().manual_seed(seed)
    tokens = (37, 2, 130)[seed % 3]
    width = width or (64, 80, 1040, 16)[seed % 4]
    noise = torch.randn(tokens, 8 * width, generator=generator).to(dtype)
    noise[0] = 0
    noise[1, ::width] = 300
    x, scale, shift = noise[:, :width], noise[:2, width : 2 * width].flip(0), noise[-2:, 2 * width : 3 * width]
    wide = noise[:, 2 * width :]
    return [
        (fp8_ops.norm_modulate, (x, scale, shift, torch.arange(tokens) % 2, 1e-6)),
        (fp8_ops.norm_modulate, (x, scale[:1], None, None, 1e-6)),
        (fp8_ops.norm_modulate, (x, scale, shift, torch.arange(tokens) % 2, 1e-6, noise[-1, -width:])),
        (fp8_ops.activate, (x,)),
        (fp8_ops.activate, (wide, "swiglu")),
        (fp8_ops.activate, (wide, "swiglu", x)),
        (fp8_ops.activate, (wide[:, : 4 * width], "gelu")),
        (fp8_ops.activate, (wide[:, : 4 * width], "gelu", x)),
    ]
