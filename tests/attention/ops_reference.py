"""Seeded comparisons of the fused chains with their formulas in float64."""

import math
import random

import torch
from torch.utils._pytree import tree_leaves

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


def exact_settle(residual):
    base, update, gate, index, second_update, rms_weight, eps = residual
    if second_update is not None:
        update = update + second_update
    if rms_weight is not None:
        update = exact_rms_norm(update, eps) * rms_weight
    return base + update if gate is None else exact_gated_residual(base, update, gate, index)


def exact_settle_and_norm(residual, *norm):
    return exact_settle(residual), exact_norm_modulate(exact_settle(residual), *norm)


def exact_activate(x, activation, other):
    if activation == "gelu":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    if activation == "sum":
        return x + other
    return (x if activation == "silu_gate" else 1) / (1 + (-x).exp()) * other


def exact_swiglu(x):
    gate, value = x.chunk(2, dim=1)
    return exact_activate(gate, "silu_gate", value)


def exact_norm_rope(x, weight, rope, eps):
    if weight is not None:
        x = exact_rms_norm(x, eps) * weight
    if rope is None:
        return x
    rope = rope.repeat(1, x.shape[2] // 2 // rope.shape[1], 1)
    cos, sin, result = rope[:, None, :, 0], rope[:, None, :, 1], torch.empty_like(x)
    result[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    result[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return result


def exact_norm_rope_qk(x, query_heads, weights, rope, eps):
    parts = x[:, :query_heads], x[:, query_heads:]
    return [exact_norm_rope(part, weight, rope, eps) for part, weight in zip(parts, weights, strict=True)]


EXACT = {
    "norm_modulate": exact_norm_modulate,
    "gated_residual": exact_gated_residual,
    "settle": exact_settle,
    "settle_and_norm": exact_settle_and_norm,
    "activate": exact_activate,
    "swiglu": exact_swiglu,
    "norm_rope": exact_norm_rope,
    "norm_rope_qk": exact_norm_rope_qk,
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

    def residual():
        parts = [rng.choice([None, part, part]) for part in (gate, view(tokens, width), gain)]
        return ops.Residual(view(tokens, width), view(tokens, width), parts[0], index, *parts[1:], EPS)

    # Keys and queries have heads of their own, or are one wide head each.
    query_heads, key_heads, size = rng.choice(
        [(heads, heads, head_size), (2 * heads, heads, head_size), (1, 1, heads * head_size)]
    )
    both = view(tokens, (query_heads + key_heads) * size).unflatten(1, (-1, size))
    activation = ("gelu", "sigmoid_gate", "sum")[seed % 3]
    return {
        "norm_modulate": (view(tokens, width).add_(3), scale, shift, index, EPS, gain if seed % 2 else None),
        "gated_residual": (view(tokens, width), view(tokens, width), gate, index),
        "settle": (residual(),),
        "settle_and_norm": (residual(), scale, shift, index, EPS, None if seed % 2 else gain),
        "activate": (view(tokens, width), activation, None if activation == "gelu" else view(tokens, width)),
        "swiglu": (view(tokens, 2 * width),),
        "norm_rope": (view(tokens, heads * head_size).unflatten(1, (heads, head_size)), weight, rope, EPS),
        "norm_rope_qk": (both, query_heads, view(2, size).unbind(), rope if seed % 5 else None, EPS),
    }


def widened(argument):
    if isinstance(argument, tuple | list):
        return [widened(item) for item in argument]
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.to("cpu", torch.float64 if argument.is_floating_point() else None, copy=True)


def check_ops(seed, dtype, device="cpu", wrap=lambda function: function):
    tolerance = TOLERANCE[dtype]
    for name, arguments in random_arguments(seed, dtype, device).items():
        before = widened(arguments)
        actual = wrap(getattr(ops, name))(*arguments)
        assert all(result.dtype == dtype for result in tree_leaves(actual)), name
        torch.testing.assert_close(widened(actual), EXACT[name](*before), rtol=tolerance, atol=tolerance)
        after = widened(arguments)
        if name == "settle_and_norm":
            after[0][1] = before[0][1]  # the update, which it may overwrite
        for old, new in zip(tree_leaves(before), tree_leaves(after), strict=True):
            assert torch.equal(old, new) if torch.is_tensor(old) else old == new
        if name == "norm_rope_qk":
            both, *others = arguments
            values = both[:, others[0] :].flip(0)
            wider = both.new_zeros(2 * len(both), both.shape[1] + values.shape[1], both.shape[2])
            places = 2 * torch.arange(len(both), device=device).flip(0)
            wrap(ops.norm_rope_qkv_into)(wider, places, torch.cat([both, values], dim=1), *others)
            expected = torch.cat([*actual, values], dim=1)
            torch.testing.assert_close(wider[::2].flip(0), expected, rtol=tolerance, atol=tolerance)
            assert not wider[1::2].any()
    if dtype == torch.float16:
        huge = torch.tensor([[6e4, -6e4, torch.nan, 1]], dtype=dtype, device=device)
        expected = huge.new_tensor([[65504, -65504, torch.nan, 2]])
        torch.testing.assert_close(wrap(ops.settle)(ops.Residual(huge, huge)), expected, equal_nan=True)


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
    gate, value = wide.chunk(2, dim=1)
    slots = torch.arange(tokens) % 2
    residual = ops.Residual(x, wide[:, :width], scale, slots)
    return [
        (fp8_ops.settle_and_norm, (x, scale[:1], None, None, 1e-6)),
        (fp8_ops.settle_and_norm, (residual, scale, shift, slots, 1e-6)),
        (fp8_ops.settle_and_norm, (x, scale, shift, slots, 1e-6, noise[-1, -width:])),
        (fp8_ops.activate, (x,)),
        (fp8_ops.activate, (gate, "silu_gate", value)),
        (fp8_ops.activate, (gate, "silu_gate", value, x)),
        (fp8_ops.activate, (x, "sigmoid_gate", value[:, :width])),
        (fp8_ops.activate, (wide[:, : 4 * width], "gelu")),
        (fp8_ops.activate, (wide[:, : 4 * width], "gelu", None, x)),
    ]
