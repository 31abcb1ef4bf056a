"""The options of an engine. `Client(model, **options)` takes the same names."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from calotype.errors import InvalidRequestError
from calotype.scalars import is_integer, is_number

CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "attention_backend": ("auto", "triton", "torch", "cudnn", "triton-tma"),
    "scheduling_policy": ("shortest", "fifo"),
    "load_format": ("safetensors", "random"),
    "offload": ("auto", "none", "encoders", "blocks"),
    "quantization": ("fp8", "int8"),
}
_MAY_BE_ZERO = ("request_batch_max_wait_ms", "max_restarts", "encoder_cache_mb")
MAY_BE_SEVERAL = ("controlnet", "ip_adapter")
"""The components of which a checkpoint can have a list."""
_OF_ONE_TASK = ("transformer_ref",)  # MiniMax-H3's second transformer, which only references need


@dataclass(frozen=True)
class DiffusionConfig:
    """docs/api.md explains each option. `None` means "choose for this device"."""

    model: str
    revision: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    attention_backend: str = "auto"
    compile: bool = False
    num_threads: int | None = None
    trust_remote_code: bool = False
    load_format: str = "safetensors"

    step_execution: bool | None = None
    scheduling_policy: str = "shortest"
    max_num_seqs: int = 32
    max_num_batched_tokens: int | None = None
    request_batching: bool = False
    request_batch_max_wait_ms: float = 0.0

    kv_cache_pages: int | None = None
    page_size: int = 64
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    encoder_cache_mb: int = 256
    max_loras: int = 8

    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    sequence_parallel_size: int = 1
    cfg_parallel_size: int = 1

    max_queue_size: int = 1024
    max_model_len: int = 262_144
    max_pixels: int = 4096 * 4096
    max_input_pixels: int = 8192 * 8192
    max_frames: int = 1025
    max_steps: int = 1000
    max_outputs: int = 16
    max_references: int = 16
    max_prompt_chars: int = 32_000
    max_message_bytes: int = 16 * 2**20

    startup_timeout: float = 1800.0
    step_timeout: float = 600.0
    kv_transfer_timeout: float = 5.0
    max_restarts: int = 3

    socket_path: str | None = None
    profile_dir: str = "."
    log_prompts: bool = False
    family: str | None = None
    diffusion_model_runner_cls: str | None = None
    engine_backend: Any = "default"
    fused_chains: bool = True
    max_held_mb: int = 16_384
    download_timeout: float = 1800.0

    variant: str | None = None
    components: dict[str, str | list[str] | None] | None = None
    merged_lora: Any = None
    offload: str = "auto"
    quantization: str | None = None
    cuda_graphs: bool = True
    max_paused_calls: int = 8

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field.name, str(field.type), getattr(self, field.name)))
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InvalidRequestError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {self.device!r}")
        if self.cfg_parallel_size > 2:
            raise InvalidRequestError("cfg_parallel_size must be 1 or 2: guidance has two branches")
        if self.gpu_memory_utilization > 1:
            raise InvalidRequestError("gpu_memory_utilization is a fraction and must be at most 1")
        if self.page_size < 16 or self.page_size & (self.page_size - 1):
            raise InvalidRequestError(f"page_size must be a power of two from 16 up, not {self.page_size}")

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], **options: Any) -> DiffusionConfig:
        """Like the constructor, but a misspelt option suggests the near one."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                raise unknown_name("option", name, known)
        return cls(os.fspath(model) if isinstance(model, os.PathLike) else model, **options)

    @property
    def replica_size(self) -> int:
        """The workers that compute one forward together."""
        return self.tensor_parallel_size * self.sequence_parallel_size * self.cfg_parallel_size

    @property
    def world_size(self) -> int:
        return self.data_parallel_size * self.replica_size

    @property
    def max_resident_requests(self) -> int:
        """How many requests may hold pages: a full batch, and as many again that were passed over."""
        return 2 * self.max_num_seqs

    @property
    def max_rows_per_request(self) -> int:
        """Two branches for each output of a chunked request, and a context per branch and expert."""
        return 2 * self.max_outputs + 4


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InvalidRequestError:
    """The error for a name that is not among `known`."""
    names = sorted(known)
    words = set(re.findall(r"[^\W_]+", name))
    fuller = [other for other in names if words and words <= set(re.findall(r"[^\W_]+", other))]
    alike = [other for other in names if other.endswith("_" + name.rpartition("_")[2])]
    fuller.sort(key=lambda other: (other != "num_inference_steps", len(other)))  # which is what "steps" means
    near = fuller or difflib.get_close_matches(name, names, n=1)
    if not near and len(alike) == 1:
        near = alike
    hint = f"did you mean {near[0]!r}?" if near else f"the known ones are {', '.join(names)}"
    return InvalidRequestError(f"unknown {kind} {name!r}; {hint}")


def _checked(name: str, annotation: str, value: Any) -> Any:
    """`value` as the plain type that `annotation` names."""
    kind = annotation.removesuffix(" | None")
    if name == "merged_lora":  # the engine checks it, as it does a request's `lora`
        return _with_plain_paths(value)
    if name == "components" and value is not None:
        return _checked_components(value)
    if kind == "Any" or (value is None and kind != annotation):
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in ("dtype", "device") and type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if name in CHOICES:
        if value not in CHOICES[name]:
            raise InvalidRequestError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
        return value
    if kind == "str":
        if not isinstance(value, str) or not value:
            raise InvalidRequestError(f"{name} must be a non-empty string, not {value!r}")
        return value
    if kind == "bool":
        if not isinstance(value, bool):
            raise InvalidRequestError(f"{name} must be True or False, not {value!r}")
        return value
    is_right_kind = is_integer(value) if kind == "int" else is_number(value)
    if not is_right_kind or value < 0 or (value == 0 and name not in _MAY_BE_ZERO):
        sign = "non-negative" if name in _MAY_BE_ZERO else "positive"
        noun = "integer" if kind == "int" else "number"
        raise InvalidRequestError(f"{name} must be a {sign} {noun}, not {value!r}")
    return int(value) if kind == "int" else float(value)


def is_encoder(component: str) -> bool:
    return component.startswith("text_encoder")


def _checked_components(value: Any) -> dict[str, str | list[str] | None]:
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"components must be a dict such as {{'vae': path}}, not {value!r}")
    return {str(name): _checked_component(str(name), source) for name, source in value.items()}


def _checked_component(name: str, source: Any) -> str | list[str] | None:
    label = f"components[{name!r}]"
    if source is None and not is_encoder(name) and name not in _OF_ONE_TASK:
        raise InvalidRequestError(f"{label} is None, and only a text encoder can be left out")
    if name in MAY_BE_SEVERAL and isinstance(source, list | tuple) and source:
        return [_checked(f"{label}[{index}]", "str", item) for index, item in enumerate(source)]
    return _checked(label, "str | None", source)


def _with_plain_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_plain_paths(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _with_plain_paths(item) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_number(value):
        return float(value)
    if not isinstance(value, str | None):
        raise InvalidRequestError(f"merged_lora takes paths, scales and targets, not {value!r}")
    return value
