"""Tensors that say they are on a GPU, and the rules by which CUDA treats operations on them.

With values, such a tensor holds a CPU tensor. Without, it holds a meta tensor, so that published dimensions cost
nothing; integers, booleans and tiny tensors keep their values even then, so that masks and schedules work.
"""

import functools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simgpu import attention, layouts
from tests.simgpu.card import card, storage_key
from tests.simgpu.costs import kernel_of

aten = torch.ops.aten
CPU = torch.device("cpu")
META = torch.device("meta")

_COPIES = {aten._to_copy, aten.copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the host
_READ_VALUES = {
    aten._local_scalar_dense,
    aten._linalg_check_errors,
    aten._unique2,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
}
_ONE_KERNEL = {aten.scaled_dot_product_attention, aten.rms_norm}  # on CUDA, where the CPU may take them apart
_LARGEST_WITH_VALUES = 128
_LARGEST_CODES_WITH_VALUES = 2**12

cuda_generators = weakref.WeakValueDictionary()  # by address, because an operator gets a new Python object


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        card.hold(held.untyped_storage())
        with torch._C._InferenceMode(False):
            self = torch.Tensor._make_wrapper_subclass(
                cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device
            )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    # With these two, `Module.to` swaps whole tensors. Assigning `.data` could not change their class.
    def __tensor_flatten__(self):
        return ["held"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, size, stride):
        return SimTensor(parts["held"], device)

    def __repr__(self):
        return f"SimTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    # Torch does the following in C++, where no mode sees it.

    def __getitem__(self, index):
        return super().__getitem__(self._with_lists_uploaded(index))

    def __setitem__(self, index, value):
        super().__setitem__(self._with_lists_uploaded(index), value)

    def _with_lists_uploaded(self, index):
        if isinstance(index, tuple):
            return tuple(map(self._with_lists_uploaded, index))
        return torch.tensor(index, device=self.device) if isinstance(index, list) else index

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=self.device)

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        card.streams.record(storage_key(self))

    def data_ptr(self):
        return (self.held.untyped_storage()._cdata << 20) + self.storage_offset() * self.itemsize


class SimMode(TorchDispatchMode):
    """Catches what no `SimTensor` takes part in yet: factories and copies to the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    operator = func.overloadpacket
    inputs = _tensors_in((args, tuple(kwargs.values())))
    on_gpu = [tensor for tensor in inputs if isinstance(tensor, SimTensor)]
    target = kwargs.get("device")
    if not on_gpu and not any(isinstance(value, torch.device) and value.type == "cuda" for value in (*args, target)):
        return func(*args, **kwargs)
    if operator not in _ONE_KERNEL and _is_composite(func):
        with SimMode():  # inference mode hands over `to`, `linear` and their like whole
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if operator is aten._fused_sdp_choice:
        return int(attention.choose_kernel(*args[:2]))

    device = args[0].device if operator is aten.copy_ else target or on_gpu[0].device
    if device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    if operator in _COPIES:
        _note_copy(operator, args, kwargs, device)
    elif not func.is_view:
        _check_devices(func, args, kwargs, inputs, device)
        if operator is aten._scaled_mm:
            _check_fp8_product(*args[:4])
        if _reads_values(func, args, kwargs):
            card.wait(operator.__name__)

    result = _compute(func, args, kwargs, on_gpu, device)
    if device.type != "cuda":
        card.streams.access(operator.__name__, map(storage_key, on_gpu), ())
        card.streams.host.catch_up(card.streams.current.clock)
        return result
    kernel = kernel_of(func, args, kwargs, inputs, result, _tensors_in(result))
    if not func._schema.is_mutable:
        changed = map_tensors(result, lambda tensor: SimTensor(tensor, device))
    else:
        changed = kwargs["out"] if "out" in kwargs else args[0]
        if torch.Tag.inplace_view in func.tags:
            torch.utils.swap_tensors(changed, SimTensor(result, device))
    if kernel and card.recording:
        results = [] if func._schema.is_mutable else _tensors_in(changed)
        card.recording.add(kernel, functools.partial(_compute_again, func), args, tuple(kwargs.items()), results)
    elif kernel:
        reads = [tensor for tensor in on_gpu if tensor is not changed]
        card.run(kernel, reads, _tensors_in(changed))
        if kernel.kind == "upload" and not _is_non_blocking(args, kwargs):
            card.streams.host.catch_up(card.streams.current.clock)
    return changed


@functools.cache
def _is_composite(func):
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")


# CUDA's rules.


def _note_copy(operator, args, kwargs, device):
    source = args[0] if operator is aten._to_copy else args[1]
    if {source.device.type, device.type} != {"cpu", "cuda"} or not source.numel():
        return
    if source.is_cuda:
        card.wait("a copy to the host")
    elif not _is_non_blocking(args, kwargs):
        card.wait("a blocking copy to the device")
    elif not card.is_pinned(source):  # CUDA does not promise to return early
        card.wait("a copy from pageable memory")


def _is_non_blocking(args, kwargs):
    return kwargs.get("non_blocking") or any(args[2:])


def _check_devices(func, args, kwargs, inputs, device):
    operator = func.overloadpacket
    if operator in _INDEXING:
        inputs = _tensors_in((args[0], args[2:]))
    takes_host_scalars = operator not in (aten.cat, aten.stack)
    devices = {tensor.device for tensor in inputs if tensor.ndim or tensor.is_cuda or not takes_host_scalars}
    if len(devices) > 1 or (operator in _INDEXING and not args[0].is_cuda):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {devices} (simulated)")
    generator = kwargs.get("generator")
    if generator is not None and (generator._cdata in cuda_generators) != (device.type == "cuda"):
        raise RuntimeError(f"Expected a '{device.type}' device type for generator in {func} (simulated)")


def _check_fp8_product(left, right, left_scales, right_scales):
    rules = {
        "compute capability 8.9": card.capability >= (8, 9),
        "sizes that are multiples of 16": all(length % 16 == 0 for length in right.shape),
        "a row-major and a column-major matrix": left.stride(1) == 1 and right.stride(0) == 1,
        "a scale for each row": left_scales.shape == (len(left), 1) and left_scales.is_contiguous(),
        "a scale for each column": right_scales.shape == (1, right.shape[1]) and right_scales.is_contiguous(),
        "scales in float32": left_scales.dtype == right_scales.dtype == torch.float32,
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"torch._scaled_mm needs {rule} (simulated)")


def _reads_values(func, args, kwargs):
    """Whether the host needs values from the device, be it only to know the result's size."""
    if func.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func is aten.repeat_interleave.Tensor:
        return "output_size" not in kwargs
    return func.overloadpacket in _READ_VALUES


# Computing results.


def _compute(func, args, kwargs, on_gpu, device):
    operator = func.overloadpacket
    lacks_values = any(tensor.held.is_meta for tensor in on_gpu)
    if operator is aten.copy_ and device == CPU and not card.has_values and card.is_pinned(args[0]):
        return args[0]  # pages that nobody touches take no memory
    if lacks_values and (device == CPU or operator in _READ_VALUES):
        return _call(func, args, kwargs, CPU, _ones_for_meta)
    if lacks_values or device == META:
        return _call_without_values(func, args, kwargs)
    is_new = not on_gpu or operator in (aten.new_empty, aten.new_zeros)
    if is_new and not card.has_values:
        result = _call_without_values(func, args, kwargs)
        if not all(map(keeps_values, _tensors_in(result))):
            return result
    return _call(func, args, kwargs, CPU, lambda tensor: tensor)


def _compute_again(func, args, kwargs, results):
    """For a graph's replay, whose tensors are all on the host."""
    computed = _call(func, args, dict(kwargs), CPU, lambda tensor: tensor)
    for result, values in zip(results, _tensors_in(computed), strict=False):
        if not values.is_meta:
            result.copy_(values)


def _call(func, args, kwargs, device, convert):
    def unwrap(tensor):
        return convert(tensor.held if isinstance(tensor, SimTensor) else tensor)

    args = map_tensors(args, unwrap)
    kwargs = {name: map_tensors(value, unwrap) for name, value in kwargs.items()}
    if kwargs.get("device") is not None:
        kwargs["device"] = device
    if func.overloadpacket in attention.OPERATORS:
        return attention.attend(func, *args, **kwargs)
    if func.overloadpacket is aten._addmm_activation:  # on CUDA, its GELU is the tanh form
        assert kwargs == {"use_gelu": True}
        return aten.gelu(aten.addmm(*args), approximate="tanh")
    return func(*args, **kwargs)


_known_results = {}


def _call_without_values(func, args, kwargs):
    """Most meta kernels are slow Python, and a model repeats its shapes, so results are remembered by their layout."""
    if func.overloadpacket in _INDEXING:  # a mask's values decide the result's size
        return _call(func, args, kwargs, META, lambda tensor: tensor.to(META) if _is_float(tensor) else tensor)
    shares_memory = func.is_view or func.overloadpacket is aten._unsafe_view or torch.Tag.inplace_view in func.tags
    if shares_memory:
        return _call(func, args, kwargs, META, lambda tensor: tensor)
    key = (func, _layout_of(args), _layout_of(tuple(kwargs.items())))
    if key not in _known_results:
        result = layouts.as_in_cudnn(func, args, _call(func, args, kwargs, META, lambda tensor: tensor.to(META)))
        _known_results[key] = map_tensors(result, _blank_like)
    return map_tensors(_known_results[key], _blank_like)


def _layout_of(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_layout_of, value))
    if isinstance(value, torch.Generator):
        return None
    return type(value), value


def _blank_like(tensor, device=META):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _ones_for_meta(tensor):
    """So every check for being finite or close succeeds."""
    return _blank_like(tensor, CPU).fill_(1) if tensor.is_meta else tensor


def _is_float(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def keeps_values(tensor):
    if tensor.dtype == torch.uint8:  # a quantised weight, or a picture
        return tensor.numel() <= _LARGEST_CODES_WITH_VALUES
    return tensor.numel() <= _LARGEST_WITH_VALUES or not _is_float(tensor)


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def map_tensors(value, convert, kind=torch.Tensor):
    """Several times faster than torch's `tree_map`, and this runs for every operator."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list):
        return [map_tensors(item, convert, kind) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(item, convert, kind) for item in value)
    return value
