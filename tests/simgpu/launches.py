"""Triton launches on the simulated card. Each is checked and counted and, with values, run by the interpreter."""

import inspect

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.simgpu.card import Kernel, card
from tests.simgpu.costs import bytes_of
from tests.simgpu.dispatch import SimTensor

_RESULTS = ("output", "scales", "total")
_LARGEST_GRID = (2**31 - 1, 65_535, 65_535)


def intercept():
    interpret = InterpretedFunction.run

    def run(function, *args, grid, **options):
        # A descriptor's tensor is taken out of it, so that a graph sees its address.
        tensors = [value.base if isinstance(value, TensorDescriptor) else value for value in args]
        tiles = [value.block_shape if isinstance(value, TensorDescriptor) else None for value in args]

        def compute(*values):
            interpret(function, *map(_on_the_host, values, tiles), grid=grid, **options)

        kernel, reads, writes = _launch(function.fn, args, grid)
        if card.recording:
            card.recording.add(kernel, compute, *tensors)
            return
        card.run(kernel, reads, writes)
        if card.has_values:
            compute(*tensors)

    InterpretedFunction.run = triton.JITFunction.run = run


def _launch(function, args, grid):
    """The kernel, with the tensors that it reads and those that it writes."""
    parameters = inspect.signature(function).parameters
    arguments = dict(zip(parameters, args, strict=True))
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if not all(tensor.is_cuda for tensor in tensors):
        raise ValueError(f"Pointer argument of {function.__name__} cannot be accessed from Triton (simulated)")
    if any(length > most for length, most in zip(grid, _LARGEST_GRID, strict=False)):
        raise RuntimeError(f"the grid {grid} of {function.__name__} is too large (simulated)")
    form = [_compiled_as(value, parameters[name]) for name, value in arguments.items()]
    card.triton_forms.add(f"{function.__name__}({', '.join(form)})")

    written = [arguments[name] for name in _RESULTS if arguments.get(name) is not None]
    if function.__name__ == "paged_attention":
        return _attention(arguments), tensors, written
    size = sum(map(bytes_of, tensors))
    if function.__name__ == "store_kv":
        size = 4 * arguments["count"] * bytes_of(arguments["key"][0])
    elif function.__name__ == "norm_rope":  # which may write only some tokens of its output
        size += bytes_of(arguments["x"]) - bytes_of(arguments["output"])
    return Kernel("memory", function.__name__, 0, size), tensors, written


def _compiled_as(value, parameter):
    """What of an argument is compiled into a kernel, leaving aside Triton's hints about alignment."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype)
    return str(value) if "constexpr" in str(parameter.annotation) else type(value).__name__


def _attention(arguments):
    work, limits = arguments["work"].held.long(), arguments["limits"].held.long()
    starts = arguments["query_start_loc"].held.long()
    num_stored = arguments["seq_lens"].held.long() - starts.diff()
    row, first_query, last_query, _, _ = work.T
    queries = last_query - first_query + 1
    keys = num_stored[row] + limits[starts[row] + last_query]
    token = arguments["query"][0]
    passes = 2 if arguments["partial"] is None else 3  # over the queries, the output, and the result so far
    flops = 4 * int((queries * keys).sum()) * token.numel()
    return Kernel("triton attention", "paged_attention", flops, passes * int(queries.sum()) * bytes_of(token))


def _on_the_host(value, tile):
    value = value.held if isinstance(value, SimTensor) else value
    return value if tile is None else TensorDescriptor.from_tensor(value, tile)
